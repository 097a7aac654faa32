"""The smallest groups of layers that have a time of their own in every case."""

from collections.abc import Iterator, Sequence
from itertools import chain

from jaxprof.analysis.views import is_deeper, name_at
from jaxprof.comparing.matching import Matches
from jaxprof.results.profile import (
    FORWARD,
    LAYOUT_KIND,
    LAYOUT_ROW,
    OVERHEAD_ROWS,
    UNUSED_ROW,
    Case,
    Row,
    RowKey,
    label_of,
    total,
)
from jaxprof.results.timing import Timing

# A row is a node (its case's position, its key). Rows that are linked to one node are one group.
_Node = tuple[int, RowKey]
# Negative positions make nodes of no case, at which rows meet. Those below _BLOCKS are blocks too.
_NEW, _COPIES, _FUSED, _BLOCKS = -1, -2, -3, -4


class Group:
    """Layers that are compared as one: their rows in each case, and their time there."""

    def __init__(self, rows: list[list[Row]], in_model: Sequence[bool]) -> None:
        self.rows, self._in_model = rows, in_model
        self.is_layer = all(row.is_layer for rows in self.rows for row in rows)
        self.times = [self._time(side) for side in range(len(in_model))]

    def _time_of(self, side: int, row: Row) -> float | None:
        return row.in_model_ms if self._in_model[side] else row.alone.typical_ms

    def is_estimate(self, side: int) -> bool:
        """The shares of one kernel are always in one group, and add up to what was measured.

        A collective's shares are in several, or all the backward rows of a step would be one group.
        """
        rows = [row for row in self.rows[side] if row.in_model_estimated]
        if not (self._in_model[side] and rows):
            return False
        kernels = [kernel for row in rows for kernel in row.kernels]
        is_share = any(row.comm_estimated for row in rows) or not kernels
        return is_share or any(kernel.is_estimate for kernel in kernels)

    def timings(self, side: int) -> list[Timing]:
        return [row.in_model if self._in_model[side] else row.alone for row in self.rows[side]]

    def _time(self, side: int) -> float | None:
        times = [(row, self._time_of(side, row)) for row in self.rows[side]]
        own = [ms for row, ms in times if ms is not None or not row.fused_into]
        if self._in_model[side]:  # There, a layer with no kernel has its work in another's row.
            own = [ms for ms in own if ms is not None]
        sum_ms = total(own) if own else None
        return None if sum_ms is None else round(sum_ms, 6)


def groups_of(
    cases: Sequence[Case], matches: Sequence[Matches], in_model: Sequence[bool], depth: int | None
) -> list[Group]:
    """`matches` has each later case's with the first case. Groups come in the first's order."""
    parents: dict[_Node, _Node] = {}  # a union-find forest

    def root(node: _Node) -> _Node:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parents[parent]
        return node

    for one, another in chain(_links_across(cases, matches), _links_within(cases, in_model, depth)):
        parents[root(one)] = root(another)

    groups: dict[_Node, list[list[Row]]] = {}
    for side, case in enumerate(cases):
        for row in case.rows:
            if row.layer != UNUSED_ROW:
                groups.setdefault(root((side, row.key)), [[] for _ in cases])[side].append(row)
    return [Group(rows, in_model) for rows in groups.values()]


def _links_across(
    cases: Sequence[Case], matches: Sequence[Matches]
) -> Iterator[tuple[_Node, _Node]]:
    """Links the rows of different cases that are the same layer."""
    for side, found in enumerate(matches, start=1):
        for row in cases[side].rows:
            if row.key in found.partners:
                yield (side, row.key), (0, found.partners[row.key])
            elif cases[side].tool == cases[1].tool:
                # Layers that the baseline lacks are the same in the others if their names are.
                yield (side, row.key), (_NEW, row.key)


def _links_within(
    cases: Sequence[Case], in_model: Sequence[bool], depth: int | None
) -> Iterator[tuple[_Node, _Node]]:
    """Links the rows whose times cannot be compared apart, and the rows of each block."""
    # TFLite and older releases have one row for a while loop or a cond, with all that is inside.
    unopened: set[str] = set()
    for case in cases:
        unopened |= {row.layer for row in case.rows} - {row.within for row in case.rows}
    is_one_tool = len({case.tool for case in cases}) == 1
    for side, case in enumerate(cases):
        keys = {row.label: row.key for row in case.rows}
        # Two tools may give one name to different blocks.
        blocks = _BLOCKS if is_one_tool else _BLOCKS - side
        for row in case.rows:
            node = side, row.key
            for kernel in row.kernels:
                # Only a kernel's own time was measured in each call, and not how it is shared.
                if in_model[side] and kernel.is_shared_work:
                    for label in kernel.shares:
                        yield node, (side, keys.get(label, row.key))
            if row.within and row.within in unopened:
                loop = keys.get(label_of(row.within, row.direction), (FORWARD, row.within))
                yield node, (side, loop)
            is_fused = row.is_merged or (in_model[side] and row.fused_into not in OVERHEAD_ROWS)
            if row.host_key and is_fused:
                yield node, (side, row.host_key)
            if row.layer == LAYOUT_ROW or is_copy(row, case):
                yield node, (_COPIES, (FORWARD, LAYOUT_ROW))
            elif case.method.name_separator:
                for part in row.layer.split(case.method.name_separator):
                    yield node, (_FUSED, (row.direction, part))
            if depth and row.is_layer and is_deeper(row, depth):
                yield node, (blocks, (row.direction, name_at(row, depth)))


def is_copy(row: Row, case: Case) -> bool:
    return bool(case.tool) and row.kind == LAYOUT_KIND
