"""Runs a whole model under LiteRT's profiler. A profiled model takes 68 MB, so none is kept."""

import time
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator, List, Optional

from . import memory
from .litert import ProfilerEvent
from .plan_files import PlanFiles
from .runtime import Loaded, Runtime
from .stopwatch import Call, burst, warm_up
from .wire import Fault, FaultKind, Message

if TYPE_CHECKING:
    from .gpu import Gpu
    from .litert import Compiled

# This node's event includes the profiler's many repeats of each kernel.
_GPU_NODE = "LITERT_WEBGPU"
_MOST_GPU_S = 1.0
# Loading the profiler rests the vector units for long, and they need ten times the usual warm-up.
_AFTER_LOADING = 10
# The vector units rest, and threads fall asleep, while events are read too. That matters only
# to a call shorter than this.
_SHORT_CALL_MS = 10.0
# A second copy of the model is loaded only if it takes a small part of the free memory.
_MEMORY_MARGIN = 3


def legend(runtime: Runtime, files: PlanFiles) -> List[List[str]]:
    """The names of the events between each fence and the next, on the CPU."""
    piece = files.plan["fenced"]
    fences, inputs = set(piece["fences"]), files.inputs(piece)
    events: List[ProfilerEvent] = []
    with _blame_profiler():
        runtime.litert()
        model = runtime.profiled(files.content(piece, inputs), inputs)
        with model.profiling(events):
            model.invoke()
        del model
    stretches: List[List[str]] = [[]]
    for event in events:
        if event.node in fences:
            stretches.append([])
        else:
            stretches[-1].append(event.name)
    return stretches


def calls(runtime: Runtime, gpu: Optional["Gpu"], files: PlanFiles, pace: Message) -> Message:
    """Profiles a round's calls of the whole model, and returns each event's time in each call.

    Where there is room for the plain model beside the profiled one, the two take short turns, and
    the plain one's times are returned too.
    """
    piece = files.plan["bare"]
    inputs = files.inputs(piece)
    alternates = not gpu and pace["may_alternate"] and _has_room_for_two(files)

    def load_plain() -> Optional[Loaded]:
        whole = files.plan["whole"]
        return runtime.load(files.model(whole, inputs), inputs) if alternates else None

    with _blame_profiler():
        # The model that is loaded first can get faster memory, so they take turns at that too.
        plain = load_plain() if pace["number"] % 2 else None
        profiled = _Profiled((gpu or runtime).profiled(files.content(piece, inputs), inputs))
        plain = plain or load_plain()
        plain_ms: List[float] = []
        if gpu:
            profiled.on_gpu(pace["size"])
        elif plain:
            plain_ms = _alternate(profiled, plain.invoke, pace)
        else:
            _start(profiled.model.invoke, pace)
            profiled.on_cpu(pace["size"], pace)
        del profiled.model, plain
    profiles = [[event for event in each if event.name != _GPU_NODE] for each in profiled.events]
    if len({tuple(event.name for event in each) for each in profiles}) > 1:
        raise Fault(FaultKind.PROFILER, "the model's events differ from call to call")
    return {
        "names": [event.name for event in profiles[0]],
        "times_us": [list(map(_unrounded_us, each)) for each in profiles],
        "whole_ms": [] if gpu else profiled.whole_ms,
        "plain_ms": plain_ms,
    }


class _Profiled:
    def __init__(self, model: "Compiled") -> None:
        self.model = model
        self.events: List[List[ProfilerEvent]] = []
        self.whole_ms: List[float] = []

    def on_cpu(self, size: int, pace: Message) -> None:
        for done in range(size):
            if done and self.whole_ms[-1] < _SHORT_CALL_MS:
                warm_up(self.model.invoke, {**pace, "warm_calls": 0})
            self._call()

    def on_gpu(self, size: int) -> None:
        """There the profiler warms and repeats each kernel itself."""
        deadline = time.perf_counter() + _MOST_GPU_S
        while not self.events or (len(self.events) < size and time.perf_counter() < deadline):
            self._call()

    def _call(self) -> None:
        self.events.append([])
        with self.model.profiling(self.events[-1]):
            self.whole_ms += burst(self.model.invoke, 1)


def _has_room_for_two(files: PlanFiles) -> bool:
    needed = files.model_bytes + files.plan["working_bytes"]
    return bool(_MEMORY_MARGIN * needed < (memory.available(with_swap=False) or 0))


def _alternate(profiled: _Profiled, plain: Call, pace: Message) -> List[float]:
    """Returns a plain call's time for each profiled call."""
    _start(plain, pace)
    _start(profiled.model.invoke, pace)
    plain_ms: List[float] = []
    while len(plain_ms) < pace["size"]:
        size = min(pace["calls_in_a_turn"], pace["size"] - len(plain_ms))
        # A model that has several calls in a turn is short enough to feel whose weights are cached.
        if pace["calls_in_a_turn"] > 1:
            warm_up(profiled.model.invoke, pace)
        profiled.on_cpu(size, pace)
        if pace["calls_in_a_turn"] > 1:
            warm_up(plain, pace)
        plain_ms += burst(plain, size)
    return plain_ms


def _start(call: Call, pace: Message) -> None:
    call()
    warm_up(call, {**pace, "least_warm_s": _AFTER_LOADING * pace["least_warm_s"]})


def _unrounded_us(event: ProfilerEvent) -> float:
    """A delegate rounds each time down to a microsecond, which takes off 0.5 on average."""
    is_inside_a_delegate = event.node < 0
    return event.microseconds + (0.5 if is_inside_a_delegate else 0.0)


@contextmanager
def _blame_profiler() -> Iterator[None]:
    memory.release()
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise Fault(FaultKind.PROFILER, f"LiteRT's profiler refuses the model: {error}") from error
    finally:
        memory.release()
