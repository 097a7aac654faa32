"""Collective Knowledge's page of statistics for each layer and direction."""

from collections.abc import Sequence

from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, layer, number_rows
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import NUMBER, TextLine, fact, integer_fact, matches, number, table
from jaxprof.results.profile import BACKWARD, FORWARD, Case
from jaxprof.results.timing import Timing

_HEADER = r"Name Direction Min time.*Expected time.*Max time.*"
_ROW = rf"(\d{{1,9}}): (.+) ({FORWARD}|{BACKWARD}) ({NUMBER}) ({NUMBER}) ({NUMBER}) (\d{{1,9}})"
_MACHINE = {"platform": "Platform", "os": "OS", "cpu": "CPU", "gpu": "GPU"}
MARKS = TableMarks("Expected time", r"ward\s+\d")


def read(lines: Sequence[TextLine]) -> Reading | None:
    header = next((at for at, line in enumerate(lines) if line.match(_HEADER)), None)
    if header is None:
        return None
    above = lines[:header]
    body = [line for line in lines[header:] if not line.match(_HEADER)]
    found = table(body, _ROW, resembles=r"^\d+:\s|(for|back)ward\s+\d")
    # The page is sorted by time. A layer's number gives its place.
    ordered = sorted(
        found.rows, key=lambda r: (1, -int(r[1])) if r[3] == BACKWARD else (0, int(r[1]))
    )
    rows = []
    for each in ordered:
        timing = Timing(min_ms=number(each[4]), max_ms=number(each[6]), samples=int(each[7]))
        rows.append(
            layer(each[2], "split" if each[2].endswith("_split") else None, timing, each[3])
        )

    def stated(label: str) -> str | None:
        return fact(above, rf"{label}: (.+)")

    has_expected = any(number(each[5]) for each in ordered)
    engine = stated("DNN engine name") or ""
    is_on_gpu = stated("DNN engine type") in ("cuda", "cudnn", "opencl")
    device = "gpu" if is_on_gpu else None
    if stated("DNN engine type") == "cpu":
        device = "cpu"
    passes = len({each[3] for each in ordered})
    layers = max((int(each[1]) + 1 for each in ordered), default=0)
    case = Case(
        number_rows(rows),
        device=device,
        device_name=stated("GPU" if is_on_gpu else "CPU"),
        runtime="caffe" if "caffe" in engine.lower() else "ck",
        tool="Collective Knowledge",
        batch=integer_fact(above, r"Batch size: (\d{1,9})"),
        notes=[
            "The source's expected times are neither means nor medians, and are left out."
            if has_expected
            else "The source's expected times are all 0, which means unknown.",
            "The source rounds to 0.1 ms, so a time of 0 is less than that.",
        ],
        warnings=doubts.of_count(passes * layers, len(rows)),
    )
    facts = {"engine": engine, "source_id": stated(r"CID \(.*\)"), "source_date": stated("Date")}
    libraries = matches(above, r"(?:DNN engine dependencies: )?([\w-]+)=(\S+)")
    versions = {"engine": stated("DNN engine version"), **{each[1]: each[2] for each in libraries}}
    return Reading(
        [case],
        found.unread,
        model=stated("DNN model name"),
        machine={name: value for name, label in _MACHINE.items() if (value := stated(label))},
        versions={name: value for name, value in versions.items() if value},
        settings={name: value for name, value in facts.items() if value},
    )
