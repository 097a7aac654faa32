"""The JSON of `trtexec --exportProfile`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, layer, numbered
from jaxprof.importers.text import Line
from jaxprof.results.decoding import decode
from jaxprof.results.profile import LAYOUT_KIND, Case, Row
from jaxprof.results.timing import Timing

_START = re.compile(r'\[\s*\{\s*"(count|name|averageMs)"')


def read(lines: Sequence[Line]) -> Reading | None:
    text = "\n".join(line.text for line in lines)
    if '"averageMs"' not in text:
        return None
    braces = [line for line in lines for _ in range(line.text.count("{"))]
    cases, unread, end, passed = [], [], 0, 0
    while start := _START.search(text, end):
        passed += text.count("{", end, start.start())
        entries, end = _entries(text, start.start(), lines)
        case, faulty = _case(entries)
        cases.append(case)
        unread += [braces[min(passed + place, len(braces) - 1)] for place in faulty]
        passed += text.count("{", start.start(), end)
    return Reading(cases, unread) if cases else None


def _entries(text: str, start: int, lines: Sequence[Line]) -> tuple[list[Any], int]:
    advice = "Mend that line, or copy the file again."
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        cause = f"Line {lines[error.lineno - 1].number} of this trtexec profile is not whole JSON"
        raise RequestError(f"{cause}: {error.msg.lower()}.", advice) from error
    except (ValueError, RecursionError) as error:
        raise RequestError("This trtexec profile is not whole JSON.", advice) from error


def _case(entries: Sequence[Any]) -> tuple[Case, list[int]]:
    """With the places of the entries that cannot be read."""
    rows: list[Row] = []
    samples, percentages, faulty = None, [], []
    for place, entry in enumerate(entries):
        try:
            if set(entry) == {"count"}:
                samples = round(decode(float, entry["count"]))
            else:
                percentages += [decode(float, entry[key]) for key in ["percentage"] if key in entry]
                rows.append(_row(entry, samples))
        except (ValueError, KeyError, TypeError):
            faulty.append(place)
    case = Case(
        numbered(rows),
        device="gpu",
        runtime="tensorrt",
        tool="trtexec",
        notes=["A row whose name has a + holds the layers that TensorRT fused."],
        warnings=doubts.of_percentages(percentages),
    )
    return case, faulty


def _row(entry: Any, samples: int | None) -> Row:
    name = decode(str, entry["name"]).strip()
    median = decode(float, entry["medianMs"]) if "medianMs" in entry else None
    timing = Timing(median, mean_ms=decode(float, entry["averageMs"]), samples=samples)
    if name.startswith("Reformatting CopyNode"):
        return layer(name, LAYOUT_KIND, timing)
    operator = re.match(r"([A-Z][A-Za-z]+)_\d+", name)  # as an ONNX export names its nodes
    return layer(name, operator[1] if operator else None, timing)
