"""Edits as a unified diff that `git apply`, `patch -p1` and `patch -p0` all take."""

import ast
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxprof.tuning.source_code import Edit, SourceFile, by_file, edited, missing_imports

_IMPORTS_JAX = re.compile(r"(from|import) (jax|flax|equinox|haiku|keras|optax)\b")
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def diff_of(edits: Iterable[Edit]) -> tuple[str, str]:
    """The diff, and the folder to apply it in, as a path from the working folder.

    The diff has each file's own bytes: those that are not UTF-8 are surrogate escapes.
    """
    files = by_file(edits)
    # Neither tool follows a link, or takes a path that is absolute or has `..` in it.
    paths = [Path(source.path).resolve() for source in files]
    folder = Path.cwd()
    if not all(path.is_relative_to(folder) for path in paths):
        folder = Path(os.path.commonpath([path.parent for path in paths]))
    lines = (
        line
        for path, (source, own) in zip(paths, files.items(), strict=True)
        for line in _file_diff(source, own, _header_name(path.relative_to(folder)))
    )
    is_near = folder.is_relative_to(Path.cwd().parent) or Path.cwd().is_relative_to(folder)
    return "".join(lines), os.path.relpath(folder) if is_near else str(folder)


def _file_diff(source: SourceFile, edits: Sequence[Edit], name: str) -> Iterator[str]:
    def lines_of(text: str) -> list[str]:
        as_stored = text.encode(source.encoding).decode("utf-8", "surrogateescape")
        return re.findall(r"[^\n]*\n|[^\n]+", as_stored)

    imports = "".join(statement + source.newline for statement in missing_imports(source, edits))
    offset = _offset_for_imports(source, edits[0].start)
    new = edited(source, [Edit(source, offset, offset, imports), *edits])
    for line in difflib.unified_diff(lines_of(source.text), lines_of(new), name, name, n=1):
        yield line if line.endswith("\n") else line + _NO_NEWLINE


def _header_name(path: Path) -> str:
    """`git apply` drops the first part of a path, and `./` is one that `patch -p0` can keep."""
    name = f"./{path.as_posix()}"
    if not name.isprintable() or '"' in name or "\\" in name:
        return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(name)) + '"'
    # Without a tab after it, `patch` ends the name at its first space.
    return f"{name}\t" if " " in name else name


def _offset_for_imports(source: SourceFile, first_edit: int) -> int:
    """Never before the file's own import of JAX, since a file may set JAX's variables first."""
    after_import = None
    for node in source.tree.body:
        end = source.line_starts[node.end_lineno or node.lineno]
        if end > first_edit:
            first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            return after_import or source.line_starts[first_line - 1]
        if isinstance(node, ast.Import | ast.ImportFrom) and _IMPORTS_JAX.match(ast.unparse(node)):
            after_import = end
    raise AssertionError("An edit is always inside a statement.")
