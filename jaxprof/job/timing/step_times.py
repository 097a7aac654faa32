"""The times of one function's calls, in memory that does not grow with their number."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from jaxprof.results.job import OWN, SLOW_FACTOR, UNPLACED, Round, SlowStep, StepGroup, Steps
from jaxprof.results.timing import FEWEST_SAMPLES, Burst, Timing

_MOST_GROUPS = _MOST_SAMPLES = 1000
_SLOWEST_KEPT, _ROUNDS = 50, 8
_NEARBY_CALLS = 50  # on each side of a trace
# A slow step is also past the median by three interquartile ranges and by 1 ms.
_SLOW_RANGES, _SLOW_MS = 3, 1.0
# jaxprof has held a step up if its own work took this share of the step, and this long.
_HELD_SHARE, _HELD_S = 0.05, 0.001
# A call that is dispatched this many steps late was stalled, which ordinary jitter is not.
_STALL_FACTOR = 5
# The job's own random numbers must stay as they are.
_random = random.Random(0)

_Item = TypeVar("_Item")


class Reservoir:
    """A sample of a stream of times, in which every time has the same chance to be kept."""

    def __init__(self) -> None:
        self.count = 0
        self.skipped = 0  # the times that could have been measured, and were not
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


class NearbyCalls:
    """The untraced calls just before and after each trace, which met the same machine and job."""

    def __init__(self) -> None:
        self.times = Reservoir()
        self._before: deque[float] = deque(maxlen=_NEARBY_CALLS)
        self._to_come = 0

    def add(self, seconds: float, is_traced: bool) -> None:
        if is_traced:
            while self._before:
                self.times.add(self._before.popleft())
            self._to_come = _NEARBY_CALLS
        elif self._to_come:
            self._to_come -= 1
            self.times.add(seconds)
        else:
            self._before.append(seconds)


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
    is_held: bool

    def followed_by(self, later: "_Group") -> "_Group":
        steps, seconds = self.steps + later.steps, self.seconds + later.seconds
        is_traced, is_held = self.is_traced or later.is_traced, self.is_held or later.is_held
        return _Group(self.start_s, steps, seconds, is_traced, is_held)


class Progress(NamedTuple):
    """How far the calls have come. It is one value, since other threads read it."""

    steps: int
    ended_s: float
    slowed: int  # how many of the steps jaxprof traced or held up


class StepTimes:
    def __init__(self, started_s: float) -> None:
        self.count, self.ahead_s = 0, 0.0
        self.mirror: StepTimes | None = None  # It gets the steps too, during a capture.
        self.progress = Progress(0, started_s, 0)  # at the last call whose end was seen
        self._unseen = 0  # the calls since then, whose ends were not seen
        self._first_unseen_s = 0.0  # when the first of those calls was dispatched
        self._shared = 0  # all the calls so far that got an even share of one stretch of time
        self._own_s: float | None = None
        self._between_s = 0.0  # The clock of `progress` leaves out the time between requests.
        self._groups: list[_Group] = []
        self._group_size, self._was_traced = 1, False
        self._untraced, self._traced = Reservoir(), Reservoir()
        # Each has its seconds, its number, and whether jaxprof slowed it.
        self._slowest: list[tuple[float, int, bool]] = []

    def add(
        self,
        ended_s: float | None,
        is_traced: bool,
        own_s: float = 0.0,
        is_naming: bool = False,
        dispatched_s: float = 0.0,
    ) -> None:
        """`ended_s` is None if the call's end was not seen.

        `own_s` is how long jaxprof had held the job up in all, when the call was made, and
        `is_naming` whether it was compiling beside the job.
        """
        if mirror := self.mirror:
            mirror.add(ended_s, is_traced, own_s, is_naming, dispatched_s)
        if ended_s is None:
            if not self._unseen:
                self._first_unseen_s = dispatched_s
            self._unseen += 1
            return
        count, self._unseen = self._unseen + 1, 0
        _, start_s, slowed = self.progress
        whole_s = max(ended_s - self._between_s - start_s, 0.0)
        held_s, self._own_s = 0.0 if self._own_s is None else own_s - self._own_s, own_s
        is_edge, self._was_traced = is_traced != self._was_traced, is_traced
        is_held = is_edge or is_naming or held_s > max(_HELD_SHARE * whole_s, _HELD_S)
        if count > 1:
            self._shared += count
        stall_s = _stall_s(self._first_unseen_s - self._between_s - start_s, whole_s, count)
        each_s = (whole_s - stall_s) / count
        self._add(start_s, stall_s + each_s, is_traced, is_held)
        for at in range(1, count):
            self._add(start_s + stall_s + at * each_s, each_s, is_traced, is_held)
        if is_traced or is_held:
            slowed += count
        self.progress = Progress(self.count, start_s + whole_s, slowed)

    def restart(self, at_s: float) -> None:
        """The next step begins here, as after a prefill."""
        if mirror := self.mirror:
            mirror.restart(at_s)
        self._between_s = max(at_s - self.progress.ended_s, self._between_s)

    def _add(self, start_s: float, seconds: float, is_traced: bool, is_held: bool) -> None:
        self.count += 1
        if self.count > 1 and not is_held:
            times = self._traced if is_traced else self._untraced
            times.add(seconds)
        if len(self._slowest) < _SLOWEST_KEPT:
            heapq.heappush(self._slowest, (seconds, self.count, is_traced or is_held))
        elif seconds > self._slowest[0][0]:
            heapq.heappushpop(self._slowest, (seconds, self.count, is_traced or is_held))
        if len(self._groups) == _MOST_GROUPS and self._groups[-1].steps >= self._group_size:
            pairs = zip(self._groups[::2], self._groups[1::2], strict=True)
            self._groups = [first.followed_by(second) for first, second in pairs]
            self._group_size *= 2
        if self._groups and (last := self._groups[-1]).steps < self._group_size:
            last.steps, last.seconds = last.steps + 1, last.seconds + seconds
            last.is_traced, last.is_held = last.is_traced or is_traced, last.is_held or is_held
        else:
            self._groups.append(_Group(start_s + self._between_s, 1, seconds, is_traced, is_held))

    def result(
        self, function: str, rounds: list[Round], cause_of: Callable[[int], str | None]
    ) -> Steps:
        only_traced = self._untraced.count < min(FEWEST_SAMPLES, self._traced.count)
        timing = (self._traced if only_traced else self._untraced).timing()
        median, spread = timing.median_ms or 0.0, timing.iqr_ms or 0.0
        least_ms = max(SLOW_FACTOR * median, median + max(_SLOW_RANGES * spread, _SLOW_MS))
        slow = [
            SlowStep(number, _ms(seconds), cause)
            for seconds, number, is_slowed in sorted(self._slowest, key=lambda each: each[1])
            if number > 1 and 1000 * seconds > least_ms and (cause := cause_of(number)) != OWN
            if not is_slowed or _is_the_jobs_doing(cause, function)
        ]
        groups = [
            StepGroup(_ms(x.start_s), x.steps, _ms(x.seconds), x.is_traced, x.is_held)
            for x in list(self._groups)  # A copy, since another thread may add a step.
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
            slowed=self.progress.slowed,
        )


def _stall_s(until_dispatch_s: float, whole_s: float, count: int) -> float:
    """The part of a stretch of `count` steps that belongs to its first step only.

    A call cannot end before it is dispatched, so a compile is not shared with the calls after it.
    """
    if count == 1:
        return 0.0
    until_dispatch_s = min(until_dispatch_s, whole_s)
    later_step_s = (whole_s - until_dispatch_s) / (count - 1)
    return until_dispatch_s if until_dispatch_s > _STALL_FACTOR * later_step_s else 0.0


def _is_the_jobs_doing(cause: str | None, function: str) -> bool:
    """A trace slows the calls that it holds, but makes no compile and no checkpoint."""
    return cause not in (None, function, UNPLACED)


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
