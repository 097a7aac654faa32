"""Edits as a unified diff that `git apply`, `patch -p1` and `patch -p0` all take."""

import ast
import difflib
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxprof.tuning.source_code import Edit, SourceFile, apply_edits, group_by_file, missing_imports

_IMPORTS_JAX = re.compile(r"(from|import) (jax|flax|equinox|haiku|keras|optax)\b")
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def diff_of(edits: Iterable[Edit]) -> tuple[str, str]:
    """The diff, and the folder to apply it in, as a path from the working folder.

    The diff has each file's own bytes: those that are not UTF-8 are surrogate escapes.
    """
    files = group_by_file(edits)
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
    shown_folder = os.path.relpath(folder) if is_near else str(folder)
    return "".join(lines), shown_folder


def _file_diff(source: SourceFile, edits: Sequence[Edit], name: str) -> Iterator[str]:
    def lines_of(text: str) -> list[str]:
        as_stored = text.encode(source.encoding).decode("utf-8", "surrogateescape")
        return re.findall(r"[^\n]*\n|[^\n]+", as_stored)

    imports = "".join(statement + source.newline for statement in missing_imports(source, edits))
    offset = _offset_for_imports(source, edits[0].start)
    (edits,) = group_by_file([Edit(source, offset, offset, imports), *edits]).values()
    new = apply_edits(source, edits)
    for line in difflib.unified_diff(lines_of(source.text), lines_of(new), name, name, n=1):
        yield line if line.endswith("\n") else line + _NO_NEWLINE


def _header_name(path: Path) -> str:
    """`git apply` drops the first part of a path, and `./` is a part that `patch -p0` can keep."""
    name = f"./{path.as_posix()}"
    if not name.isprintable() or '"' in name or "\\" in name:
        return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(name)) + '"'
    # Without a tab after it, `patch` ends the name at its first space.
    return f"{name}\t" if " " in name else name


def _offset_for_imports(source: SourceFile, first_edit: int) -> int:
    """Where new imports go: after the file's own import of JAX, or else just before the statement
    with the first edit. They never go earlier, since a file may set JAX's variables first.
    """
    logical_lines, after_import = _logical_lines(source), None
    for node in source.tree.body:
        first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        last_line = node.end_lineno or node.lineno
        start = source.line_starts[logical_lines[first_line].start - 1]
        end = source.line_starts[logical_lines[last_line].stop - 1]
        if end > first_edit:
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                return end  # That import must stay first, and a lambda after its `;` runs later.
            return after_import or start
        if isinstance(node, ast.Import | ast.ImportFrom) and _IMPORTS_JAX.match(ast.unparse(node)):
            after_import = end
    raise AssertionError("An edit is always inside a statement.")


def _logical_lines(source: SourceFile) -> dict[int, range]:
    """For each line of code, all the lines that brackets, strings or backslashes join it with."""
    found: dict[int, range] = {}
    first = None
    for token in tokenize.generate_tokens(io.StringIO(source.text, newline=None).readline):
        if token.type == tokenize.NEWLINE and first:
            joined = range(first, token.start[0] + 1)
            found.update(dict.fromkeys(joined, joined))
            first = None
        elif token.type not in (tokenize.NEWLINE, tokenize.NL, tokenize.COMMENT):
            first = first or token.start[0]
    return found
