"""Records a trace with `jax.profiler`, and sorts its kernel events by the call that made them."""

import bisect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxprof.attribution.events import MARK_PREFIX, KernelEvent, Trace
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.backends.xla.devices import Device
from jaxprof.errors import RunError, first_line
from jaxprof.graph import internals
from jaxprof.protos import DecodeError, XSpace


class ProfilerError(RunError):
    """The model runs, but its kernels cannot be seen."""


class TraceSession:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._marks = 0
        self.trace = Trace()

    def mark(self) -> AbstractContextManager[Any]:
        """Goes around one call, and around the wait for its results."""
        self._marks += 1
        return jax.profiler.TraceAnnotation(f"{MARK_PREFIX}{self._marks - 1}")

    def calls(self) -> list[list[KernelEvent]]:
        """The events of each marked call, one device after another.

        Raises ProfilerError if there are no events at all.
        """
        calls: list[list[KernelEvent]] = [[] for _ in range(self._marks)]
        for device in self._device.members:
            events = self._events_of(device)
            for event in events:
                event.device = device.label
            launches = [event.launched for event in events]
            for number, call in enumerate(calls):
                start, end = self.trace.marks.get(number, (0, -1))
                call += events[bisect.bisect_left(launches, start) : bisect.bisect(launches, end)]
        if not any(calls):
            raise _no_events(self._device, self.trace)
        return calls

    def _events_of(self, device: Device) -> list[KernelEvent]:
        events, platform = self.trace.events, device.platform
        if platform == "cpu":
            return events.get(device.label, [])
        # A device's plane has the driver's number, which may differ from JAX's.
        planes = [found for name, found in events.items() if name.startswith(platform)]
        only = planes[0] if len(planes) == 1 and not self._device.shardings else []
        return events.get(f"{platform}:{device.jax_device.local_hardware_id}", only)


@contextmanager
def recording(device: Device) -> Iterator[TraceSession]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's tracer would slow every Python call.
    options.enable_hlo_proto = False  # Otherwise each trace writes out every live program.
    found = TraceSession(device)
    with _reporting_profiler_errors():
        stop = _start(options)
    try:
        yield found
    finally:
        with _reporting_profiler_errors():
            content = stop()
    with _reporting_profiler_errors():
        found.trace = read_trace(XSpace.FromString(content))


def _start(options: Any) -> Callable[[], bytes]:
    """Returns a function that ends the trace. The public API writes JSON too, at twice the cost."""
    if session := internals.profiler_session_class():
        in_memory: Callable[[], bytes] = session(options).stop
        return in_memory
    folder = tempfile.TemporaryDirectory(prefix="jaxprof-", ignore_cleanup_errors=True)
    jax.profiler.start_trace(folder.name, profiler_options=options)

    def through_files() -> bytes:
        with folder:
            jax.profiler.stop_trace()
            return b"".join(file.read_bytes() for file in Path(folder.name).rglob("*.xplane.pb"))

    return through_files


@contextmanager
def _reporting_profiler_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, DecodeError) as error:
        if any(words in str(error) for words in ("already been started", "session active")):
            raise ProfilerError(
                "JAX's profiler is already running, and only one trace can be taken at a time.",
                "Call jaxprof outside jax.profiler.trace, or after jax.profiler.stop_trace().",
            ) from error
        raise ProfilerError(
            f"JAX's profiler failed: {first_line(error)}",
            "Check that there is free memory, and room in the temporary folder (TMPDIR).",
        ) from error


def _no_events(device: Device, trace: Trace) -> ProfilerError:
    said = f" The profiler said: {trace.complaints[0]}" if trace.complaints else ""
    cause = f"The trace holds no kernel events from {device.label}.{said}"
    if device.platform == "gpu":
        return ProfilerError(
            f"{cause} Usually CUPTI is missing, lacks permission, or is held by another profiler.",
            'Install it with pip install "jax[cuda13]", close Nsight and DCGM, and in a container '
            "allow profiling: NVreg_RestrictProfilingToAdminUsers=0, or --cap-add SYS_ADMIN.",
        )
    return ProfilerError(cause, "Check that no other profiler is attached to this process.")
