"""Edits to the text of a model's source. They are made in memory, and no file changes."""

import ast
import io
import linecache
import re
import symtable
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from pathlib import Path

# A node's first line and column, and its last line and column, as `ast` counts them.
Span = tuple[int, int, int, int]

JAX, JNP = "import jax", "import jax.numpy as jnp"
LINEN, NNX, HAIKU = "import flax.linen as nn", "from flax import nnx", "import haiku as hk"
_LINE_END = re.compile(r"\r\n|\r|\n")
_COMMENT = re.compile(r"#[^\r\n]*")
# As an argument or as a lambda's body, these would mean something else or would not parse.
_CANNOT_BE_WRAPPED = (
    *(ast.Starred, ast.Slice, ast.Tuple, ast.NamedExpr, ast.GeneratorExp),
    *(ast.Yield, ast.YieldFrom, ast.Await),
)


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
        """The offsets in `text` at which the node starts and ends."""
        line, column, last_line, last_column = span_of(node)
        return self._offset(line, column), self._offset(last_line, last_column)

    def _offset(self, line: int, column: int) -> int:
        """`ast` counts a column in bytes of UTF-8, and not in characters."""
        start = self.line_starts[line - 1]
        return start + len(self.text[start : start + column].encode()[:column].decode())

    def text_of(self, node: ast.expr) -> str:
        """The node's text, in a form that can stand as an argument."""
        start, end = self.bounds(node)
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom):
            return f"({self.text[start:end]})"
        return self.text[start:end]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node


def read_source(path: str) -> SourceFile | None:
    """Reads a file or a notebook's cell. None if it holds no Python that a diff could change."""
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


class EditKind(Enum):
    PLAIN = auto()
    OPENING = auto()  # the text that a wrapper puts before an expression
    CLOSING = auto()  # the text that it puts after the expression


@dataclass(frozen=True)
class Edit:
    """Replaces the text between two offsets. It is an insertion if they are equal."""

    source: SourceFile
    start: int
    end: int
    text: str
    imports: tuple[str, ...] = ()  # the statements that bind the names in `text`
    kind: EditKind = EditKind.PLAIN
    # Shared by a wrapper's opening and closing: the length of what it wraps, and its own text.
    # Of two wrappers that meet at one offset, the one with the greater key is the outer one.
    nesting: tuple[int, str] = (0, "")


@dataclass(frozen=True)
class SourceSite:
    """An expression in the user's code."""

    source: SourceFile
    span: Span

    @property
    def node(self) -> ast.expr:
        return self.source.expressions[self.span]

    @property
    def place(self) -> str:
        """As FILE:LINE."""
        return f"{Path(self.source.path).name}:{self.span[0]}"

    @property
    def is_in_function(self) -> bool:
        """What runs on import, such as a decorator, has run before an edit can be measured."""
        inner: ast.AST = self.node
        for outer in self.source.ancestors(inner):
            if isinstance(outer, ast.FunctionDef) and inner in outer.body:
                return True
            if isinstance(outer, ast.Lambda) and inner is outer.body:
                return True
            inner = outer
        return False

    @property
    def can_be_wrapped(self) -> bool:
        """JAX also places operations at targets of assignments, as in `q, k, v = qkv`."""
        node = self.node
        is_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_in_literal = any(
            isinstance(outer, ast.JoinedStr | ast.pattern) for outer in self.source.ancestors(node)
        )
        return not (is_target or is_in_literal or isinstance(node, _CANNOT_BE_WRAPPED))

    def at(self, node: ast.expr) -> "SourceSite":
        """The site of another node in the same file."""
        return SourceSite(self.source, span_of(node))

    def replace(self, text: str, *imports: str) -> list[Edit]:
        return [Edit(self.source, *self.source.bounds(self.node), text, imports)]

    def wrap(self, before: str, after: str, *imports: str) -> list[Edit]:
        start, end = self.source.bounds(self.node)
        nesting = end - start, before + after
        return [
            Edit(self.source, start, start, before, imports, EditKind.OPENING, nesting),
            Edit(self.source, end, end, after, (), EditKind.CLOSING, nesting),
        ]

    def set_keyword(self, name: str, value: str, *imports: str) -> list[Edit]:
        """Sets a keyword argument of this call. A bare decorator becomes a call."""
        call = self.node
        if not isinstance(call, ast.Call):
            return self.wrap("", f"({name}={value})", *imports)
        if given := next((each for each in call.keywords if each.arg == name), None):
            return self.at(given.value).replace(value, *imports)
        bracket = self.source.bounds(call)[1] - 1
        arguments = [*call.args, *(each.value for each in call.keywords)]
        if not arguments:  # The bracket is replaced, so that a second keyword counts as an overlap.
            return [Edit(self.source, bracket, bracket + 1, f"{name}={value})", imports)]
        last_end = max(self.source.bounds(each)[1] for each in arguments)
        if last_end > bracket:  # A generator that is the only argument shares the call's brackets.
            return self.at(call.args[0]).wrap("(", f", {name}={value})", *imports)
        # The keyword goes after the last argument's own brackets, and before a trailing comma.
        tail = _COMMENT.sub(lambda match: " " * len(match[0]), self.source.text[last_end:bracket])
        at = last_end + tail.rfind(")") + 1
        return [Edit(self.source, at, at, f", {name}={value}", imports)]


def edits_overlap(edits: Iterable[Edit]) -> bool:
    """Whether one edit would change text that another replaces."""
    return any(
        later.start < earlier.end
        for own in group_by_file(edits).values()
        for earlier, later in pairwise(own)
    )


def group_by_file(edits: Iterable[Edit]) -> dict[SourceFile, list[Edit]]:
    """Each file's edits without duplicates, in the order in which their texts must stand."""
    inner_first = sorted(dict.fromkeys(edits), key=lambda edit: edit.nesting)
    at_one_offset = [
        *(edit for edit in inner_first if edit.kind is EditKind.CLOSING),
        *(edit for edit in inner_first if edit.kind is EditKind.PLAIN),
        *(edit for edit in reversed(inner_first) if edit.kind is EditKind.OPENING),
    ]
    found: dict[SourceFile, list[Edit]] = {}
    for edit in sorted(at_one_offset, key=lambda edit: (edit.start, edit.end)):
        found.setdefault(edit.source, []).append(edit)
    return found


def apply_edits(source: SourceFile, edits: Sequence[Edit]) -> str:
    """The file's new text. The edits must be in the order of `group_by_file`."""
    text, done = "", 0
    for edit in edits:
        text += source.text[done : edit.start]
        if text[-1:].isalpha() and edit.text[:1].isalpha():  # as in `return(x) @ w`
            text += " "
        text += edit.text
        done = edit.end
    return text + source.text[done:]


def missing_imports(source: SourceFile, edits: Sequence[Edit]) -> list[str]:
    """The edits' imports, without any whose name the file binds already, to whatever it is."""
    symbols = symtable.symtable(source.text, source.path, "exec").get_symbols()
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    wanted = {statement for edit in edits for statement in edit.imports}
    return sorted(statement for statement in wanted if statement.split()[-1] not in bound)
