"""A run in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.reports.exports.job_tracks import job_tracks
from jaxprof.reports.exports.tracks import Track, tracks_of
from jaxprof.results.profile import Profile


def chrome_trace(profile: Profile) -> str:
    groups = [(case.label, tracks_of(case)) for case in with_device_means(profile).cases]
    if profile.job:
        groups.append(("the job", job_tracks(profile.job)))
    events = [
        event
        for process, (label, tracks) in enumerate(groups, start=1)
        for event in _events(f"{profile.model}: {label}", tracks, process)
    ]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}) + "\n"


def _events(title: str, tracks: list[Track], process: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
    for number, track in enumerate(tracks, start=1):
        # Perfetto takes threads with one ID for one thread, whatever their process.
        thread = {"pid": process, "tid": 1000 * process + number}
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": track.name}}
        yield {"ph": "M", "name": "thread_sort_index", **thread, "args": {"sort_index": number}}
        for each in track.slices:
            times = {"ts": each.start_ns / 1000, "dur": each.duration_ns / 1000}
            named = {"name": each.name, "cat": each.category}
            yield {"ph": "X", **named, **thread, **times, "args": each.details}
