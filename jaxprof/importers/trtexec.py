"""The JSON of `trtexec --exportProfile`, and the table that `--dumpProfile` prints."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.importers import doubts, trtexec_layers
from jaxprof.importers.reading import Reading, layer, number_rows
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import (
    NUMBER,
    TextLine,
    crash_in,
    failure_in,
    matches,
    number,
    sections,
    table,
    until,
)
from jaxprof.results.file_format.records import decode
from jaxprof.results.profile import LAYOUT_KIND, Case, Row
from jaxprof.results.timing import Timing

_START = re.compile(r'\[\s*\{\s*"(count|name|averageMs|medianMs|timeMs|percentage)"')

_TITLE = r"=== Profile \((\d{1,9}) iterations ?\) ==="
# The name comes first before TensorRT 8.6, and early versions have no median.
_NAME_FIRST = r"Layer Time \(ms\) Avg\. Time \(ms\) (?:Median Time \(ms\) )?Time %"
_NAME_LAST = r"Time\(ms\) Avg\.\(ms\) Median\(ms\) Time\(%\) Layer"
_BANNER = r"&&&& (\w+) TensorRT\.trtexec.*"
_HOW_TO_PROFILE = "trtexec --dumpProfile --separateProfileRun, or --exportProfile=FILE"
_FIGURES = r"\d[.,]\d{1,20}\s+\d+[.,]\d{1,20}\s+\d+[.,]\d"
MARKS = (
    TableMarks('"averageMs"', '"averageMs"', is_json=True),
    *(TableMarks(title, _FIGURES, end="Total") for title in ("Avg. Time (ms)", "Avg.(ms)")),
)


def read(lines: Sequence[TextLine]) -> Reading | None:
    text = "\n".join(line.text for line in lines)
    found = _read_exported(text, lines) if '"averageMs"' in text else _read_printed(lines)
    if not (found and (layers := trtexec_layers.layers_in(text, lines))):
        return found
    return replace(
        found, cases=[trtexec_layers.add_layer_info(case, layers) for case in found.cases]
    )


def explain_absence(lines: Sequence[TextLine]) -> None:
    """Raises RequestError for a file of this tool that has no profile."""
    banners = [found[1] for found in matches(lines, _BANNER)]
    last_run = [lines, *sections(lines, "&&&& RUNNING.*")][-1]
    if banners and banners[-1] != "PASSED":  # A run that crashed has no banner at its end.
        log = [line for line in last_run if not line.match(_BANNER)]
        reason = (
            failure_in(log) if banners[-1] == "FAILED" else crash_in(log) or failure_in(log[-3:])
        )
        if reason or banners[-1] == "FAILED":
            raise RequestError(
                "This is the log of a trtexec run that failed: "
                f"{reason or 'it says no more.':.300}",
                f"Fix that, and run {_HOW_TO_PROFILE}.",
            )
        raise RequestError(
            f"This log of trtexec stops before the run's end, at: {lines[-1].text:.300}",
            f"Copy the whole log, or if the run was killed, run {_HOW_TO_PROFILE}.",
        )
    text = "".join(line.text for line in lines)
    if trtexec_layers.START.search(text) and not banners:
        fix = "Give the profile first, as in `jaxprof import profile.json layers.json`."
        raise RequestError("This is trtexec's layer information, which has no times.", fix)
    if '"computeMs"' in text or banners:
        cause = "This is from trtexec, but it has no times for the layers."
        raise RequestError(cause, f"Run {_HOW_TO_PROFILE}.")


def _read_printed(lines: Sequence[TextLine]) -> Reading | None:
    header, cases, unread = f"{_NAME_FIRST}|{_NAME_LAST}", [], []
    for log in (until(lines, "&&&& RUNNING.*"), *sections(lines, "&&&& RUNNING.*")):
        counts = [int(found[1]) for found in matches(log, _TITLE)]
        for at, section in enumerate(sections(log, header)):
            case, faulty = _printed_case(section, counts[at] if at < len(counts) else None)
            cases.append(replace(case, whole_model=_whole_model(log)))
            unread += faulty
    return Reading(cases, unread) if cases else None


def _printed_case(section: Sequence[TextLine], samples: int | None) -> tuple[Case, list[TextLine]]:
    names = ["total", "mean", "median", "percent"]
    if "Median" not in section[0].text:
        names.remove("median")
    figures = " ".join(f"(?P<{name}>{NUMBER})" for name in names)
    is_name_last = section[0].match(_NAME_LAST)
    row, last = (
        f"{figures} {name}" if is_name_last else f"{name} {figures}"
        for name in ("(?P<name>.+)", "Total")
    )
    found = table(until(section[1:], last), row, resembles=r"\d[.,]\d+\s+\S+\s+\d+[.,]\d")

    def timing(cells: re.Match[str]) -> Timing:
        mean, median = number(cells["mean"]), cells.groupdict().get("median")
        if samples and not median:  # Versions without a median round the mean to 10 µs.
            mean = round(number(cells["total"]) / samples, 6)
        return Timing(number(median) if median else None, mean_ms=mean, samples=samples)

    rows = [_layer(each["name"], timing(each)) for each in found.rows]
    return _case_of(rows, [number(each["percent"]) for each in found.rows]), found.unread


def _whole_model(log: Sequence[TextLine]) -> Timing:
    """The whole model's time, which only a run with --separateProfileRun has."""
    pattern = rf"GPU Compute Time: .*mean = ({NUMBER}) ms, median = ({NUMBER}) ms.*"
    found = next(matches(log, pattern), None)
    return Timing(number(found[2]), mean_ms=number(found[1])) if found else Timing()


