"""How many calls to time, and when to stop."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jaxprof.results import stats
from jaxprof.results.timing import Burst, paired_log_ratio

# Sampling goes on this long if the medians do not settle. Past it, drift in the machine limits
# them more than the number of samples does.
BUDGET_S = 3.0
USUAL_ROUNDS = 5
# A slow model gets longer to reach the usual rounds, and always the fewest, which show drift.
SLOW_BUDGET_S = 15.0
FEWEST_ROUNDS = 3
# A median is steady when its standard error, judged from the rounds, is this part of it.
STEADY_ERROR = 0.02
# The steady rows must hold this much of the time; the smallest rows never settle.
STEADY_SHARE = 0.9
# On a noisy machine, sampling goes on until the ratio of traced to untraced calls has this standard
# error, within these limits. A shorter call's ratio is decided by its dispatch, and not by noise.
_PAIRED_ERROR, _PAIRING_BUDGET_S, _MOST_PAIRS, _SHORTEST_PAIRED_MS = 0.008, 10.0, 200, 2.0

# A layer bound by memory takes about five calls to settle in the caches, and is up to twice as slow
# until then. A long call is warm after one.
_WARM_S = 0.01
_MOST_WARM_CALLS = 5

# Calls in a burst, by the whole model's seconds.
# A longer burst spends less on warming up, but leaves fewer rounds.
_BURST_SIZES = ((0.05, 10), (0.2, 5), (2.0, 3), (math.inf, 2))

_POWER_BUDGET_S = 30.0
_LEAST_METERED_SHARE = 0.005

# A sustained run hands over its calls, and reads the sensors, this many times, within these limits.
_WINDOWS, _SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 200, 0.25, 3.0

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Schedule:
    """The calls of a sustained run."""

    rate: float | None  # in calls a second; None is flat out
    duration_s: float

    @property
    def window_s(self) -> float:
        return min(max(self.duration_s / _WINDOWS, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)

    @property
    def stage(self) -> str:
        return f"Sustained run of {self.duration_s:,g} s"


@dataclass(frozen=True)
class Sampling:
    runs: int | None = None  # samples of each layer; None samples until steady
    warmup: int | None = None  # untimed calls before each burst; None decides by their length
    alone: bool = True
    in_model: bool = True
    energy: bool = False
    assumed_watts: float | None = None  # in place of any sensor's reading

    @property
    def reads_power(self) -> bool:
        return self.energy and self.assumed_watts is None

    def warm_limits(self) -> tuple[int, float]:
        """Warming ends after this many calls or this many seconds, whichever comes first."""
        return (_MOST_WARM_CALLS, _WARM_S) if self.warmup is None else (self.warmup, 1e9)

    def is_warm(self, calls: int, seconds: float) -> bool:
        most_calls, most_s = self.warm_limits()
        return calls >= most_calls or seconds >= most_s

    def burst_size(self, round_index: int, model_s: float) -> int:
        if self.runs is None:
            return next(size for longest_s, size in _BURST_SIZES if model_s < longest_s)
        size, larger_bursts = divmod(self.runs, self._planned_rounds(self.runs))
        return size + 1 if round_index < larger_bursts else size

    def progress(self, rounds: float, seconds: float) -> float:
        if self.runs is None:
            usual = min(rounds / USUAL_ROUNDS, seconds / BUDGET_S, 1.0)
            return max(usual, min(rounds / FEWEST_ROUNDS, seconds / SLOW_BUDGET_S, 1.0))
        return rounds / self._planned_rounds(self.runs)

    def is_done(
        self,
        seconds: float,
        model: Sequence[Burst],
        layers: Sequence[Sequence[Burst]],
        traced: Sequence[Burst] = (),
    ) -> bool:
        """`traced` has the model's traced calls, if they are paired with its untraced ones."""
        if self.runs is None and seconds < _PAIRING_BUDGET_S and _needs_more_pairs(traced, model):
            return False
        if self.progress(len(model), seconds) >= 1:
            return True
        if self.runs is not None or len(model) < USUAL_ROUNDS:
            return False
        estimates = [_estimate_median(bursts) for bursts in layers]
        whole_ms = sum(median for median, _ in estimates)
        steady_ms = sum(median for median, is_steady in estimates if is_steady)
        _, is_model_steady = _estimate_median(model)
        return is_model_steady and steady_ms >= STEADY_SHARE * whole_ms

    @staticmethod
    def _planned_rounds(runs: int) -> int:
        return min(runs, max(USUAL_ROUNDS, runs // 10))


def worth_metering(times_ms: Mapping[_Key, float], reading_s: float) -> list[_Key]:
    """The layers that get a power reading: only the costliest, as each takes most of a second."""
    least_ms, spent_s = _LEAST_METERED_SHARE * sum(times_ms.values()), 0.0
    chosen: list[_Key] = []
    for key in sorted(times_ms, key=times_ms.__getitem__, reverse=True):
        spent_s += reading_s + times_ms[key] / 1000
        if chosen and (spent_s > _POWER_BUDGET_S or times_ms[key] < least_ms):
            break
        chosen.append(key)
    return chosen


def _needs_more_pairs(traced: Sequence[Burst], untraced: Sequence[Burst]) -> bool:
    times = [each for burst in traced for each in burst.samples_ms]
    if not 0 < len(times) < _MOST_PAIRS or statistics.median(times) < _SHORTEST_PAIRED_MS:
        return False
    ratio = paired_log_ratio(traced, untraced)
    return bool(ratio and (ratio.variance or 0.0) > _PAIRED_ERROR**2)


def _estimate_median(bursts: Sequence[Burst]) -> tuple[float, bool]:
    """The median of the rounds' medians, and whether it is steady."""
    medians = [statistics.median(burst.samples_ms) for burst in bursts]
    median = statistics.median(medians)
    return median, stats.median_error_by_mad(medians) <= STEADY_ERROR * median
