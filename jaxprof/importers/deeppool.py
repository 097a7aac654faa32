"""DeepPool's profiles: a section for each batch, with layers keyed by their configuration."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, doubt, layer, number_rows, with_input
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import NUMBER, TextLine, fact, number, sections, table, until
from jaxprof.results.profile import Case, Row, parse_shape
from jaxprof.results.timing import Timing

_HEADER = r"#? ?config avg ?\(ms\) p50 p90 p99"
_ROW = (
    r"(?P<name>\w+)(?P<settings>\{.*\}) ?\[(?P<batch>\d{1,9})\] ?(?P<shape>\[[\d, ]*\]|\d+)"
    + rf" ({NUMBER})" * 4
)
_SUM = rf"SUM ?\(avg\) ({NUMBER})"
MARKS = TableMarks("p99", r"\} ?\[\d+\]", end="SUM")


def read(lines: Sequence[TextLine]) -> Reading | None:
    cases, unread = [], []
    for section in sections(lines, _HEADER):
        body = until(section[1:], _SUM)
        found = table(body, _ROW, resembles=r"^\w+\{|\}\[|^SUM")
        # What follows the sum belongs to no section, as when a header was lost.
        unread += found.unread + [line for line in section[len(body) + 1 :] if line.match(_ROW)]
        stated = fact(section, _SUM)
        for _, rows in groupby(found.rows, key=lambda each: each["batch"]):
            cases.append(_case(list(map(_row, rows)), number(stated) if stated else None))
    return Reading(cases, unread) if cases or unread else None


def _case(rows: list[Row], stated_ms: float | None) -> Case:
    warnings = doubts.of_sum("SUM(avg)", stated_ms, [r.alone.mean_ms or 0 for r in rows], 0.001)
    if stated_ms is None:
        warnings.append(doubt("no-end", "This section has no SUM(avg), so it may be cut short."))
    case = Case(
        number_rows(rows),
        runtime="deeppool",
        tool="DeepPool",
        notes=["DeepPool has no rows for activations. A row's configuration is in the JSON."],
        warnings=warnings,
    )
    return with_input(case, rows[0].input_shapes[0])


def _row(found: re.Match[str]) -> Row:
    mean, p50, p90, p99 = map(number, found.groups()[-4:])
    timing = Timing(median_ms=p50, mean_ms=mean, p50_ms=p50, p90_ms=p90, p99_ms=p99)
    pairs = re.findall(r"(\w+)\W? ?: ?(\[[\d, ]*\]|\d+|true)", found["settings"])
    return replace(
        layer(found["name"], found["name"], timing),
        input_shapes=[[int(found["batch"]), *parse_shape(found["shape"])]],
        settings={name: parse_shape(value.replace("true", "1")) for name, value in pairs},
    )
