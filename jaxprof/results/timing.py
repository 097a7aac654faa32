"""Timed samples, and the figures that sum them up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from jaxprof.results import stats

# Noise cannot be judged from fewer samples.
FEWEST_SAMPLES = 5
# With fewer, the slowest 1% or 10% is not even one sample.
FEWEST_FOR_P99 = 100
FEWEST_FOR_P90 = 10


@dataclass(frozen=True)
class Burst:
    """Calls timed back to back. Samples are independent between bursts, not within one."""

    process: int
    round: int
    samples_ms: list[float]
    page_faults: int | None = None  # in the whole burst; counted on a CPU only


@dataclass(frozen=True)
class Timing:
    """How long something took, in milliseconds. None is unknown."""

    median_ms: float | None = None
    iqr_ms: float | None = None
    mean_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    samples: int | None = None
    compile_ms: float | None = None
    compile_cached: bool | None = None  # if so, `compile_ms` is the time to load it
    first_call_ms: float | None = None
    bursts: list[Burst] = field(default_factory=list, repr=False)
    stated_error_ms: float | None = None  # `error_ms`, where the samples are not kept

    @classmethod
    def of(cls, bursts: Sequence[Burst]) -> Self:
        ordered = sorted(sample for burst in bursts for sample in burst.samples_ms)
        if not ordered:
            return cls()
        median = stats.quantile(ordered, 0.5)
        iqr = round(stats.iqr(ordered), 6)
        return cls(
            median_ms=median,
            iqr_ms=iqr if len(ordered) > 2 else None,
            mean_ms=round(sum(ordered) / len(ordered), 6),
            min_ms=ordered[0],
            max_ms=ordered[-1],
            p50_ms=median,
            p90_ms=stats.quantile(ordered, 0.9),
            p99_ms=stats.quantile(ordered, 0.99),
            samples=len(ordered),
            bursts=list(bursts),
        )

    @property
    def statistic(self) -> str | None:
        """The name of the best statistic that is known. Another tool may give no median."""
        if self.median_ms is not None:
            return "median"
        if self.mean_ms is not None:
            return "mean"
        return None if self.min_ms is None else "min"

    @property
    def typical_ms(self) -> float | None:
        if self.median_ms is not None:
            return self.median_ms
        return self.min_ms if self.mean_ms is None else self.mean_ms

    @property
    def supported_p90_ms(self) -> float | None:
        """`p90_ms`, unless it is known to come from too few samples."""
        return self.p90_ms if (self.samples or FEWEST_FOR_P90) >= FEWEST_FOR_P90 else None

    @property
    def supported_p99_ms(self) -> float | None:
        """`p99_ms`, unless it is known to come from too few samples."""
        return self.p99_ms if (self.samples or FEWEST_FOR_P99) >= FEWEST_FOR_P99 else None

    @property
    def processes(self) -> int:
        return len({burst.process for burst in self.bursts})

    @property
    def standard_error_ms(self) -> float | None:
        """The standard error of the median, as if all samples were independent."""
        ordered = sorted(sample for burst in self.bursts for sample in burst.samples_ms)
        if len(ordered) < FEWEST_SAMPLES:
            return None
        return stats.median_error_by_ranks(ordered)

    @property
    def error_ms(self) -> float | None:
        """Half of the median's 95% interval. Where bursts differ more than their samples explain,
        the interval goes by the bursts.
        """
        if (error := self.standard_error_ms) is None:
            return self.stated_error_ms
        medians = [statistics.median(burst.samples_ms) for burst in self.bursts if burst.samples_ms]
        return round(2 * max(error, stats.median_error_by_iqr(medians)), 6)

    @property
    def spread(self) -> float | None:
        """The interquartile range as a fraction of the median."""
        return self.iqr_ms / self.median_ms if self.iqr_ms is not None and self.median_ms else None


def pool_timings(timings: Sequence[Timing | None]) -> Timing:
    """Pools a timing from each process. One-off costs are the first's, which had a cold cache."""
    first = timings[0] or Timing()
    bursts = [
        replace(burst, process=process)
        for process, timing in enumerate(timings)
        for burst in (timing.bursts if timing else ())
    ]
    if not bursts:
        return first
    return replace(
        Timing.of(bursts),
        compile_ms=first.compile_ms,
        compile_cached=first.compile_cached,
        first_call_ms=first.first_call_ms,
    )


def sum_bursts(parts: Sequence[Sequence[Burst]], by_rank: bool) -> list[Burst]:
    """Adds each round's samples: those of one call, or, if they were timed apart, of one rank.

    By rank, the sum's median is near the medians' sum, and its spread is an upper estimate.
    """
    order = sorted if by_rank and len(parts) > 1 else list
    sums = []
    for same_round in zip(*parts, strict=False):
        samples = zip(*(order(burst.samples_ms) for burst in same_round), strict=False)
        sums.append(replace(same_round[0], samples_ms=[round(sum(each), 6) for each in samples]))
    return sums


def paired_log_ratio(first: Sequence[Burst], second: Sequence[Burst]) -> stats.Estimate | None:
    """The typical logarithm of a call's time over that of the same call in the other's round.

    Where rounds differ more than their calls explain, the variance goes by the rounds. There is
    none with too few pairs.
    """
    partners = {(burst.process, burst.round): burst.samples_ms for burst in second}
    rounds = []
    for burst in first:
        pairs = zip(burst.samples_ms, partners.get((burst.process, burst.round), ()), strict=False)
        if ratios := [math.log(one / other) for one, other in pairs if one and other]:
            rounds.append(ratios)
    if not (ratios := [ratio for each in rounds for ratio in each]):
        return None
    by_calls = stats.trimmed_mean(ratios)
    if len(ratios) < FEWEST_SAMPLES:
        return stats.Estimate(by_calls.value)
    by_rounds = stats.trimmed_mean([stats.trimmed_mean(each).value for each in rounds])
    wider = max(by_calls, by_rounds, key=lambda each: each.variance or 0.0)
    return replace(wider, value=by_calls.value)