def _read_exported(text: str, lines: Sequence[TextLine]) -> Reading | None:
    braces = [line for line in lines for _ in range(line.text.count("{"))]
    cases, unread, end, passed = [], [], 0, 0
    while start := _START.search(text, end):
        passed += text.count("{", end, start.start())
        entries, end = trtexec_layers.json_at(text, start.start(), lines)
        case, faulty = _case(entries)
        cases.append(case)
        unread += [braces[min(passed + place, len(braces) - 1)] for place in faulty]
        passed += text.count("{", start.start(), end)
    return Reading(cases, unread) if cases else None


def _case(entries: Sequence[Any]) -> tuple[Case, list[int]]:
    """The case, and the indices of the entries that cannot be read."""
    rows: list[Row] = []
    samples, percentages, faulty = None, [], []
    for place, entry in enumerate(entries):
        try:
            if set(entry) == {"count"}:
                samples = round(decode(float, entry["count"]))
            else:
                if "percentage" in entry:
                    percentages.append(decode(float, entry["percentage"]))
                rows.append(_row(entry, samples))
        except (ValueError, KeyError, TypeError):
            faulty.append(place)
    return _case_of(rows, percentages), faulty


def _case_of(rows: Sequence[Row], percentages: Sequence[float]) -> Case:
    return Case(
        number_rows(rows),
        device="gpu",
        runtime="tensorrt",
        tool="trtexec",
        notes=["A row whose name has a + holds the layers that TensorRT fused."],
        warnings=doubts.of_percentages(percentages),
    )


def _row(entry: Any, samples: int | None) -> Row:
    median = decode(float, entry["medianMs"]) if "medianMs" in entry else None
    timing = Timing(median, mean_ms=decode(float, entry["averageMs"]), samples=samples)
    return _layer(decode(str, entry["name"]).strip(), timing)


def _layer(name: str, timing: Timing) -> Row:
    if name.startswith("Reformatting CopyNode"):
        return replace(layer(name, LAYOUT_KIND, timing), path=[name])
    operator = re.match(r"([A-Z][A-Za-z]+)_\d+", name)  # as an ONNX export names its nodes
    row = layer(name, operator[1] if operator else None, timing)
    return replace(row, path=trtexec_layers.fused_path(name))
