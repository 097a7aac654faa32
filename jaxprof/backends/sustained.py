"""Gathers a sustained run on any back end, in a space that does not grow with its length."""

import math
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from jaxprof.agent_code import pacing
from jaxprof.hosts.board_state import slowdowns
from jaxprof.hosts.replies import Condition, SensorReading
from jaxprof.results.profile import Case
from jaxprof.results.sampling import Schedule
from jaxprof.results.sustained import Aftermath, Period, Sustained, Throttling
from jaxprof.results.timing import FEWEST_FOR_P99, Timing

_MOST_PERIODS = 600
_LAST_BIN = pacing.BINS_PER_E * math.log(1e16)  # of a call that takes months
_MOST_CAUSES = 8
# Readings can be further apart than periods. One stands for later periods, for this long.
_HELD_S = 10.0


@dataclass(frozen=True)
class BinnedTimes:
    bins: list[tuple[int, int]]  # each bin that has times, and how many
    longest_ms: float


@dataclass(frozen=True)
class Window:
    """The calls that ended in one stretch of the run, as `edge/pacing.py` hands them over."""

    start_s: float
    end_s: float
    calls: BinnedTimes
    responses: BinnedTimes
    late: int
    dropped: int


@dataclass(frozen=True)
class Reading:
    """A device's sensors at one moment. None is unknown."""

    at_s: float
    clock_mhz: float | None = None
    temperature_c: float | None = None
    watts: float | None = None
    memory_bytes: int | None = None
    slowed_by: list[str] | None = None
    power_source: str | None = None


@dataclass(frozen=True)
class Interim:
    """News of a sustained run: first the case that it is of, and then each window."""

    case: Case | None = None
    window: Window | None = None
    readings: list[Reading] = field(default_factory=list)


class CpuReadings:
    """Makes `Reading`s of what `edge/monitor.py` sends. Throttling shows against earlier ones."""

    def __init__(self) -> None:
        self._baseline: Condition | None = None

    def of(self, sent: SensorReading) -> Reading:
        now, baseline = sent.condition, self._baseline or sent.condition
        # A limit is lowered against the first reading, and an event is new since the last.
        self._baseline = replace(baseline, events=baseline.events | now.events, slowed_by=None)
        causes = slowdowns([baseline, now])
        can_tell = causes or now.slowed_by is not None or now.events
        return Reading(
            at_s=sent.at_s,
            # Idle clusters clock down, so the fastest is the one that runs the model.
            clock_mhz=max((each.khz / 1000 for each in now.clocks if each.khz), default=None),
            temperature_c=now.temperature_c,
            watts=sent.watts,
            memory_bytes=sent.memory_bytes,
            slowed_by=causes if can_tell else None,
            power_source=sent.power_source,
        )


@dataclass
class _Histogram:
    counts: Counter[int] = field(default_factory=Counter)
    longest_ms: float = 0.0

    def add(self, bins: Iterable[tuple[int, int]], longest_ms: float) -> None:
        for at, count in bins:
            self.counts[at] += count
        self.longest_ms = max(self.longest_ms, longest_ms)

    def timing(self) -> Timing:
        """Quantiles are interpolated between ranks, as those of kept samples are."""
        if not (count := self.counts.total()):
            return Timing()
        bins = sorted(self.counts)
        ends = list(accumulate(self.counts[at] for at in bins))

        def at_rank(rank: int) -> float:
            if rank >= count - 1:
                return self.longest_ms
            middle = bins[bisect_right(ends, rank)] + 0.5
            return min(math.exp(middle / pacing.BINS_PER_E) / 1e6, self.longest_ms)

        def quantile(fraction: float) -> float:
            rank, part = divmod(fraction * (count - 1), 1)
            return round((1 - part) * at_rank(int(rank)) + part * at_rank(int(rank) + 1), 6)

        return Timing(
            median_ms=quantile(0.5),
            p99_ms=quantile(0.99) if count >= FEWEST_FOR_P99 else None,
            max_ms=self.longest_ms,
            samples=count,
        )


@dataclass
class _Slot:
    """A period while it fills. Its calls ended from `start_s` to `end_s`."""

    start_s: float
    end_s: float
    calls: _Histogram = field(default_factory=_Histogram)
    missed: int = 0


