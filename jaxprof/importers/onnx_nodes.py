"""Average times of an ONNX model's nodes, with a section for each input size."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.importers.reading import Reading, doubt, layer, number_rows, with_input
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import NUMBER, TextLine, matches, number, sections, table
from jaxprof.results.profile import Case, parse_shape
from jaxprof.results.timing import Timing

_HEADER = r"Running for input size.*"
_TOTAL = rf"Average total time over (\d{{1,9}}) runs.*: ({NUMBER}) ?ms"
_ROW = rf"Node ['‘’](.+)['’]: ({NUMBER}) ?ms"  # noqa: RUF001 - as a word processor sets them
MARKS = TableMarks("Running for input size", r"Node .{1,2000}: \d")


def read(lines: Sequence[TextLine]) -> Reading | None:
    parts = sections(lines, _HEADER)
    above = lines[: len(lines) - sum(map(len, parts))]
    cases, sizes = [], []
    unread = [line for line in above if line.match(_ROW)]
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
        case = Case(number_rows(rows), runtime="onnx", tool="ONNX node timings", whole_model=whole)
        shape = parse_shape(header.text)
        cases.append(with_input(case, shape))
        sizes.append(math.prod(shape))
    if any(
        sizes[at] < sizes[at - 1] and _is_every_node_slower(cases[at - 1], cases[at])
        for at in range(1, len(cases))
    ):
        warning = doubt(
            "cumulative",
            "Each section's times appear to include the sections before it: every node takes "
            "longer than in the section before, even on a smaller input.",
            "They are kept as the source gives them. Trust only the first section.",
        )
        cases[1:] = [replace(case, warnings=[warning]) for case in cases[1:]]
    return Reading(cases, unread) if cases else None


def _is_every_node_slower(before: Case, after: Case) -> bool:
    earlier = {row.layer: row.own_ms or 0 for row in before.rows}
    return all((row.own_ms or 0) > earlier.get(row.layer, 0) for row in after.rows)
