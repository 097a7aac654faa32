"""Views of a case's rows: rolled up to a depth, sorted, and cut to the top few."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from jaxprof.errors import RequestError
from jaxprof.results.profile import Case, Row, total
from jaxprof.results.timing import Timing

SORT_KEYS = ("order", "time", "flops", "params")
BLOCK_KIND = "block"

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class View:
    sort: str = "order"
    top: int | None = None
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.sort not in SORT_KEYS:
            raise RequestError(
                f"Cannot sort by '{self.sort}'.", f"Choose from: {', '.join(SORT_KEYS)}."
            )
        for name, value in (("top", self.top), ("depth", self.depth)):
            if value is not None and value < 1:
                raise RequestError(f"--{name} cannot be {value}.", "Give a number above zero.")


@dataclass(frozen=True)
class Line:
    """A row with its place in the view."""

    row: Row
    share: float | None  # of the sum of all layers' times
    cumulative_share: float | None


def select(case: Case, view: View) -> tuple[list[Line], int]:
    """The lines to show, and how many there were before `top` cut them."""
    rows = case.rows if view.depth is None else roll_up(case.rows, view.depth)
    count = len(rows)
    sort = view.sort
    if sort == "order" and view.top:  # The top rows are the costliest, never just the first.
        sort = "time" if any(row.alone_ms is not None for row in rows) else "flops"
    if sort != "order":
        attribute = "alone_ms" if sort == "time" else sort
        rows = sorted(rows, key=lambda row: _descending(getattr(row, attribute)))

    lines, running, whole = [], 0.0, case.layers_ms
    for row in rows[: view.top]:
        share = row.alone_ms / whole if whole and row.alone_ms is not None else None
        running += share or 0.0
        lines.append(Line(row, share, running if sort == "time" and share is not None else None))
    return lines, count


def _descending(value: float | None) -> float:
    return 1.0 if value is None else -value


def roll_up(rows: Sequence[Row], depth: int) -> list[Row]:
    """Merges the rows below each path of `depth` parts."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        is_deeper = len(row.path) + (row.operation is not None) > depth
        groups.setdefault("/".join(row.path[:depth]) if is_deeper else row.layer, []).append(row)
    return [
        members[0]
        if [member.layer for member in members] == [name]
        else _block(name, members, depth)
        for name, members in groups.items()
    ]


def _block(name: str, members: Sequence[Row], depth: int) -> Row:
    # Medians and means are added. The other statistics of a sum were not measured.
    alone = Timing(
        median_ms=_rounded(total(row.alone_ms for row in members)),
        mean_ms=_rounded(total(row.alone.mean_ms for row in members)),
    )
    block = Row(
        index=members[0].index,
        layer=name,
        kind=BLOCK_KIND,
        path=members[0].path[:depth],
        direction=members[0].direction,
        calls=_shared([row.calls for row in members]),
        input_shapes=next((row.input_shapes for row in members if row.input_shapes), []),
        output_shapes=members[-1].output_shapes,
        compute_dtype=_shared([row.compute_dtype for row in members]),
        params=total(row.params for row in members),
        flops=total(row.flops for row in members),
        bytes=total(row.bytes for row in members),
        alone=alone,
    )
    if not alone.median_ms:
        return block
    half = alone.median_ms / 2
    return replace(
        block,
        noisy=sum(row.alone_ms or 0 for row in members if row.noisy) > half,
        on_floor=sum(row.alone_ms or 0 for row in members if row.on_floor) > half,
    )


def _shared(values: Sequence[_Item]) -> _Item | None:
    return values[0] if len(set(values)) == 1 else None


def _rounded(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else round(milliseconds, 6)
