"""Views of a case's rows: chosen, rolled up to a depth, grouped, sorted, and cut to the top few."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from operator import attrgetter

from jaxprof.analysis.roofline import Roofline
from jaxprof.analysis.usage import has_memory_peak
from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.profile import (
    BACKWARD,
    OVERHEAD_ROWS,
    Case,
    Row,
    RowKey,
    is_bracketed,
    label_of,
)
from jaxprof.results.row_fields import BLOCK, BLOCK_OF_KERNELS, add_up
from jaxprof.results.timing import Timing

SORT_KEYS = ("order", "time", "flops", "params", "memory", "comm", "peak")
_SORTED_FIELDS = {"memory": "at_peak_bytes", "comm": "comm_exposed_ms"}
BLOCK_KIND = "block"


@dataclass(frozen=True)
class View:
    sort: str = "order"
    top: int | None = None
    depth: int | None = None
    kernels: bool = False
    columns: tuple[str, ...] = ()  # names of groups and of columns; empty for the usual table
    group: str | None = None
    filters: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_sort(self.sort, SORT_KEYS)
        check_count("top", self.top)
        check_count("depth", self.depth)
        check_group(self.group, self.depth)

    @property
    def needs_memory_peak(self) -> bool:
        return self.sort == "memory" or not {"memory", "at_peak"}.isdisjoint(self.columns)


def cannot_sort(case: Case, view: View) -> bool:
    """Whether the case lacks the figure to sort by. Its rows are then as with no `sort`."""
    if view.sort == "peak":
        return all(place.share is None for place in map(Roofline(case).place_of, case.rows))
    return view.sort == "memory" and not has_memory_peak(case)


def as_filters(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def check_sort(sort: str, keys: Sequence[str]) -> None:
    if sort not in keys:
        raise RequestError(f"Cannot sort by '{sort}'.", f"Choose from: {', '.join(keys)}.")


def check_count(flag: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise RequestError(f"--{flag} cannot be {value}.", "Give a number above zero.")


@dataclass(frozen=True)
class ViewRow:
    """A row with its place in the view."""

    row: Row
    share: float | None  # of the sum of all rows' times
    cumulative_share: float | None
    members: Sequence[Row] = ()  # with --group, the rows that `row` adds up

    @property
    def rated(self) -> Row:
        """The row for the roofline. A group has no rates if some of its work is timed elsewhere."""
        if len(self.members) > 1 and any(member.own_ms is None for member in self.members):
            return replace(self.row, flops=None, bytes=None)
        return self.row


def select(case: Case, view: View) -> tuple[list[ViewRow], int]:
    """The lines to show, and how many there were before `top` cut them."""
    rows, members = _rows_and_members(case, view)
    count = len(rows)
    sort = "order" if cannot_sort(case, view) else view.sort
    if sort == "order" and view.top:  # The top rows are the costliest, never just the first.
        sort = "time" if any(case.time_of(row) is not None for row in rows) else "flops"
    if sort == "peak":
        rated = (ViewRow(row, None, None, members.get(row.key, ())) for row in rows)
        rows = [line.row for line in furthest_below_first(case, rated)]
    elif sort != "order":
        value_of = case.time_of if sort == "time" else attrgetter(_SORTED_FIELDS.get(sort, sort))
        rows = sorted(rows, key=lambda row: _descending(value_of(row)))

    lines = lines_of(case, rows[: view.top], is_cumulative=sort == "time")
    return [replace(line, members=members.get(line.row.key, ())) for line in lines], count


def furthest_below_first(case: Case, lines: Iterable[ViewRow]) -> list[ViewRow]:
    """The lines by their share of the roofline, with those whose share is unknown last."""
    roofline = Roofline(case)

    def key(line: ViewRow) -> tuple[bool, float]:
        share = roofline.place_of(line.rated).share
        return share is None, share or 0.0

    return sorted(lines, key=key)


def rows_in(case: Case, view: View) -> list[Row]:
    """All of the view's rows, in the order of execution."""
    return _rows_and_members(case, view)[0]


def _rows_and_members(case: Case, view: View) -> tuple[list[Row], dict[RowKey, list[Row]]]:
    chosen = [row for row in case.rows if is_chosen(row, view.filters)]
    rows = roll_up(replace(case, rows=chosen), view.depth)
    if not view.group:
        return rows, {}
    names = group_names(((row.layer, row.kind) for row in rows if _is_grouped(row)), view.group)

    def group(name: str, members: Sequence[Row]) -> Row:
        kind = members[0].kind if len({each.kind for each in members}) == 1 else BLOCK_KIND
        row = _make_block(members, case, layer=name, kind=kind)
        return replace(row, path=[name] if view.group == KIND else name.split("/"))

    return _merge_by_name(case, rows, lambda row: names.get(row.layer, row.layer), group)


def _is_grouped(row: Row) -> bool:
    return row.is_layer and not is_bracketed(row.layer)


def lines_of(case: Case, rows: Sequence[Row], is_cumulative: bool = False) -> list[ViewRow]:
    lines, running, whole = [], 0.0, case.rows_ms
    for row in rows:
        time = case.time_of(row)
        share = time / whole if whole and time is not None else None
        running += share or 0.0
        lines.append(ViewRow(row, share, running if is_cumulative and share is not None else None))
    return lines


def times_of_members(case: Case, line: ViewRow) -> list[float]:
    """The times of a group's members, for those that have a time of their own."""
    return [ms for ms in map(case.time_of, line.members) if ms is not None]


def _descending(value: float | None) -> float:
    """A sort key that puts the largest value first, and unknown values last."""
    return 1.0 if value is None else -value


