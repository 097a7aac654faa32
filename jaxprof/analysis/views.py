"""Views of a case's rows: rolled up to a depth, sorted, and cut to the top few."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from jaxprof.errors import RequestError
from jaxprof.results.adding_up import BLOCK, BLOCK_OF_KERNELS, added_up
from jaxprof.results.profile import BACKWARD, OVERHEAD_ROWS, Case, Row
from jaxprof.results.timing import Timing

SORT_KEYS = ("order", "time", "flops", "params", "comm")
_FIELDS = {"comm": "comm_exposed_ms"}
BLOCK_KIND = "block"


@dataclass(frozen=True)
class View:
    sort: str = "order"
    top: int | None = None
    depth: int | None = None
    kernels: bool = False
    columns: tuple[str, ...] = ()  # groups and single ones; none leaves the usual table

    def __post_init__(self) -> None:
        check_sort(self.sort, SORT_KEYS)
        check_count("top", self.top)
        check_count("depth", self.depth)


def check_sort(sort: str, keys: Sequence[str]) -> None:
    if sort not in keys:
        raise RequestError(f"Cannot sort by '{sort}'.", f"Choose from: {', '.join(keys)}.")


def check_count(flag: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise RequestError(f"--{flag} cannot be {value}.", "Give a number above zero.")


@dataclass(frozen=True)
class Line:
    """A row with its place in the view."""

    row: Row
    share: float | None  # of the sum of all rows' times
    cumulative_share: float | None


def select(case: Case, view: View) -> tuple[list[Line], int]:
    """The lines to show, and how many there were before `top` cut them."""
    rows = roll_up(case, view.depth)
    count = len(rows)
    sort = view.sort
    if sort == "order" and view.top:  # The top rows are the costliest, never just the first.
        sort = "time" if any(case.time_of(row) is not None for row in rows) else "flops"
    if sort != "order":
        value_of = case.time_of if sort == "time" else attrgetter(_FIELDS.get(sort, sort))
        rows = sorted(rows, key=lambda row: _descending(value_of(row)))

    return lines_of(case, rows[: view.top], is_cumulative=sort == "time"), count


def lines_of(case: Case, rows: Sequence[Row], is_cumulative: bool = False) -> list[Line]:
    lines, running, whole = [], 0.0, case.rows_ms
    for row in rows:
        time = case.time_of(row)
        share = time / whole if whole and time is not None else None
        running += share or 0.0
        lines.append(Line(row, share, running if is_cumulative and share is not None else None))
    return lines


def _descending(value: float | None) -> float:
    return 1.0 if value is None else -value


def is_deeper(row: Row, depth: int) -> bool:
    return len(row.path) + (row.operation is not None) > depth


def name_at(row: Row, depth: int) -> str:
    """That of the block which holds the row at this depth, or else its own."""
    return "/".join(row.path[:depth]) if is_deeper(row, depth) else row.layer


def roll_up(case: Case, depth: int | None) -> list[Row]:
    """Merges the rows below each path of `depth` parts."""
    if depth is None:
        return case.rows
    groups: dict[tuple[str, str], list[Row]] = {}
    block_of: dict[tuple[str, str] | None, tuple[str, str]] = {}
    for row in case.rows:
        block_of[row.key] = row.direction, name_at(row, depth)
        groups.setdefault(block_of[row.key], []).append(row)
    # A bracketed row holds the work of both passes.
    block_of |= {(BACKWARD, row.layer): row.key for row in case.rows if not row.is_layer}

    rows = []
    for (direction, name), members in groups.items():
        row = members[0]
        if [member.layer for member in members] != [name]:
            row = _block(name, members, case, depth)
        # A block was fused into another only if all of its work was.
        hosts = {block_of.get(m.host_key) for m in members if m.fused_into or case.time_of(m)}
        host = hosts.pop() if len(hosts) == 1 and row.key not in hosts else None
        is_across = host is not None and host[0] != direction and host[1] not in OVERHEAD_ROWS
        rows.append(
            replace(
                row,
                fused_into=host[1] if host else None,
                fused_into_direction=host[0] if host and is_across else None,
            )
        )
    return rows


def _block(name: str, members: Sequence[Row], case: Case, depth: int) -> Row:
    rules = BLOCK_OF_KERNELS if case.method.per_kernel else BLOCK
    block = added_up(members, rules, layer=name, kind=BLOCK_KIND, path=members[0].path[:depth])
    has_unknown = any(row.in_model_ms is None and not row.fused_into for row in members)
    if case.tracing and has_unknown and not case.tracing.is_complete:
        return replace(block, in_model_ms=None, in_model=Timing(), kernels=[])
    return block
