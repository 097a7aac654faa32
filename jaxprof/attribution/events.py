"""The kernel events of a trace that `jax.profiler` wrote, by device."""

import bisect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any

_GPU_PLANE = re.compile(r"/device:GPU:(\d+)")
_END = "end: "
_PYTHON_CALL = "$"
_TASK_START = "ThreadpoolListener::StartRegion"
# The profiler's other events are many, and hold nothing that is needed.
_PASSED_OVER = ("ThreadpoolListener::Record", "ThreadpoolListener::StopRegion")
# Decoding a stat is most of the time that reading takes, so only those in use are decoded.
_STATS = frozenset(
    {"hlo_op", "hlo_module", "program_id", "run_id", "device_ordinal", "_p", "_c", "Hlo Proto"}
    | {"correlation_id", "kernel_details", "memcpy_details", "memset_details", "tf_op", "level 0"}
    | {"gpu_device_name", "device_vendor", "compute_cap_major", "compute_cap_minor"}
    | {"profile_start_time", "cuda_graph_id"}
)
_MASK = 2**64 - 1  # An ID is signed in some places and unsigned in others.
MARK_PREFIX = "jaxprof_call_"


@dataclass(slots=True, eq=False)
class Event:
    """A kernel, a copy or a fill that ran. Times are in picoseconds."""

    name: str
    start: int
    end: int
    launched: int  # by the host's clock, where the trace says
    hlo_op: str = ""
    module: str = ""
    program_id: int | None = None
    run_id: int | None = None  # which execution of its program; on a CPU only
    is_copy: bool = False
    framework_op: str = ""  # "scope/name:Type", from a framework that has no HLO
    in_graph: bool = False  # A CUDA graph launched it.


@dataclass
class Trace:
    events: dict[str, list[Event]] = field(default_factory=dict)  # by --device, in launch order
    device_names: dict[str, str] = field(default_factory=dict)
    marks: dict[int, tuple[int, int]] = field(default_factory=dict)  # jaxprof's own calls
    hlo: dict[int, bytes] = field(default_factory=dict)  # `HloProto`s by program ID
    complaints: list[str] = field(default_factory=list)  # the profiler's own errors and warnings
    planes: list[str] = field(default_factory=list)
    host: str | None = None
    started_ns: int | None = None  # since the epoch


def read_trace(
    space: Any, events_of: Callable[[Any], Iterable[Any]] = attrgetter("events")
) -> Trace:
    """Takes an `XSpace` message. `events_of` gives a line's events, if they are kept elsewhere."""
    planes = [_Plane(message, events_of) for message in space.planes]
    trace = Trace(complaints=[*space.errors, *space.warnings], planes=[p.name for p in planes])
    trace.host = next(iter(space.hostnames), None)
    events: dict[str, list[Event]] = defaultdict(list)
    launches: dict[int, int] = {}
    for plane in planes:
        if plane.name == "/host:metadata":
            trace.hlo |= _programs(plane)
        elif plane.name == "Task Environment":
            trace.started_ns = _integer(plane.stats(plane.message).get("profile_start_time"))
        elif plane.name.startswith("/host:"):
            _read_host(plane, events, launches, trace.marks)
    for plane in planes:
        if gpu := _GPU_PLANE.fullmatch(plane.name):
            events[f"gpu:{gpu[1]}"] += _gpu_events(plane, launches)
            trace.device_names[f"gpu:{gpu[1]}"] = _gpu_name(plane.stats(plane.message))
    for device, found in events.items():
        if found:
            found.sort(key=attrgetter("start"))  # A key of both would take a tuple for each event.
            found.sort(key=attrgetter("launched"))
            trace.events[device] = found
    return trace


class _Plane:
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


def _integer(value: Any) -> int | None:
    """AMD's profiler writes numbers as text."""
    try:
        return int(value) & _MASK
    except (TypeError, ValueError, OverflowError):
        return None


# Millions of events have the same few IDs, and this makes them share each one's object.
_shared_integer = lru_cache(_integer)


def _text(value: Any) -> str:
    return sys.intern(str(value))


def _programs(plane: _Plane) -> Iterator[tuple[int, bytes]]:
    for key, entry in plane.event_metadata.items():
        stats = plane.stats(entry)
        if isinstance(hlo := stats.get("Hlo Proto"), bytes):
            # Up to JAX 0.8 the entry's key is the program's ID. Later ones number the entries.
            program_id = _integer(stats.get("program_id"))
            yield key & _MASK if program_id is None else program_id, hlo


