"""Calls a model for a long time, at a rate or flat out, and counts the calls' times in bins.

At a rate, input k is due at k / rate, and its deadline is when the next is due. The schedule never
shifts. After a late call, the next starts at once on the newest input that is due, as with a
camera. The inputs that it passes over are dropped: each has missed its deadline, and has waited
from its own due time to the end of that next call. So a stall counts for all that it held up.
"""

import gc
import math
import time
from typing import Callable, Dict, Optional

from .stopwatch import Call
from .wire import Message

# A time's bin is this many times the logarithm of its nanoseconds, so a bin is 0.5% wide.
BINS_PER_E = 200

# Takes a window, and the seconds that it may take without delaying a call.
OnWindow = Callable[[Message, float], None]


def inputs_due(rate: float, duration_s: float) -> int:
    return max(math.ceil(round(rate * duration_s, 6)), 1)


class _Times:
    def __init__(self) -> None:
        self._counts: Dict[int, int] = {}
        self._longest_s = 0.0

    def add(self, seconds: float) -> None:
        if seconds > self._longest_s:
            self._longest_s = seconds
        at = int(BINS_PER_E * math.log(1e9 * seconds)) if seconds > 1e-9 else 0
        self._counts[at] = self._counts.get(at, 0) + 1

    def as_message(self) -> Message:
        return {"bins": list(self._counts.items()), "longest_ms": round(1000 * self._longest_s, 6)}


class _Window:
    """The calls that ended in one stretch of the run."""

    def __init__(self, start_s: float) -> None:
        self.start_s, self.calls, self.responses = start_s, _Times(), _Times()
        self.late = self.dropped = 0

    def as_message(self, end_s: float) -> Message:
        return {
            "start_s": round(self.start_s, 6),
            "end_s": round(end_s, 6),
            "calls": self.calls.as_message(),
            "responses": self.responses.as_message(),
            "late": self.late,
            "dropped": self.dropped,
        }


class Pacer:
    def __init__(self, rate: Optional[float], duration_s: float, window_s: float) -> None:
        self._rate, self._duration_s, self._window_s = rate, duration_s, window_s
        self._count = inputs_due(rate, duration_s) if rate else 0
        self._next = 0  # the first input that has no result yet
        self.origin = 0.0  # when the run began, by `time.perf_counter`

    def run(self, call: Call, on_window: OnWindow, after_call: Optional[Call] = None) -> None:
        """`after_call` is not timed. The last window is handed over however the run ends."""
        clock, rate, was_collecting = time.perf_counter, self._rate, gc.isenabled()
        gc.collect()
        gc.disable()
        window, window_end_s, end_s, is_over = _Window(0.0), self._window_s, 0.0, False
        origin = self.origin = clock()
        try:
            while not is_over:
                if rate:
                    self._wait_until_due()
                start = clock()
                call()
                end_s = clock() - origin
                window.calls.add(end_s - (start - origin))
                if rate:
                    self._answer_inputs(window, rate, start - origin, end_s)
                is_over = self._next >= self._count if rate else end_s >= self._duration_s
                if after_call:
                    after_call()
                if end_s >= window_end_s and not is_over:
                    full, window = window, _Window(end_s)
                    window_end_s = (end_s // self._window_s + 1) * self._window_s
                    gc.collect(0)  # Only what this window left, or garbage would pile up for hours.
                    on_window(full.as_message(end_s), self._slack_s())
            end_s = max(end_s, self._duration_s)
        finally:
            if was_collecting:
                gc.enable()
            on_window(window.as_message(end_s), math.inf)

    def _wait_until_due(self) -> None:
        """A sleep can end early, and a call that started early would seem to take less."""
        wait_s = self._slack_s()
        while wait_s > 1e-7:
            time.sleep(wait_s)
            wait_s = self._slack_s()

    def _slack_s(self) -> float:
        if not self._rate:
            return math.inf
        return self.origin + self._next / self._rate - time.perf_counter()

    def _answer_inputs(self, window: _Window, rate: float, start_s: float, end_s: float) -> None:
        newest = min(max(int(start_s * rate), self._next), self._count - 1)
        for number in range(self._next, newest + 1):
            window.responses.add(end_s - number / rate)
        window.dropped += newest - self._next
        if end_s > (newest + 1) / rate:
            window.late += 1
        self._next = newest + 1
