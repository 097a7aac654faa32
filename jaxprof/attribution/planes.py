"""One plane of an xplane: its events, and their stats."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

# The profiler's other events are many, and hold nothing that is needed.
_PASSED_OVER = ("ThreadpoolListener::Record", "ThreadpoolListener::StopRegion")
# Decoding a stat is most of the time that reading takes, so only the stats in use are decoded.
_STATS = frozenset(
    {"hlo_op", "hlo_module", "program_id", "run_id", "device_ordinal", "_p", "_c", "Hlo Proto"}
    | {"correlation_id", "kernel_details", "memcpy_details", "memset_details", "tf_op", "level 0"}
    | {"gpu_device_name", "device_vendor", "compute_cap_major", "compute_cap_minor"}
    | {"profile_start_time", "cuda_graph_id"}
    | {"device_type_string", "peak_teraflops_per_second", "peak_hbm_bw_gigabytes_per_second"}
    | {"flops", "bytes_accessed"}
)
ID_MASK = 2**64 - 1  # An ID is signed in some places and unsigned in others.


class Plane:
    def __init__(self, message: Any, events_of: Callable[[Any], Iterable[Any]]) -> None:
        self.message, self.name, self._events_of = message, str(message.name), events_of
        self.event_metadata = {entry.key: entry.value for entry in message.event_metadata}
        self._event_names = {key: str(entry.name) for key, entry in self.event_metadata.items()}
        self._stat_names = {entry.key: entry.value.name for entry in message.stat_metadata}

    def events(self, line: Any) -> Iterator[tuple[str, int, int, Any]]:
        """Each event's name, start, end and message."""
        origin, names = line.timestamp_ns * 1000, self._event_names
        for event in self._events_of(line):
            if (name := names.get(event.metadata_id, "")) not in _PASSED_OVER:
                start = origin + event.offset_ps
                yield name, start, start + max(event.duration_ps, 0), event

    def stats(self, holder: Any) -> dict[str, Any]:
        found = {}
        for stat in holder.stats:
            name = self._stat_names.get(stat.metadata_id, "")
            if name in _STATS and (kind := stat.WhichOneof("value")):
                value = getattr(stat, kind)
                found[name] = self._stat_names.get(value, "") if kind == "ref_value" else value
        return found


def integer(value: Any) -> int | None:
    """A stat as an unsigned integer, or None. AMD's profiler writes numbers as text."""
    try:
        return int(value) & ID_MASK
    except (TypeError, ValueError, OverflowError):
        return None


# Millions of events have the same few IDs, and this makes them share each one's object.
shared_integer = lru_cache(integer)


def shared_text(value: Any) -> str:
    return sys.intern(str(value))
