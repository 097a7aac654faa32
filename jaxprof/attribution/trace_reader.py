"""Reads the kernel events of a trace that `jax.profiler` wrote."""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from jaxprof.attribution import tpu_plane
from jaxprof.attribution.events import MARK_PREFIX, KernelEvent, Trace
from jaxprof.attribution.planes import ID_MASK, Plane, integer, shared_integer, shared_text

_GPU_PLANE = re.compile(r"/device:GPU:(\d+)")
_TPU_PLANE = re.compile(r"/device:TPU:(\d+)")
_END = "end: "
_PYTHON_CALL = "$"
_TASK_START = "ThreadpoolListener::StartRegion"


def read_trace(
    space: Any, events_of: Callable[[Any], Iterable[Any]] = attrgetter("events")
) -> Trace:
    """Takes an `XSpace` message. `events_of` gives a line's events, if they are kept elsewhere."""
    planes = [Plane(message, events_of) for message in space.planes]
    trace = Trace(complaints=[*space.errors, *space.warnings], planes=[p.name for p in planes])
    trace.host = next(iter(space.hostnames), None)
    events: dict[str, list[KernelEvent]] = defaultdict(list)
    launches: dict[int, int] = {}
    for plane in planes:
        if plane.name == "/host:metadata":
            trace.hlo |= _programs(plane)
        elif plane.name == "Task Environment":
            trace.started_ns = integer(plane.stats(plane.message).get("profile_start_time"))
        elif plane.name.startswith("/host:"):
            _read_host(plane, events, launches, trace.marks)
    for plane in planes:
        if gpu := _GPU_PLANE.fullmatch(plane.name):
            events[f"gpu:{gpu[1]}"] += _gpu_events(plane, launches)
            trace.device_names[f"gpu:{gpu[1]}"] = _gpu_name(plane.stats(plane.message))
        elif tpu := _TPU_PLANE.fullmatch(plane.name):
            events[f"tpu:{tpu[1]}"] += tpu_plane.read(plane, f"tpu:{tpu[1]}", trace)
    for device, found in events.items():
        for event in found:
            event.device = device
        if found:
            found.sort(key=attrgetter("start"))  # A key of both would take a tuple for each event.
            found.sort(key=attrgetter("launched"))
            trace.events[device] = found
    return trace


def _programs(plane: Plane) -> Iterator[tuple[int, bytes]]:
    for key, entry in plane.event_metadata.items():
        stats = plane.stats(entry)
        if isinstance(hlo := stats.get("Hlo Proto"), bytes):
            # Up to JAX 0.8 the entry's key is the program's ID. Later releases number the entries.
            program_id = integer(stats.get("program_id"))
            yield key & ID_MASK if program_id is None else program_id, hlo


def _event(name: str, start: int, end: int, stats: dict[str, Any]) -> KernelEvent:
    return KernelEvent(
        name=name,
        start=start,
        end=end,
        launched=start,
        hlo_op=shared_text(stats.get("hlo_op", "")),
        module=shared_text(stats.get("hlo_module", "")),
        program_id=shared_integer(stats.get("program_id")),
    )


def _gpu_events(plane: Plane, launches: dict[int, int]) -> Iterator[KernelEvent]:
    common = {key: plane.stats(entry) for key, entry in plane.event_metadata.items()}
    for line in plane.message.lines:
        if not line.name.startswith("Stream #"):  # The other lines repeat the streams' time.
            continue
        stream: list[KernelEvent] = []
        for name, start, end, message in plane.events(line):
            stats = common.get(message.metadata_id, {}) | plane.stats(message)
            is_transfer = "memcpy_details" in stats or "memset_details" in stats
            if is_transfer or "kernel_details" in stats:
                event = _event(name, start, end, stats)
                event.launched = launches.get(integer(stats.get("correlation_id")) or -1, start)
                event.is_copy = is_transfer or name.startswith("__amd_rocclr_")
                event.in_graph = bool(integer(stats.get("cuda_graph_id")))
                event.framework_op = shared_text(stats.get("tf_op") or stats.get("level 0") or "")
                stream.append(event)
        yield from _remove_overlaps(stream)


def _remove_overlaps(stream: list[KernelEvent]) -> list[KernelEvent]:
    """Cuts off overlaps: a kernel that starts before its stream's last kernel ends only waits."""
    stream.sort(key=attrgetter("start"))
    reached = 0
    for event in stream:
        if event.start < reached < event.end:  # A kernel that ends sooner really overlapped.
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
    plane: Plane,
    events: dict[str, list[KernelEvent]],
    launches: dict[int, int],
    marks: dict[int, tuple[int, int]],
) -> None:
    by_flow: dict[Any, KernelEvent] = {}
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
                marks[integer(name.removeprefix(MARK_PREFIX)) or 0] = start, end
            elif (correlation := integer(stats.get("correlation_id"))) is not None:
                launches.setdefault(correlation, start)
            elif "hlo_op" in stats and "run_id" in stats:
                event = by_flow[stats.get("_p", object())] = _event(name, start, end, stats)
                event.run_id = shared_integer(stats["run_id"])
                ordinal = integer(stats.get("device_ordinal"))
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

        The kernel's own event stops at the handover. The thread that finishes the kernel goes on,
        in the same task, with the kernels that waited for it, and only then notes the end.
        """
        task = bisect.bisect_right(self.tasks, noted) - 1
        if task < 0:
            return noted
        successor = bisect.bisect_left(self.kernels, max(self.tasks[task], handed_over))
        return min(self.kernels[successor], noted) if successor < len(self.kernels) else noted
