"""Average times of an ONNX model's nodes, with a section for each input size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from jaxprof.importers.reading import Reading, doubt, layer, numbered, shape_in, with_input
from jaxprof.importers.text import NUMBER, Line, matches, number, sections, table
from jaxprof.results.profile import Case
from jaxprof.results.timing import Timing

_HEADER = r"Running for input size.*"
_TOTAL = rf"Average total time over (\d{{1,9}}) runs.*: ({NUMBER}) ?ms"
_ROW = rf"Node ['‘’](.+)['’]: ({NUMBER}) ?ms"  # noqa: RUF001 - as a word processor sets them


def read(lines: Sequence[Line]) -> Reading | None:
    parts = sections(lines, _HEADER)
    above = lines[: len(lines) - sum(map(len, parts))]
    cases, unread = [], [line for line in above if line.match(_ROW)]
    for header, *body in parts:
        found = table(
            [line for line in body if not line.match(f"{_TOTAL}|=+")], _ROW, r"^Node\b|\W: \S+ ms$"
        )
        unread += found.unread
        total = next(matches(body, _TOTAL), None)
        samples = int(total[1]) if total else None
        rows = [
            layer(r[1], None, Timing(mean_ms=number(r[2]), samples=samples)) for r in found.rows
        ]
        whole = Timing(mean_ms=number(total[2]), samples=samples) if total else Timing()
        case = Case(numbered(rows), runtime="onnx", tool="ONNX node timings", whole_model=whole)
        cases.append(with_input(case, shape_in(header.text)))
    if any(_includes(*pair) for pair in pairwise(cases)):
        warning = doubt(
            "cumulative",
            "Each section's times appear to include the sections before it: every node takes "
            "longer than in the section before, even on a smaller input.",
            "They are kept as the source gives them. Trust only the first section.",
        )
        cases[1:] = [replace(case, warnings=[warning]) for case in cases[1:]]
    return Reading(cases, unread) if cases else None


def _includes(before: Case, after: Case) -> bool:
    sizes = [math.prod(shape_in("".join(case.inputs))) for case in (before, after)]
    earlier = {row.layer: row.own_ms or 0 for row in before.rows}
    return sizes[1] < sizes[0] and all(
        (r.own_ms or 0) > earlier.get(r.layer, 0) for r in after.rows
    )
