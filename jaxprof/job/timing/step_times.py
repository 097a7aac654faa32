"""The times of one function's calls, in memory that does not grow with their number."""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jaxprof.results.job import COMPILING, OWN, Round, SlowStep, StepGroup, Steps
from jaxprof.results.timing import FEWEST_SAMPLES, Burst, Timing

_MOST_GROUPS = _MOST_SAMPLES = 1000
_SLOWEST_KEPT, _ROUNDS = 50, 8
# A step is slow if it is past the median by half, by three interquartile ranges and by 1 ms.
_SLOW_FACTOR, _SLOW_RANGES, _SLOW_MS = 1.5, 3, 1.0
# The job's own random numbers must stay as they are.
_random = random.Random(0)

_Item = TypeVar("_Item")


class Reservoir:
    """A sample of a stream of times, in which every time has the same chance to be kept."""

    def __init__(self) -> None:
        self.count = 0
        self._kept: list[tuple[int, float]] = []

    def add(self, seconds: float) -> None:
        self.count += 1
        if self.count <= _MOST_SAMPLES:
            self._kept.append((self.count, seconds))
        elif (at := int(_random.random() * self.count)) < _MOST_SAMPLES:
            self._kept[at] = self.count, seconds

    def timing(self) -> Timing:
        times = [round(1000 * seconds, 6) for _, seconds in sorted(self._kept)]
        return Timing.of([Burst(0, *pair) for pair in enumerate(in_rounds(times))])


def in_rounds(items: Sequence[_Item]) -> list[list[_Item]]:
    size = max(math.ceil(len(items) / _ROUNDS), 1)
    return [list(items[at : at + size]) for at in range(0, len(items), size)]


@dataclass(slots=True)
class _Group:
    """Steps in a row, which become a `StepGroup`."""

    start_s: float
    steps: int
    seconds: float
    is_traced: bool

    def followed_by(self, later: "_Group") -> "_Group":
        steps, seconds = self.steps + later.steps, self.seconds + later.seconds
        return _Group(self.start_s, steps, seconds, self.is_traced or later.is_traced)


class StepTimes:
    def __init__(self, started_s: float) -> None:
        self.count, self.ahead_s = 0, 0.0
        self._reached_s = started_s  # when the last call whose end was seen ended
        self._unseen = 0  # the calls since then, whose ends were not seen
        self._shared = 0  # all the calls so far that got an even share of one stretch of time
        self._groups: list[_Group] = []
        self._group_size, self._was_traced = 1, False
        self._edges: set[int] = (
            set()
        )  # the numbers of the steps in which a trace started or stopped
        self._untraced, self._traced = Reservoir(), Reservoir()
        self._slowest: list[tuple[float, int]] = []

    def add(self, ended_s: float | None, is_traced: bool) -> None:
        """`ended_s` is None if the call's end was not seen."""
        if ended_s is None:
            self._unseen += 1
            return
        count, self._unseen = self._unseen + 1, 0
        seconds = max(ended_s - self._reached_s, 0.0) / count
        if count > 1:
            self._shared += count
        for _ in range(count):
            self._add(seconds, is_traced)

    def _add(self, seconds: float, is_traced: bool) -> None:
        self.count += 1
        is_edge, self._was_traced = is_traced != self._was_traced, is_traced
        if is_edge:
            self._edges.add(self.count)
        elif self.count > 1:
            times = self._traced if is_traced else self._untraced
            times.add(seconds)
        if len(self._slowest) < _SLOWEST_KEPT:
            heapq.heappush(self._slowest, (seconds, self.count))
        else:
            heapq.heappushpop(self._slowest, (seconds, self.count))
        if len(self._groups) == _MOST_GROUPS and self._groups[-1].steps >= self._group_size:
            pairs = zip(self._groups[::2], self._groups[1::2], strict=True)
            self._groups = [first.followed_by(second) for first, second in pairs]
            self._group_size *= 2
        step = _Group(self._reached_s, 1, seconds, is_traced)
        if self._groups and self._groups[-1].steps < self._group_size:
            self._groups[-1] = self._groups[-1].followed_by(step)
        else:
            self._groups.append(step)
        self._reached_s += seconds

    def result(
        self, function: str, rounds: list[Round], cause_of: Callable[[int], str | None]
    ) -> Steps:
        only_traced = self._untraced.count < min(FEWEST_SAMPLES, self._traced.count)
        timing = (self._traced if only_traced else self._untraced).timing()
        median, spread = timing.median_ms or 0.0, timing.iqr_ms or 0.0
        least_ms = max(_SLOW_FACTOR * median, median + max(_SLOW_RANGES * spread, _SLOW_MS))
        slow = [
            SlowStep(number, _ms(seconds), cause)
            for seconds, number in sorted(self._slowest, key=lambda pair: pair[1])
            if number > 1 and 1000 * seconds > least_ms and (cause := cause_of(number)) != OWN
            if number not in self._edges or cause == COMPILING
        ]
        groups = [
            StepGroup(_ms(each.start_s), each.steps, _ms(each.seconds), each.is_traced)
            for each in list(self._groups)  # A copy, since another thread may add a step.
        ]
        return Steps(
            function=function,
            count=self.count,
            timing=timing,
            groups=groups,
            slow=slow,
            rounds=rounds,
            only_traced=only_traced,
            ahead_ms=_ms(self.ahead_s),
            shared=self._shared,
        )


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
