"""The log of TFLite's `benchmark_model --enable_op_profiling=true`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, doubt, layer, numbered
from jaxprof.importers.text import NUMBER, Line, fact, number, sections, table, until
from jaxprof.results.profile import Case, Row
from jaxprof.results.timing import Timing

_RUN_ORDER = r"=+ Run Order =+"
_HEADER = r"\[node type\].*"
_END = rf"{_HEADER}|=+ .* =+|Number of nodes executed.*|Timings \(.*"
# Later versions have no start column, and the memory that an op takes can be negative.
_ROW = (
    rf"(?P<kind>.+?)(?: -?{NUMBER})? (?P<first>{NUMBER}) (?P<mean>{NUMBER}) (?P<percent>{NUMBER})% "
    rf"{NUMBER}% -?{NUMBER} (?P<calls>\d{{1,9}}) (?P<name>.+)"
)
# The table of these has the same header as that of the ops.
_SETTING_UP = ("AllocateTensors", "ModifyGraphWithDelegate")


def read(lines: Sequence[Line]) -> Reading | None:
    if not sections(lines, _RUN_ORDER):
        return None
    logs = [until(lines, "STARTING!"), *sections(lines, "STARTING!")]
    parts = [part for log in logs if (part := _case(log))]
    graph = fact(lines, r"Graph: \[(.+)\]")
    return Reading(
        [case for case, _ in parts],
        [line for _, unread in parts for line in unread],
        model=PurePosixPath(graph).name if graph else None,
    )


def _case(log: Sequence[Line]) -> tuple[Case, list[Line]] | None:
    tables = []
    for section in sections(log, _RUN_ORDER):
        # The next table has the same header, and the same ops again.
        body = until(section[2 if section[1:] and section[1].match(_HEADER) else 1 :], _END)
        found = table(body, _ROW, resembles=r"\d%\s+\S+%|^[A-Z][A-Z_0-9]+\s+\d")
        if any(row["kind"] not in _SETTING_UP for row in found.rows):
            tables.append((section, found))
    if not tables:
        return None
    (section, found), *others = tables

    count = fact(section, r"Timings \(microseconds\): count=(\d{1,9}).*")
    samples = int(count) if count else None
    mean = fact(log, rf".*timings in us.* Inference(?: \(avg\))?: ({NUMBER}).*")
    threads = fact(log, r"Num threads: \[([1-9]\d{0,3})\]")
    warnings = [
        *doubts.of_count(fact(section, r"Number of nodes executed: (\d{1,9})"), len(found.rows)),
        *doubts.of_percentages([number(row["percent"]) for row in found.rows]),
    ]
    if any(not int(row["calls"]) for row in found.rows):
        message = "The source says that ops which took time were called 0 times."
        warnings.append(
            doubt("no-calls", message, "Their calls are unknown. Each time is one call's.")
        )
    if others:
        message = f"Only the first of {len(tables)} tables of ops was read."
        advice = "A subgraph's time is in the op that calls it. Other runs need their own files."
        warnings.append(doubt("more-tables", message, advice))
    case = Case(
        numbered([_row(each, samples) for each in found.rows]),
        runtime="tflite",
        tool="benchmark_model",
        threads=int(threads) if threads else None,
        whole_model=Timing(mean_ms=round(number(mean) / 1000, 6), samples=samples)
        if mean
        else Timing(),
        warnings=warnings,
    )
    return case, found.unread


def _row(found: re.Match[str], samples: int | None) -> Row:
    """An op's name is that of its outputs, in brackets and before its index."""
    name, calls = re.sub(r"^\[(.+)\](?::\d+)?$", r"\1", found["name"]), int(found["calls"])
    timing = Timing(
        mean_ms=round(number(found["mean"]) * (calls or 1), 6),
        first_call_ms=number(found["first"]),
        samples=samples,
    )
    return replace(layer(name, found["kind"], timing), calls=calls or None)
