"""Runs a whole model under LiteRT's profiler. A profiled model takes 68 MB, so none is kept."""

import time
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator, List, Optional

from . import memory
from .litert import ProfilerEvent
from .plan_files import PlanFiles
from .runtime import Runtime
from .stopwatch import burst, warm_up
from .wire import Fault, FaultKind, Message

if TYPE_CHECKING:
    from .gpu import Gpu

# This node's event includes the profiler's many repeats of each kernel.
_GPU_NODE = "LITERT_WEBGPU"
_MOST_GPU_S = 1.0
# Loading the profiler rests the vector units for long, and they need ten times the usual warm-up.
_AFTER_LOADING = 10
# The vector units rest, and threads fall asleep, while events are read too. That matters only
# to a call shorter than this.
_SHORT_CALL_MS = 10.0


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
    """Profiles a round's calls of the whole model, and returns each event's time in each call."""
    piece = files.plan["bare"]
    inputs = files.inputs(piece)
    whole_ms: List[float] = []
    profiles: List[List[ProfilerEvent]] = []
    with _blame_profiler():
        model = (gpu or runtime).profiled(files.content(piece, inputs), inputs)
        if not gpu:  # On a GPU, the profiler warms each kernel itself.
            model.invoke()
            warm_up(model.invoke, {**pace, "least_warm_s": _AFTER_LOADING * pace["least_warm_s"]})
        deadline = time.perf_counter() + (_MOST_GPU_S if gpu else float("inf"))
        while not profiles or (len(profiles) < pace["size"] and time.perf_counter() < deadline):
            if whole_ms and whole_ms[-1] < _SHORT_CALL_MS and not gpu:
                warm_up(model.invoke, {**pace, "warm_calls": 0})
            profiles.append([])
            with model.profiling(profiles[-1]):
                whole_ms += burst(model.invoke, 1)
        del model
    profiles = [[event for event in each if event.name != _GPU_NODE] for each in profiles]
    if len({tuple(event.name for event in each) for each in profiles}) > 1:
        raise Fault(FaultKind.PROFILER, "the model's events differ from call to call")
    return {
        "names": [event.name for event in profiles[0]],
        "times_us": [list(map(_unrounded_us, each)) for each in profiles],
        "whole_ms": [] if gpu else whole_ms,
    }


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
