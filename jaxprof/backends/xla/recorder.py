"""Records a trace with `jax.profiler`, and sorts its kernel events by the call that made them."""

import bisect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxprof.attribution.events import MARK_PREFIX, Event, Trace, read_trace
from jaxprof.backends.xla.devices import Device
from jaxprof.errors import RunError, first_line
from jaxprof.graph import internals
from jaxprof.protos import DecodeError, XSpace


class ProfilerError(RunError):
    """The model runs, but its kernels cannot be seen."""


class Recording:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._marks = 0
        self.trace = Trace()

    def mark(self) -> AbstractContextManager[Any]:
        """Goes around one call, and around the wait for its results."""
        self._marks += 1
        return jax.profiler.TraceAnnotation(f"{MARK_PREFIX}{self._marks - 1}")

    def calls(self) -> list[list[Event]]:
        """The events of each marked call. Raises ProfilerError if there are none at all."""
        events = self.trace.events.get(self._device.label, [])
        if self._device.platform == "gpu":  # Its plane has the driver's number, which may differ.
            planes = [found for name, found in self.trace.events.items() if name.startswith("gpu")]
            own = f"gpu:{self._device.jax_device.local_hardware_id}"
            events = self.trace.events.get(own, planes[0] if len(planes) == 1 else [])
        launches = [event.launched for event in events]
        calls = []
        for number in range(self._marks):
            start, end = self.trace.marks.get(number, (0, -1))
            calls.append(events[bisect.bisect_left(launches, start) : bisect.bisect(launches, end)])
        if not any(calls):
            raise _no_events(self._device, self.trace)
        return calls


@contextmanager
def recording(device: Device) -> Iterator[Recording]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow every Python call.
    options.enable_hlo_proto = False  # It would write out every live program, each time.
    found = Recording(device)
    with _failing_clearly():
        stop = _start(options)
    try:
        yield found
    finally:
        with _failing_clearly():
            content = stop()
    with _failing_clearly():
        found.trace = read_trace(XSpace.FromString(content))


def _start(options: Any) -> Callable[[], bytes]:
    """Returns what ends the trace. The public way also writes it as JSON, at twice the cost."""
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
def _failing_clearly() -> Iterator[None]:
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
    if device.platform == "cpu":
        return ProfilerError(cause, "Check that no other profiler is attached to this process.")
    return ProfilerError(
        f"jaxprof reads the traces of CPUs and GPUs, not of {device.label}.",
        "Pass --no-in-model to time the layers alone.",
    )
