"""The smallest groups of layers that have a time of their own in every case."""

from collections.abc import Sequence
from dataclasses import dataclass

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
)

FUSED_BY_TENSORRT = " + "

_Node = tuple[int, Key]  # a case's place in the comparison, and its row
# Nodes of no case, at which rows meet.
_NEW, _COPIES, _TENSORRT, _BLOCKS = -1, -2, -3, -4


@dataclass(frozen=True)
class Group:
    rows: list[list[Row]]  # in each case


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

    is_one_tool = len({case.tool for case in cases}) == 1
    for side, case in enumerate(cases):
        for row in case.rows:
            is_fused = row.is_merged or (in_model[side] and row.fused_into not in OVERHEAD_ROWS)
            if row.host_key and is_fused:
                join((side, row.key), (side, row.host_key))
            if row.layer == LAYOUT_ROW or is_copy(row, case):
                join((side, row.key), (_COPIES, (FORWARD, LAYOUT_ROW)))
            elif case.runtime == "tensorrt":
                for part in row.layer.split(FUSED_BY_TENSORRT):
                    join((side, row.key), (_TENSORRT, (row.direction, part)))
            if depth and row.is_layer and is_deeper(row, depth):
                block = row.direction, name_at(row, depth)
                join((side, row.key), (_BLOCKS - side * (not is_one_tool), block))

    groups: dict[_Node, Group] = {}
    for side, case in enumerate(cases):
        for row in case.rows:
            if row.layer != UNUSED_ROW:
                group = groups.setdefault(root((side, row.key)), Group([[] for _ in cases]))
                group.rows[side].append(row)
    return list(groups.values())


def is_copy(row: Row, case: Case) -> bool:
    return bool(case.tool) and row.kind == LAYOUT_KIND