def is_deeper(row: Row, depth: int) -> bool:
    own_depth = len(row.path) if row.operation is None else len(row.path) + 1
    return own_depth > depth


def name_at(row: Row, depth: int) -> str:
    """The name of the block that holds the row at this depth, or else the row's own name."""
    return "/".join(row.path[:depth]) if is_deeper(row, depth) else row.layer


def roll_up(case: Case, depth: int | None) -> list[Row]:
    """Merges the rows below each path of `depth` parts."""
    if depth is None:
        return case.rows

    def block(name: str, members: Sequence[Row]) -> Row:
        return _make_block(members, case, layer=name, kind=BLOCK_KIND, path=members[0].path[:depth])

    rows, _ = _merge_by_name(case, case.rows, lambda row: name_at(row, depth), block)
    return rows


def _merge_by_name(
    case: Case,
    parts: Sequence[Row],
    name_of: Callable[[Row], str],
    make_row: Callable[[str, Sequence[Row]], Row],
) -> tuple[list[Row], dict[RowKey, list[Row]]]:
    """One row for each name in each pass, and the parts of each such row."""
    groups: dict[RowKey, list[Row]] = {}
    # What a row was fused into may have been filtered out.
    block_of: dict[RowKey | None, RowKey] = {
        row.host_key: row.host_key for row in parts if row.host_key
    }
    for row in parts:
        block_of[row.key] = row.direction, name_of(row)
        groups.setdefault(block_of[row.key], []).append(row)
    # A bracketed row holds the work of both passes.
    block_of |= {(BACKWARD, row.layer): row.key for row in parts if not row.is_layer}

    rows = []
    for (_, name), members in groups.items():
        is_unchanged = len(members) == 1 and members[0].layer == name
        row = members[0] if is_unchanged else make_row(name, members)
        working = [member for member in members if member.fused_into or case.time_of(member)]
        hosts = [block_of.get(member.host_key) for member in working]
        rows.append(_with_host(row, _common_host(hosts, has_time=case.time_of(row) is not None)))
    return rows, groups


def _common_host(hosts: Sequence[RowKey | None], has_time: bool) -> RowKey | None:
    """The row that a block was fused into. `hosts` has that row, or None, for each of its layers.

    A block was fused into another only if all of its work was. A block with no time at all names
    the row that holds most of its layers.
    """
    if not hosts or None in hosts:
        return None
    return statistics.mode(hosts) if len(set(hosts)) == 1 or not has_time else None


def _with_host(row: Row, host: RowKey | None) -> Row:
    if host is None or host == row.key:
        return replace(row, fused_into=None, fused_into_direction=None)
    direction, layer = host
    is_across = direction != row.direction and layer not in OVERHEAD_ROWS
    return replace(row, fused_into=layer, fused_into_direction=direction if is_across else None)


def _make_block(members: Sequence[Row], case: Case, **known: object) -> Row:
    rules = BLOCK_OF_KERNELS if case.method.per_kernel else BLOCK
    block = add_up(members, rules, **known)
    has_unknown = any(row.in_model_ms is None and not row.fused_into for row in members)
    if case.tracing and has_unknown and not case.tracing.is_complete:
        return replace(block, in_model_ms=None, in_model=Timing(), kernels=[])
    return block


PATTERN, KIND = "pattern", "kind"
_NUMBERED = re.compile(r"(.*?)(\d+)")


def check_group(group: str | None, depth: int | None) -> None:
    if group not in (None, PATTERN, KIND):
        fix = f"{did_you_mean(str(group), [PATTERN, KIND])}Give {PATTERN} or {KIND}."
        raise RequestError(f"--group cannot be '{group}'.", fix)
    if group == KIND and depth:
        raise RequestError(
            "--group kind cannot be combined with --depth, since a block holds layers of several "
            "kinds.",
            "Drop one.",
        )


def is_chosen(row: Row, filters: Sequence[str]) -> bool:
    """A filter is a kind, a part of a name, or such a part with wildcards."""
    name = row.layer.lower()
    return not filters or any(
        text == row.kind or text in name or fnmatchcase(name, f"*{text}*")
        for text in (each.strip().lower() for each in filters)
    )


def group_names(layers: Iterable[tuple[str, str]], group: str) -> dict[str, str]:
    """Takes each layer's name and kind, and gives the name of its group."""
    kinds = dict(layers)
    return kinds if group == KIND else _patterns(list(kinds))


def repeated_labels(rows: Iterable[Row]) -> dict[str, str]:
    """For each layer's label, the label that it shares with its like in the other blocks."""
    layers = [row for row in rows if row.is_layer]
    names = _patterns(list(dict.fromkeys(row.layer for row in layers)))
    return {row.label: label_of(names[row.layer], row.direction) for row in layers}


def _patterns(names: Sequence[str]) -> dict[str, str]:
    """Inside a repeated block, `fc1` and `fc2` are different layers, and keep their numbers."""
    paths = {name: name.split("/") for name in names}
    for depth in range(max(map(len, paths.values()), default=0)):
        siblings: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
        for path in paths.values():
            if len(path) <= depth:
                continue
            is_last = len(path) == depth + 1
            if not (is_last and any("*" in part for part in path)):
                siblings[*path[:depth], _starred(path[depth], is_last)].append(path)
        for (*_, starred), own in siblings.items():
            if len({path[depth] for path in own}) > 1:
                for path in own:
                    path[depth] = starred
    return {name: "/".join(path) for name, path in paths.items()}


def _starred(part: str, is_last: bool) -> str:
    if found := _NUMBERED.fullmatch(part):
        return f"{found[1]}*"
    return f"{part}#*" if is_last else part  # `relu` goes with `relu#2`, `relu#3` and so on.
