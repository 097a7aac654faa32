"""Edits to the text of a model's source. They are made in memory, and no file changes."""

import ast
import io
import linecache
import re
import symtable
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

# The first line and column, and the last, as `ast` counts them.
Span = tuple[int, int, int, int]

JAX, JNP = "import jax", "import jax.numpy as jnp"
LINEN, NNX, HAIKU = "import flax.linen as nn", "from flax import nnx", "import haiku as hk"
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: str = field(repr=False)  # with the file's own line endings
    encoding: str = "utf-8"

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text)

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @cached_property
    def expressions(self) -> dict[Span, ast.expr]:
        return {span_of(node): node for node in self.parents if isinstance(node, ast.expr)}

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_END.finditer(self.text)), len(self.text)]

    @property
    def newline(self) -> str:
        first = _LINE_END.search(self.text)
        return first[0] if first else "\n"

    def bounds(self, node: ast.expr) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:  # `ast` counts bytes.
            start = self.line_starts[line - 1]
            return start + len(self.text[start : start + column].encode()[:column].decode())

        span = span_of(node)
        return offset(*span[:2]), offset(*span[2:])

    def text_of(self, node: ast.expr) -> str:
        return self.text[slice(*self.bounds(node))]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """What it is inside, innermost first."""
        while node in self.parents:
            yield (node := self.parents[node])


def read_source(path: str) -> SourceFile | None:
    """Also reads a notebook's cell. None if there is no Python that a diff could be made of."""
    try:
        if Path(path).is_file():
            content = Path(path).read_bytes()
            encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
            source = SourceFile(path, content.decode(encoding), encoding)
            if source.text.encode(encoding) != content:
                return None
        else:
            source = SourceFile(path, "".join(linecache.getlines(path)))
        return source if source.tree.body else None
    except (OSError, SyntaxError, ValueError):
        return None


def span_of(node: ast.expr) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


@dataclass(frozen=True)
class Edit:
    source: SourceFile
    start: int
    end: int
    text: str
    imports: tuple[str, ...] = ()  # the statements that bind the names in `text`
    # Of several insertions at one place, an outer one's opening goes first and its closing last.
    order: int = 0


@dataclass(frozen=True)
class Site:
    """An expression in the user's code."""

    source: SourceFile
    span: Span

    @property
    def node(self) -> ast.expr:
        return self.source.expressions[self.span]

    @property
    def place(self) -> str:
        return f"{Path(self.source.path).name}:{self.span[0]}"

    @property
    def is_in_function(self) -> bool:
        """What runs on import, such as a decorator, has run before an edit can be measured."""
        inner: ast.AST = self.node
        for outer in self.source.around(inner):
            if isinstance(outer, ast.FunctionDef) and inner in outer.body:
                return True
            if isinstance(outer, ast.Lambda) and inner is outer.body:
                return True
            inner = outer
        return False

    def at(self, node: ast.expr) -> "Site":
        return Site(self.source, span_of(node))

    def replaced(self, text: str, *imports: str) -> list[Edit]:
        return [Edit(self.source, *self.source.bounds(self.node), text, imports)]

    def wrapped(self, before: str, after: str, *imports: str) -> list[Edit]:
        start, end = self.source.bounds(self.node)
        longest = len(self.source.text) + 1
        return [
            Edit(self.source, start, start, before, imports, order=start - end),
            Edit(self.source, end, end, after, order=end - start - 2 * longest),
        ]

    def with_keyword(self, name: str, value: str, *imports: str) -> list[Edit]:
        """Sets it in this call. A bare decorator becomes a call."""
        call = self.node
        if not isinstance(call, ast.Call):
            return self.wrapped("", f"({name}={value})", *imports)
        if given := next((each for each in call.keywords if each.arg == name), None):
            return self.at(given.value).replaced(value, *imports)
        # Before the bracket and any last comma, since an argument may have brackets of its own.
        arguments = [*call.args, *(each.value for each in call.keywords)]
        closing = self.source.bounds(call)[1] - 1
        last = max((self.source.bounds(each)[1] for each in arguments), default=closing)
        tail = self.source.text[last:closing].partition("#")[0]
        at, comma = last + tail.rfind(")") + 1, ", " if arguments else ""
        return [Edit(self.source, at, at, f"{comma}{name}={value}", imports, order=1)]


def overlap(edits: Iterable[Edit]) -> bool:
    """Whether one would change text that another replaces."""
    return any(
        later.start < earlier.end
        for own in by_file(edits).values()
        for earlier, later in pairwise(own)
    )


def by_file(edits: Iterable[Edit]) -> dict[SourceFile, list[Edit]]:
    found: dict[SourceFile, list[Edit]] = {}
    for edit in sorted(dict.fromkeys(edits), key=lambda x: (x.start, x.end, x.order)):
        found.setdefault(edit.source, []).append(edit)
    return found


def edited(source: SourceFile, edits: Sequence[Edit]) -> str:
    """Takes one file's edits, in order."""
    parts, done = [], 0
    for edit in edits:
        parts += [source.text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*parts, source.text[done:]])


def missing_imports(source: SourceFile, edits: Sequence[Edit]) -> list[str]:
    """An import never takes a name that the file already uses for something else."""
    symbols = symtable.symtable(source.text, source.path, "exec").get_symbols()
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    wanted = {statement for edit in edits for statement in edit.imports}
    return sorted(statement for statement in wanted if statement.split()[-1] not in bound)
