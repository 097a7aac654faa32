"""Adds up the samples of a job's wall time, in memory that does not grow with its length."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from jaxprof.job.stacks import Doing
from jaxprof.results.job import PYTHON, Round

_FIRST_SLICE_S, _MOST_SLICES = 0.01, 600
_MOST_ROUNDS = 16
_SLOW_STEPS_KEPT = 100


class Moment(NamedTuple):
    phase: str
    doing: Doing | None = None  # on the host
    is_hidden: bool = False  # behind the device's work

    @property
    def row(self) -> str:
        """Its phase, or for Python the user's function."""
        if self.phase != PYTHON or not (self.doing and self.doing.file):
            return self.phase
        return f"{PurePath(self.doing.file).name}:{self.doing.function}"


Seconds = dict[Moment, float]


def _add(seconds: Seconds, more: Seconds) -> None:
    for moment, time in more.items():
        seconds[moment] = seconds.get(moment, 0.0) + time


class Ledger:
    def __init__(self) -> None:
        self.reached_s = 0.0
        self.in_steps: Seconds = {}
        self._outside: Seconds = {}
        self._since_step: Seconds = {}  # It joins one of those when the next step ends, or never.
        self._function, self._steps = "", 0
        self._rounds: list[tuple[int, Counter[str]]] = []
        self._steps_in_a_round = 1
        self._longest: list[tuple[float, int, int, dict[str, float]]] = []
        self.slice_s = _FIRST_SLICE_S
        self.timeline: dict[str, list[float]] = {}

    def charge(self, until_s: float, moment: Moment) -> None:
        """Gives it all the time since the last charge."""
        start, self.reached_s = self.reached_s, max(until_s, self.reached_s)
        self._since_step[moment] = self._since_step.get(moment, 0.0) + self.reached_s - start
        while until_s >= _MOST_SLICES * self.slice_s:
            self.slice_s *= 2
            self.timeline = {
                name: [sum(old[at : at + 2]) for at in range(0, len(old), 2)]
                for name, old in self.timeline.items()
            }
        slices, width = self.timeline.setdefault(moment.phase, []), self.slice_s
        last = int(self.reached_s / width)
        slices += [0.0] * (last + 1 - len(slices))
        for at in range(int(start / width), last + 1):
            slices[at] += max(min(self.reached_s, (at + 1) * width) - max(start, at * width), 0.0)

    def count_steps(self, function: str, steps: int) -> None:
        """`steps` of that function have ended. If it is another one, the earlier ones were none."""
        if function != self._function:
            _add(self._outside, self.in_steps)
            self.in_steps, self._rounds, self._longest = {}, [], []
            self._function, self._steps, self._steps_in_a_round = function, 0, 1
        if steps == self._steps:
            return
        if self._steps:
            self._note_steps(steps - self._steps)
        _add(self.in_steps if self._steps else self._outside, self._since_step)
        self._since_step, self._steps = {}, steps

    def _note_steps(self, count: int) -> None:
        rows: dict[str, float] = {}
        for moment, time in self._since_step.items():
            rows[moment.row] = rows.get(moment.row, 0.0) + time
        keep: Callable[..., object] = heapq.heappush
        if len(self._longest) == _SLOW_STEPS_KEPT:
            keep = heapq.heappushpop
        keep(self._longest, (sum(rows.values()), self._steps + 1, count, rows))

        if len(self._rounds) == _MOST_ROUNDS and self._rounds[-1][0] >= self._steps_in_a_round:
            pairs = zip(self._rounds[::2], self._rounds[1::2], strict=True)
            self._rounds = [(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
            self._steps_in_a_round = sum(steps for steps, _ in self._rounds) // len(self._rounds)
        if not self._rounds or self._rounds[-1][0] >= self._steps_in_a_round:
            self._rounds.append((0, Counter()))
        steps, times = self._rounds[-1]
        times.update(rows)
        self._rounds[-1] = steps + count, times

    def moments(self) -> Iterator[tuple[Moment, float, float]]:
        """Each with its milliseconds in all, and in the steps."""
        whole: Seconds = {}
        for part in (self._outside, self.in_steps, self._since_step):
            _add(whole, part)
        for moment, seconds in whole.items():
            yield moment, 1000 * seconds, 1000 * self.in_steps.get(moment, 0.0)

    def rounds(self) -> list[Round]:
        return [
            Round(steps, {row: round(1000 * seconds, 3) for row, seconds in times.items()})
            for steps, times in self._rounds
        ]

    def cause_of_step(self, number: int) -> str | None:
        """The row that had the most time in it beyond what it has in the typical round."""
        rounds = self._rounds
        for _, first, count, rows in self._longest:
            if first <= number < first + count:
                usual = {
                    row: sorted(times[row] / steps for steps, times in rounds)[len(rounds) // 2]
                    for row in rows
                }
                return max(rows, key=lambda row: rows[row] - count * usual[row], default=None)
        return None
