"""The smallest groups of layers that have a time of their own in every case."""

from collections.abc import Sequence

from jaxprof.analysis.views import is_deeper, name_at
from jaxprof.comparing.matching import Key, Matches
from jaxprof.results.profile import (
    FORWARD,
    LAYOUT_KIND,
    LAYOUT_ROW,
    OVERHEAD_ROWS,
    UNUSED_ROW,
    Case,
    Row,
    label_of,
    total,
)
from jaxprof.results.timing import Timing

_Node = tuple[int, Key]  # a case's place in the comparison, and its row
# Nodes of no case, at which rows meet.
_NEW, _COPIES, _FUSED, _BLOCKS = -1, -2, -3, -4


class Group:
    """Its rows in each case, and their time there."""

    def __init__(self, rows: list[list[Row]], in_model: Sequence[bool]) -> None:
        self.rows, self._in_model = rows, in_model
        self.is_layer = all(row.is_layer for rows in self.rows for row in rows)
        self.times = [self._time(side) for side in range(len(in_model))]

    def _time_of(self, side: int, row: Row) -> float | None:
        return row.in_model_ms if self._in_model[side] else row.alone.typical_ms

    def is_estimate(self, side: int) -> bool:
        """The shares of one kernel are always in one group, and add up to what was measured.

        Those of a collective are not, or all the backward rows of a step would be one.
        """
        rows = [row for row in self.rows[side] if self._in_model[side] and row.in_model_estimated]
        kernels = [kernel for row in rows for kernel in row.kernels]
        is_share = any(row.comm_estimated for row in rows) or not kernels
        return bool(rows) and (is_share or any(kernel.is_estimate for kernel in kernels))

    def timings(self, side: int) -> list[Timing]:
        return [row.in_model if self._in_model[side] else row.alone for row in self.rows[side]]

    def _time(self, side: int) -> float | None:
        times = [(row, self._time_of(side, row)) for row in self.rows[side]]
        own = [ms for row, ms in times if ms is not None or not row.fused_into]
        # In the model, a layer with no kernel has its work in another's row.
        own = [ms for ms in own if ms is not None] if self._in_model[side] else own
        found = total(own) if own else None
        return found and round(found, 6)


def groups_of(
    cases: Sequence[Case], matches: Sequence[Matches], in_model: Sequence[bool], depth: int | None
) -> list[Group]:
    """`matches` are those of each later case with the first. Groups come in the first's order."""
    parents: dict[_Node, _Node] = {}

    def root(node: _Node) -> _Node:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]
        return node

    def join(one: _Node, another: _Node) -> None:
        parents[root(one)] = root(another)

    for side, found in enumerate(matches, start=1):
        for key, own in found.partners.items():
            join((side, key), (0, own))
    # Layers that the baseline lacks are the same in the others if their names are.
    for side, found in enumerate(matches, start=1):
        for row in cases[side].rows:
            if row.key not in found.partners and cases[side].tool == cases[1].tool:
                join((side, row.key), (_NEW, row.key))

    # TFLite and older releases have one row for a while loop or a cond, with all that is inside.
    opened = [{row.within for row in case.rows} for case in cases]
    whole = {
        r.layer for at, case in enumerate(cases) for r in case.rows if r.layer not in opened[at]
    }
    is_one_tool = len({case.tool for case in cases}) == 1
    for side, case in enumerate(cases):
        keys = {row.label: row.key for row in case.rows}
        for row in case.rows:
            # Only a kernel's own time was measured in each call, and not how it is shared.
            shared = (kernel for kernel in row.kernels if in_model[side] and kernel.is_shared_work)
            for label in (label for kernel in shared for label in kernel.shares):
                join((side, row.key), (side, keys.get(label, row.key)))
            if row.within and row.within in whole:
                own = keys.get(label_of(row.within, row.direction), (FORWARD, row.within))
                join((side, row.key), (side, own))
            is_fused = row.is_merged or (in_model[side] and row.fused_into not in OVERHEAD_ROWS)
            if row.host_key and is_fused:
                join((side, row.key), (side, row.host_key))
            if row.layer == LAYOUT_ROW or is_copy(row, case):
                join((side, row.key), (_COPIES, (FORWARD, LAYOUT_ROW)))
            elif case.method.name_separator:
                for part in row.layer.split(case.method.name_separator):
                    join((side, row.key), (_FUSED, (row.direction, part)))
            if depth and row.is_layer and is_deeper(row, depth):
                block = row.direction, name_at(row, depth)
                join((side, row.key), (_BLOCKS - side * (not is_one_tool), block))

    groups: dict[_Node, list[list[Row]]] = {}
    for side, case in enumerate(cases):
        for row in case.rows:
            if row.layer != UNUSED_ROW:
                groups.setdefault(root((side, row.key)), [[] for _ in cases])[side].append(row)
    return [Group(rows, in_model) for rows in groups.values()]


def is_copy(row: Row, case: Case) -> bool:
    return bool(case.tool) and row.kind == LAYOUT_KIND
