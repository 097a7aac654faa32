"""Reads only what a list of runs shows. The parser passes over the rest, which is nearly all.

Nothing is kept between commands, so a list is never stale, whichever release saved the run.
"""

from pathlib import Path
from typing import Any, TypedDict

from jaxprof.errors import RequestError
from jaxprof.results.file_format.json_file import from_document, from_json, read_content
from jaxprof.results.profile import Profile


class _Timing(TypedDict, total=False):
    median_ms: Any
    mean_ms: Any
    min_ms: Any


class _Row(TypedDict, total=False):
    in_model_ms: float | None


class _Tracing(TypedDict, total=False):
    calls: Any
    is_complete: Any


class _MeshDevice(TypedDict):
    name: Any
    compute_ms: Any


class _Mesh(TypedDict, total=False):
    members: list[_MeshDevice]


class _Case(TypedDict, total=False):
    rows: list[_Row]
    device: Any
    devices: Any
    location: Any
    program: Any
    batch: Any
    size: Any
    dtype: Any
    sweep: Any
    out_of_memory: Any
    whole_model: _Timing
    tracing: _Tracing | None
    mesh: _Mesh | None


class _Capture(TypedDict):
    at_ms: Any
    first_step: Any
    traced_steps: Any


class _JobPart(TypedDict, total=False):
    wall_ms: Any
    slice_ms: Any
    process: Any
    processes: Any
    capture: _Capture | None


class _Run(TypedDict, total=False):
    format_version: Any
    model: Any
    created: Any
    partial: Any
    cases: list[_Case]
    job: list[_JobPart]


def read_outline(file: Path) -> Profile:
    """The run with only the fields above. Each case has one row, with the sum of its rows."""
    import msgspec

    content = read_content(file)
    try:
        document: Any = msgspec.json.decode(content, type=_Run)
        for case in document["cases"]:
            time_ms = sum(row.get("in_model_ms") or 0.0 for row in case["rows"])
            case["rows"] = [{"index": 0, "layer": "all", "kind": "all", "in_model_ms": time_ms}]
        for part in document.get("job", ()):
            part.update(phases=[], lines=[], compiles=[], steps=None, timeline={})
        return from_document(document, str(file))
    except (msgspec.DecodeError, ValueError, KeyError, RecursionError, RequestError):
        # The whole reader knows other encodings, and says what is wrong with a damaged run.
        return from_json(content, str(file))
