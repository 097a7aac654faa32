"""A case as an xplane, the file that TensorBoard's Profile tab reads."""

import re
from collections.abc import Sequence
from typing import Any

from jaxprof.protos import XSpace
from jaxprof.reports.exports.tracks import Track, TrackSlice
from jaxprof.reports.sheet import printable
from jaxprof.results.profile import Case, Row

_LONGEST_PS = 2**62


def xplane_name(index: int, case: Case) -> str:
    """TensorBoard takes each file for a host, and lists them by name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", f"case{index} {case.label}")[:100] + ".xplane.pb"


def xplane(tracks: Sequence[Track], host: str, is_on_gpu: bool = False) -> bytes:
    space = XSpace(hostnames=[host])
    # XProf gives op statistics for planes of these two names only.
    plane = _Plane(space.planes.add(name="/device:GPU:0" if is_on_gpu else "/host:CPU"))
    # Framework Op Stats adds up the events that have a `tf_op`. Only the track that is laid out
    # from the table's times gets that stat.
    counted = next((track for track in tracks if not track.is_measured), None)
    for number, track in enumerate(tracks, start=1):
        line = plane.message.lines.add(id=number, name=track.name)
        for each in track.slices:
            plane.add(line, each, each.row if track is counted else None)
    return bytes(space.SerializeToString())


class _Plane:
    def __init__(self, message: Any) -> None:
        self.message = message
        self._event_ids: dict[str, int] = {}
        self._stat_ids: dict[str, int] = {}

    def add(self, line: Any, each: TrackSlice, counted_as: Row | None) -> None:
        event = line.events.add(
            metadata_id=_id_of(_plain(each.name), self._event_ids, self.message.event_metadata),
            offset_ps=min(each.start_ns * 1000, _LONGEST_PS),
            duration_ps=min(each.duration_ns * 1000, _LONGEST_PS),
        )
        details = {name: printable(str(value)) for name, value in each.details.items()}
        if counted_as:
            details["tf_op"] = _op(counted_as)
        for name, text in details.items():
            stat_id = _id_of(name, self._stat_ids, self.message.stat_metadata)
            event.stats.add(metadata_id=stat_id, str_value=text)


def _id_of(name: str, known: dict[str, int], entries: Any) -> int:
    if name not in known:
        known[name] = len(known) + 1
        entry = entries.add(key=known[name]).value
        entry.id, entry.name = known[name], name
    return known[name]


def _plain(name: str) -> str:
    """XProf would read what follows a colon as an op's type."""
    return printable(name).replace(":", "\N{RATIO}")


def _op(row: Row) -> str:
    kind = re.sub(r"^(?=\d|$)|[^a-z0-9_]", "_", row.kind.lower())
    return f"{_plain(row.label)}:{kind}"
