"""jaxprof's statistics, beyond those of Python's own `statistics` module.

Neither NumPy nor SciPy is imported when this module loads, so that `show` starts fast.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

CONFIDENCE = 0.95

# For normal noise, the standard deviation is this many median absolute deviations,
_DEVIATIONS_PER_MAD = 1.48
# and the standard error of a median is this many times that of a mean.
_MEDIAN_PENALTY = 1.25
# Past this, Student's t no longer changes.
_MOST_DOF = 1000
# A wider interval of a logarithm would overflow as a ratio, and says no more.
_WIDEST_LOG_INTERVAL = 50

_FIRST_T_QUANTILES = {1: 12.71, 2: 4.30, 3: 3.18}

_Item = TypeVar("_Item")


def quantile(ordered: Sequence[float], fraction: float) -> float:
    """Interpolates linearly between sorted times in ms, as NumPy does, to the nanosecond."""
    position = fraction * (len(ordered) - 1)
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return round(ordered[below] + (position - below) * (ordered[above] - ordered[below]), 6)


def iqr(ordered: Sequence[float]) -> float:
    """The interquartile range of sorted values."""
    return quantile(ordered, 0.75) - quantile(ordered, 0.25)


def median_item(items: Iterable[_Item], key: Callable[[_Item], float]) -> _Item:
    """The item whose key is the median. Of two in the middle, the higher one is taken."""
    ordered = sorted(items, key=key)
    return ordered[len(ordered) // 2]


def trim(items: Iterable[_Item], cut: int, key: Callable[[_Item], float]) -> list[_Item]:
    """Sorts the items by their key, and leaves out the `cut` lowest and the `cut` highest."""
    ordered = sorted(items, key=key)
    return ordered[cut : len(ordered) - cut]


# Three standard errors of a median, each for another kind of data.


def median_error_by_ranks(ordered: Sequence[float]) -> float:
    """For many sorted samples. The ranks that bound the median assume no shape of the noise."""
    two_rank_errors = min(1 / math.sqrt(len(ordered)), 0.5)
    return (quantile(ordered, 0.5 + two_rank_errors) - quantile(ordered, 0.5 - two_rank_errors)) / 4


def median_error_by_iqr(values: Sequence[float]) -> float:
    """For a few values, such as the medians of bursts. Two values that differ already show."""
    return iqr(sorted(values)) / math.sqrt(len(values))


def median_error_by_mad(values: Sequence[float]) -> float:
    """For a few values, of which almost half may be disturbed without raising the error."""
    median = statistics.median(values)
    mad = statistics.median(abs(value - median) for value in values)
    return _DEVIATIONS_PER_MAD * _MEDIAN_PENALTY * mad / math.sqrt(len(values))


@dataclass(frozen=True)
class Estimate:
    """A value, with its variance if that is known, and the variance's degrees of freedom."""

    value: float
    variance: float | None = None
    dof: float = math.inf

    def __add__(self, other: "Estimate") -> "Estimate":
        """The sum of independent estimates, with Welch's degrees of freedom."""
        if self.variance is None or other.variance is None:
            return Estimate(self.value + other.value)
        variance = self.variance + other.variance
        divisor = self.variance**2 / self.dof + other.variance**2 / other.dof
        dof = variance**2 / divisor if divisor else math.inf
        return Estimate(self.value + other.value, variance, dof)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + Estimate(-other.value, other.variance, other.dof)

    def half_width(self, tests: int = 1) -> float:
        """Half of the confidence interval, when `tests` share the chance of a false alarm."""
        if not self.variance:
            return 0.0
        dof = round(min(max(self.dof, 1), _MOST_DOF), 1)
        return t_quantile(dof, tests) * math.sqrt(self.variance)


def trimmed_mean(values: Sequence[float]) -> Estimate:
    """The mean without the outer fifths, with Yuen's variance: a disturbed value moves neither."""
    cut = len(values) // 5
    kept = trim(values, cut, key=float)
    if len(kept) < 2:
        return Estimate(kept[0])
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    mean = statistics.fmean(winsorized)
    variance = sum((value - mean) ** 2 for value in winsorized) / (len(kept) * (len(kept) - 1))
    return Estimate(statistics.fmean(kept), variance, dof=len(kept) - 1)


class RatioInterval(NamedTuple):
    ratio: float
    low: float
    high: float


def ratio_interval(log_ratio: Estimate, margin: float, tests: int = 1) -> RatioInterval:
    """The confidence interval of a ratio, widened each way by the fraction `margin`."""
    half_width = min(log_ratio.half_width(tests) + math.log1p(margin), _WIDEST_LOG_INTERVAL)
    return RatioInterval(
        ratio=math.exp(log_ratio.value),
        low=math.exp(log_ratio.value - half_width),
        high=math.exp(log_ratio.value + half_width),
    )


def paired_ratio(pairs: Iterable[tuple[float, float]], margin: float) -> RatioInterval:
    """The typical ratio of each pair's first value to its second, with `ratio_interval`."""
    return ratio_interval(trimmed_mean([math.log(a / b) for a, b in pairs]), margin)


@cache
def t_quantile(dof: float, tests: int = 1) -> float:
    """Student's two-sided t at `CONFIDENCE`, with Bonferroni's correction for `tests`."""
    from scipy.special import stdtrit

    return float(stdtrit(dof, 1 - (1 - CONFIDENCE) / 2 / tests))


def rough_t_quantile(dof: float) -> float:
    """`t_quantile` for one test without SciPy, to within 0.02 for whole degrees of freedom."""
    return _FIRST_T_QUANTILES.get(round(dof), 1.96 + 2.37 / dof + 3.5 / dof**2)


def binomial_tail(successes: int, trials: int, chance: float) -> float:
    """The probability of at least this many successes, if each trial has this chance."""
    from scipy.special import bdtrc

    return float(bdtrc(successes - 1, trials, chance))