class SustainedLog:
    def __init__(self, schedule: Schedule, processor: str) -> None:
        self._schedule, self._processor = schedule, processor
        windows = schedule.duration_s / schedule.window_s
        self._period_s = schedule.window_s * math.ceil(windows / _MOST_PERIODS)
        self._slots: list[_Slot] = []
        self._readings: list[Reading] = []  # one for each window
        self._responses, self._dropped = _Histogram(), 0
        self.no_sensors: str | None = None

    @property
    def seconds(self) -> float:
        return self._slots[-1].end_s if self._slots else 0.0

    @property
    def progress(self) -> tuple[str, float]:
        return self._schedule.stage, min(self.seconds / self._schedule.duration_s, 1.0)

    def add(self, window: Window, readings: Iterable[Reading] = ()) -> None:
        """Raises ValueError for a window that makes no sense."""
        bins = [at for times in (window.calls, window.responses) for at, _ in times.bins]
        if min(bins, default=0) < 0 or max(bins, default=0) > _LAST_BIN:
            raise ValueError("no call takes so long")
        if not self.seconds <= window.start_s <= window.end_s:
            raise ValueError("the sustained run goes back in time")
        self._readings += readings
        if not self._slots or self._is_new_period(window.start_s):
            self._slots.append(_Slot(window.start_s, window.end_s))
        slot = self._slots[-1]
        slot.calls.add(window.calls.bins, window.calls.longest_ms)
        slot.end_s, slot.missed = window.end_s, slot.missed + window.late + window.dropped
        self._responses.add(window.responses.bins, window.responses.longest_ms)
        self._dropped += window.dropped

    def _is_new_period(self, start_s: float) -> bool:
        has_room = len(self._slots) < _MOST_PERIODS
        return has_room and start_s // self._period_s > self._slots[-1].start_s // self._period_s

    def added_to(self, case: Case, aftermath: Aftermath | None = None) -> Case:
        """The case with all that there is so far. It stays as it is if no call has ended."""
        slots = [slot for slot in self._slots if slot.calls.counts]
        if not slots:
            return case
        schedule, tenth_s = self._schedule, self.seconds / 10
        periods = self._periods(slots)
        states = {bool(x.slowed_by) for x in self._readings if x.slowed_by is not None}
        first = [slot for slot in slots if slot.start_s < tenth_s]
        last = [slot for slot in slots[len(first) :] if slot.end_s > 9 * tenth_s]
        run = Sustained(
            rate=schedule.rate,
            duration_s=self.seconds,
            planned_s=schedule.duration_s,
            calls=_calls_in(slots),
            responses=self._responses.timing(),
            missed=self._missed_in(slots),
            dropped=self._dropped if schedule.rate else None,
            first_tenth=_calls_in(first),
            last_tenth=_calls_in(last),
            periods=periods,
            processor=self._processor,
            power_source=next((x.power_source for x in self._readings if x.watts), None),
            no_sensors=self.no_sensors,
            is_throttled=max(states, default=None),
            throttling=self._throttling(slots, periods),
            aftermath=aftermath,
        )
        return replace(case, sustained=run)

    def _missed_in(self, slots: Sequence[_Slot]) -> int | None:
        return sum(slot.missed for slot in slots) if self._schedule.rate else None

    def _periods(self, slots: Sequence[_Slot]) -> list[Period]:
        starts, periods = [slot.start_s for slot in slots], []
        by_slot: list[list[Reading]] = [[] for _ in slots]
        for reading in self._readings:
            by_slot[max(bisect_right(starts, reading.at_s) - 1, 0)].append(reading)
        latest: list[Reading] = []
        for slot, own in zip(slots, by_slot, strict=True):
            readings = own or [x for x in latest if slot.start_s - x.at_s < _HELD_S]
            latest = readings[-1:]
            states = [bool(x.slowed_by) for x in readings if x.slowed_by is not None]
            loaded = [x for x in readings if x.at_s > 0]  # The first is of the device at rest.
            timing = slot.calls.timing()
            periods.append(
                Period(
                    start_s=slot.start_s,
                    end_s=slot.end_s,
                    calls=timing.samples or 0,
                    median_ms=timing.median_ms,
                    max_ms=timing.max_ms,
                    missed=self._missed_in([slot]),
                    clock_mhz=_mean(x.clock_mhz for x in loaded),
                    temperature_c=_mean(x.temperature_c for x in readings),
                    watts=_mean(x.watts for x in loaded),
                    memory_bytes=max(filter(None, (x.memory_bytes for x in loaded)), default=None),
                    is_throttled=max(states, default=None),
                )
            )
        return periods

    def _throttling(self, slots: Sequence[_Slot], periods: Sequence[Period]) -> Throttling | None:
        """It began between two readings, so the calls between those are on neither side."""
        if not (first := next((x for x in self._readings if x.slowed_by), None)):
            return None
        clear_s = max((x.at_s for x in self._readings if x.at_s < first.at_s), default=0.0)
        before = [slot for slot in slots if slot.end_s <= clear_s]
        throttled = [slot for slot, x in zip(slots, periods, strict=True) if x.is_throttled]
        during = [slot for slot in throttled if slot.start_s >= first.at_s]
        lasted_s = sum(max(x.end_s - max(x.start_s, first.at_s), 0.0) for x in throttled)
        causes = dict.fromkeys(cause for x in self._readings for cause in x.slowed_by or ())
        return Throttling(
            began_s=first.at_s,
            causes=list(causes)[:_MOST_CAUSES],
            temperature_c=first.temperature_c,
            share=round(lasted_s / self.seconds, 4) if self.seconds else None,
            before=_calls_in(before),
            during=_calls_in(during),
            missed_before=self._missed_in(before),
            missed_during=self._missed_in(during),
        )


def _calls_in(slots: Iterable[_Slot]) -> Timing:
    whole = _Histogram()
    for slot in slots:
        whole.add(slot.calls.counts.items(), slot.calls.longest_ms)
    return whole.timing()


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistics.fmean(known), 3) if known else None
