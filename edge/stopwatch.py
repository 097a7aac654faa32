"""Times calls, in milliseconds."""

import gc
import time
from contextlib import contextmanager
from typing import Callable, Iterator, List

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


def net_burst(call: Call, size: int, prepare: Call, empty_call: Call) -> List[float]:
    """Times calls, less an empty call's time, which a model pays once and not for each op."""
    empty, full = [], []
    with _gc_disabled():
        for _ in range(size):
            prepare()
            _time_call(empty_call)  # Python's own code may have gone cold.
            empty.append(_time_call(empty_call))
            full.append(_time_call(call))
    overhead = sorted(empty)[(size - 1) // 2]
    return [round(max(each - overhead, _RESOLUTION * overhead), 6) for each in full]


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
