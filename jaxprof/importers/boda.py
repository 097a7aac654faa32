"""Boda's profiles: a line for each convolution, totals, and then every function by its time."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.analysis.usage import assume_watts
from jaxprof.errors import first_few
from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, doubt, layer, number_rows, with_input
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import NUMBER, TextLine, fact, matches, number, table
from jaxprof.results.profile import LAYOUT_KIND, Case, Row, parse_shape
from jaxprof.results.timing import Timing

_PREFIXES = {"n": -9, "u": -6, "µ": -6, "m": -3, "K": 3, "M": 6, "G": 9, "T": 12, "P": 15}
_AMOUNT = rf"{NUMBER} ?[{''.join(_PREFIXES)}]?"
_ARRAY = rf"([\d*]+)={_AMOUNT}B"
_SHAPES = rf"(\S+) input {_ARRAY} filts {_ARRAY} out {_ARRAY}"
_WORK = (
    rf"(\S+) FWD ({_AMOUNT})F ({_AMOUNT})B(?: FWD_AI \S+)?(?: MxNxK=([\dx]+))?"
    rf"(?: --- ({_AMOUNT})s \S+)?"
)
_LIKE_A_CONVOLUTION = r"^\S+\s+(input|FWD)\s+\d"
_TIMED = rf"({_AMOUNT})s {NUMBER}% {_AMOUNT}s {NUMBER}% (\S+)"
_HEADER = r"time time% cum_time cum_time% func_name"
_TITLE = r"profile-(\S+)\.txt"
_TRANSPOSE = "__inxp"
MARKS = TableMarks("cum_time%", r"%\s+\d\S{0,30}s\s+[\d.,]+%")


def read(lines: Sequence[TextLine]) -> Reading | None:
    starts, has_ended = [0], False
    for at, line in enumerate(lines):
        if has_ended and line.match(f"{_TITLE}|{_SHAPES}|{_WORK}"):
            starts.append(at)
            has_ended = False
        if line.match(f"{_HEADER}|-+ FWD TOTALS -+"):
            has_ended = True
    parts = [_profile(lines[a:b]) for a, b in zip(starts, [*starts[1:], None], strict=True)]
    cases = [case for case, _ in parts if case.rows]
    model = fact(lines, r".*--model-name=(\S+).*")
    return Reading(cases, [x for _, unread in parts for x in unread], model) if cases else None


def _profile(lines: Sequence[TextLine]) -> tuple[Case, list[TextLine]]:
    either = f"{_SHAPES}|{_WORK}"
    header = next((at for at, line in enumerate(lines) if line.match(_HEADER)), len(lines))
    first = next(
        (at for at, line in enumerate(lines) if re.match(_LIKE_A_CONVOLUTION, line.text)),
        header,
    )
    unread = table(lines[first:header], either, _LIKE_A_CONVOLUTION).unread
    timed = table(lines[header + 1 :], _TIMED, r"^\d\S*\s+\S+%|^\S+\s+\S+%\s+\S+\s+\S+%")
    times = {found[2]: _milliseconds(found[1]) for found in timed.rows}

    shapes = {found[1]: found for found in matches(lines, _SHAPES)}
    rows = [_convolution(found, shapes.get(found[1]), times) for found in matches(lines, _WORK)]
    known = {row.layer for row in rows}
    warnings = []
    odd = [
        row.layer
        for row in rows
        if times.get(row.layer) and not math.isclose(times[row.layer], row.alone_ms or 0)
    ]
    if odd:
        message = f"The source gives two times for {first_few(odd)}."
        warnings.append(doubt("two-times", message, "The first is kept."))
    for found in timed.rows:
        if found[2] not in known:
            kind = LAYOUT_KIND if found[2].endswith(_TRANSPOSE) else None
            rows.append(layer(found[2], kind, _single_timing(_milliseconds(found[1]))))
    if stated := fact(lines, rf"total _inxp time: ({_AMOUNT})s"):
        transposes = [ms for name, ms in times.items() if name.endswith(_TRANSPOSE)]
        warnings += doubts.of_sum("total _inxp time in ms", _milliseconds(stated), transposes, 0)

    seconds = fact(lines, rf"-+ INPUT: RUNTIME=({NUMBER})s -+")
    case = Case(
        number_rows(rows),
        runtime=fact(lines, _TITLE) or "boda",
        tool="Boda",
        whole_model=_single_timing(_milliseconds(seconds)) if seconds else Timing(),
        notes=[
            "Boda gives the order, FLOPs and shapes only for convolutions. The other rows are "
            "sorted by time."
        ],
        warnings=warnings,
    )
    case = with_input(case, parse_shape(fact(lines, r".*node dims: ([\d*]+)=.*") or ""))
    watts = fact(lines, rf"-+ INPUT: POWER=({NUMBER})W -+")
    if watts and number(watts):
        case = assume_watts(case, number(watts))
    return case, unread + timed.unread


def _convolution(work: re.Match[str], shapes: re.Match[str] | None, times: dict[str, float]) -> Row:
    name, flops, moved, sizes, time = work.groups()
    mnk = parse_shape(sizes or "")
    # The sizes give the FLOPs to more digits than are printed.
    exact = 2 * math.prod(mnk)
    time_ms = _milliseconds(time) if time else times.get(name)
    return replace(
        layer(name, "conv", _single_timing(time_ms)),
        flops=exact if math.isclose(exact, _amount(flops), rel_tol=0.01) else round(_amount(flops)),
        bytes=round(_amount(moved)),
        mnk=mnk if len(mnk) == 3 else None,
        input_shapes=[parse_shape(shapes[2])] if shapes else [],
        output_shapes=[parse_shape(shapes[4])] if shapes else [],
    )


def _amount(text: str) -> float:
    return number(text.rstrip(" " + "".join(_PREFIXES))) * 10.0 ** _PREFIXES.get(text[-1], 0)


def _milliseconds(seconds: str) -> float:
    return round(1000 * _amount(seconds), 6)


def _single_timing(milliseconds: float | None) -> Timing:
    return Timing(median_ms=milliseconds)
