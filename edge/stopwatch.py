"""Times calls, in milliseconds."""

import gc
import time
from contextlib import contextmanager
from typing import Callable, Iterator, List, NamedTuple

from .wire import Message

Call = Callable[[], object]
# The least op adds about a fifth to an empty call. Below this fraction of one, a result is noise.
_RESOLUTION = 0.1


def warm_up(call: Call, pace: Message) -> None:
    calls, start, spent = 0, time.perf_counter(), 0.0
    while spent < pace["least_warm_s"] or (calls < pace["warm_calls"] and spent < pace["warm_s"]):
        call()
        calls, spent = calls + 1, time.perf_counter() - start


def burst(call: Call, size: int) -> List[float]:
    with _gc_disabled():
        return [round(_time_call(call), 6) for _ in range(size)]


class Step(NamedTuple):
    prepare: Call  # is not timed
    call: Call
    empty_call: Call


def net_bursts(steps: List[Step], size: int, before_pass: Call) -> List[List[float]]:
    """Passes through the steps `size` times, and returns each step's times.

    An empty call's time is taken off, since a model pays that once and not for each op.
    """
    empty: List[List[float]] = [[] for _ in steps]
    full: List[List[float]] = [[] for _ in steps]
    with _gc_disabled():
        for _ in range(size):
            before_pass()
            for step, own_empty, own_full in zip(steps, empty, full):
                step.prepare()
                _time_call(step.empty_call)  # Python's own code may have gone cold.
                own_empty.append(_time_call(step.empty_call))
                own_full.append(_time_call(step.call))
    overheads = [sorted(each)[(size - 1) // 2] for each in empty]
    return [
        [round(max(each - overhead, _RESOLUTION * overhead), 6) for each in times]
        for times, overhead in zip(full, overheads)
    ]


def _time_call(call: Call) -> float:
    clock = time.perf_counter
    start = clock()
    call()
    return 1000 * (clock() - start)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
