"""Finds code outside the tuned call that would also run an edited line.

The search is by name, in the Python files of the line's project, and errs towards
finding a caller.
"""

import ast
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from jaxprof.code_owner import installed_package
from jaxprof.tuning.source_code import SourceFile, SourceSite

# Methods that run because their class is used, and that no caller names.
_IMPLICIT_METHOD = re.compile(r"__\w+__|setup|build|call")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_MOST_FOLDERS = 2000
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Definition:
    """A function, a method or a class in the user's code."""

    source: SourceFile
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def definition_around(source: SourceFile, node: ast.AST) -> Definition | None:
    """The innermost definition that holds the node. None at the top level of a file."""
    for outer in source.ancestors(node):
        if isinstance(outer, _DEFINITIONS):
            is_method = isinstance(source.parents[outer], ast.ClassDef)
            if not (is_method and _IMPLICIT_METHOD.fullmatch(outer.name)):
                return Definition(source, outer)
    return None


class CallerFinder:
    def __init__(
        self,
        traced: Collection[Definition],
        entries: Collection[Definition],
        read: Callable[[str], SourceFile | None],
    ) -> None:
        """`traced` has the definitions that ran in the tuned call.

        `entries` are that call and the model's factory. The change is meant for their callers.
        """
        self._own, self._entries, self._read = {*traced, *entries}, entries, read
        self._uses, self._files = cache(self._find_uses), cache(self._files_that_mention)

    def other_caller(self, site: SourceSite) -> str | None:
        """Another place that reaches the site, as FILE:LINE. None if only the tuned call does."""
        start = definition_around(site.source, site.node)
        if start is None:
            return None
        waiting, seen = [start], {start}
        while waiting:
            if (callee := waiting.pop()) in self._entries:
                continue
            # A module is often made by a function that has returned before the tuned call.
            is_made = isinstance(callee.node, ast.ClassDef) or callee not in self._own
            for source, use in self._uses(callee):
                caller = definition_around(source, use)
                is_builder = (
                    is_made
                    and caller is not None
                    and not isinstance(caller.node, ast.ClassDef)
                    and bool(self._uses(caller))
                )
                if caller is None or not (caller in self._own or is_builder):
                    return f"{Path(source.path).name}:{use.lineno}"
                if caller not in seen:
                    seen.add(caller)
                    waiting.append(caller)
        return None

    def _find_uses(self, definition: Definition) -> list[tuple[SourceFile, ast.expr | ast.alias]]:
        own, name = definition.source, definition.node.name
        scope = own.parents[definition.node]
        if isinstance(scope, ast.FunctionDef):
            return [(own, use) for use in _mentions(scope, name)]
        sources = dict.fromkeys([own, *self._files(own.path)])
        return [
            (source, use)
            for source in sources
            if name in source.text
            for use in _mentions(source.tree, name)
        ]

    def _files_that_mention(self, path: str) -> list[SourceFile]:
        """The project's other files that name this module or its package."""
        file, found = Path(path).resolve(), []
        if not file.is_file():  # a notebook's cell
            return []
        names = [file.stem]
        if file.with_name("__init__.py").exists():
            names.append(file.parent.name)
        for other in _python_files(_project_of(file)):
            with suppress(OSError):
                if other.resolve() == file:
                    continue
                content = other.read_bytes()
                is_named = any(name.encode() in content for name in names)
                if is_named and (source := self._read(str(other))):
                    found.append(source)
        return found


def _mentions(tree: ast.AST, name: str) -> Iterator[ast.expr | ast.alias]:
    """The uses of a name. An import counts only if it renames, since no alias is followed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            if (node.id if isinstance(node, ast.Name) else node.attr) == name:
                yield node
        elif isinstance(node, ast.alias) and node.name == name and node.asname not in (None, name):
            yield node


def _project_of(file: Path) -> Path:
    """The repository, or else the working folder or the folder that the file is imported from."""
    top = file.parent
    while (top / "__init__.py").exists() and top != top.parent:
        if installed_package(top.parent) == "":  # The parent is site-packages itself.
            return top
        top = top.parent
    for folder in (top, *top.parents):
        if any((folder / mark).exists() for mark in _PROJECT_MARKS):
            return folder
    return Path.cwd() if top.is_relative_to(Path.cwd()) else top


def _python_files(project: Path) -> Iterator[Path]:
    for folder, inner, names in islice(os.walk(project), _MOST_FOLDERS):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in inner
        inner[:] = [] if is_environment else sorted(x for x in inner if not x.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