def _event(name: str, start: int, end: int, stats: dict[str, Any]) -> Event:
    hlo_op, module = _text(stats.get("hlo_op", "")), _text(stats.get("hlo_module", ""))
    return Event(name, start, end, start, hlo_op, module, _shared_integer(stats.get("program_id")))


def _gpu_events(plane: _Plane, launches: dict[int, int]) -> Iterator[Event]:
    common = {key: plane.stats(entry) for key, entry in plane.event_metadata.items()}
    for line in plane.message.lines:
        if not line.name.startswith("Stream #"):  # The other lines repeat the streams' time.
            continue
        stream: list[Event] = []
        for name, start, end, message in plane.events(line):
            stats = common.get(message.metadata_id, {}) | plane.stats(message)
            is_transfer = "memcpy_details" in stats or "memset_details" in stats
            if is_transfer or "kernel_details" in stats:
                event = _event(name, start, end, stats)
                event.launched = launches.get(_integer(stats.get("correlation_id")) or -1, start)
                event.is_copy = is_transfer or name.startswith("__amd_rocclr_")
                event.in_graph = bool(_integer(stats.get("cuda_graph_id")))
                event.framework_op = _text(stats.get("tf_op") or stats.get("level 0") or "")
                stream.append(event)
        yield from _one_at_a_time(stream)


def _one_at_a_time(stream: list[Event]) -> list[Event]:
    """A kernel may start before the last one on its stream ends, and then only waits for that."""
    stream.sort(key=attrgetter("start"))
    reached = 0
    for event in stream:
        if event.start < reached < event.end:  # One that ends sooner did run beside it.
            event.start = reached
        reached = max(reached, event.end)
    return stream


def _gpu_name(stats: dict[str, Any]) -> str:
    if name := stats.get("gpu_device_name"):
        return str(name)
    vendor = f"{stats.get('device_vendor', '')} GPU".strip()
    major, minor = stats.get("compute_cap_major"), stats.get("compute_cap_minor", 0)
    return f"{vendor}, compute capability {major}.{minor}" if major else vendor


def _read_host(
    plane: _Plane,
    events: dict[str, list[Event]],
    launches: dict[int, int],
    marks: dict[int, tuple[int, int]],
) -> None:
    by_flow: dict[Any, Event] = {}
    endings: list[tuple[Any, int, _Thread]] = []
    for line in plane.message.lines:
        thread = _Thread()
        for name, start, end, message in plane.events(line):
            if name == _TASK_START:
                thread.tasks.append(start)
                continue
            if name.startswith(_PYTHON_CALL):
                continue
            stats = plane.stats(message)
            if name.startswith(_END):
                flow = stats.get("_c")
                if flow in by_flow and start <= by_flow[flow].end:
                    del by_flow[flow]  # Most kernels end within their own event.
                else:
                    endings.append((flow, start, thread))
            elif name.startswith(MARK_PREFIX):
                marks[_integer(name.removeprefix(MARK_PREFIX)) or 0] = start, end
            elif (correlation := _integer(stats.get("correlation_id"))) is not None:
                launches.setdefault(correlation, start)
            elif "hlo_op" in stats and "run_id" in stats:
                event = by_flow[stats.get("_p", object())] = _event(name, start, end, stats)
                event.run_id = _shared_integer(stats["run_id"])
                ordinal = _integer(stats.get("device_ordinal"))
                events[f"cpu:{ordinal}" if ordinal else "cpu"].append(event)
                thread.kernels.append(start)
        thread.tasks.sort()
        thread.kernels.sort()

    for flow, noted, thread in endings:
        if (kernel := by_flow.get(flow)) and noted > kernel.end:
            kernel.end = thread.finish_of(kernel.end, noted)


@dataclass
class _Thread:
    """When a CPU thread began each task of its pool, and each kernel."""

    tasks: list[int] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)

    def finish_of(self, handed_over: int, noted: int) -> int:
        """When a kernel that was handed to the pool really ended.

        Its own event stops at the handover. The thread that finishes it goes on, in the same task,
        with the kernels that waited for it, and notes the end only after those.
        """
        task = bisect.bisect_right(self.tasks, noted) - 1
        if task < 0:
            return noted
        successor = bisect.bisect_left(self.kernels, max(self.tasks[task], handed_over))
        return min(self.kernels[successor], noted) if successor < len(self.kernels) else noted
