"""Finds where tracing slows the model, and gives those parts their untraced time."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from jaxprof.attribution.events import by_device
from jaxprof.attribution.slowdown import (
    Factors,
    Sources,
    fit_gaps,
    fit_gaps_and_kernels,
    queued_gaps_ms,
    replayed_ms,
    time_in,
)
from jaxprof.attribution.tally import KernelSource, Tally
from jaxprof.backends.xla.profiling.profiled_calls import KernelTimes
from jaxprof.backends.xla.timing.untraced import UntracedPace
from jaxprof.results.timing import Timing

# On a CPU, tracing adds a microsecond or two to each kernel, which matters only below this time.
_SHORT_KERNEL_MS = 0.05
# With fewer launches, a loop that is timed by itself would be hidden by the cost of its call.
_FEWEST_LAUNCHES = 50
# Below this, the traced times are nearer the truth than shares of an untraced one would be.
_NOTABLE_SLOWDOWN = 1.05


@dataclass
class Corrected:
    kernels: KernelTimes
    estimates: set[KernelSource | None] = field(default_factory=set)
    traced_ms: float = 0.0  # of the parts that were corrected
    untraced_ms: float = 0.0
    error_ms: float = 0.0

    def fit(self, factors: Factors, sources: Sources, untraced: Timing) -> None:
        self.traced_ms += time_in(self.kernels.typical, sources)
        self.kernels = self.kernels.scaled(factors)
        self.untraced_ms += time_in(self.kernels.typical, sources)
        self.estimates.update(factors)
        self.error_ms = math.hypot(self.error_ms, untraced.standard_error_ms or 0)


def short_loops(kernels: KernelTimes) -> Iterator[int]:
    """The numbers of the loops whose kernels are so short that tracing may slow them."""
    for number, sources in kernels.loops.items():
        if _are_short(kernels.typical, sources, _FEWEST_LAUNCHES):
            yield number


def has_short_kernels(kernels: KernelTimes, loops: Collection[int]) -> bool:
    """Whether the kernels outside these loops are short, judged by the time of the whole."""
    return _are_short(kernels.typical, _outside(kernels, loops), _FEWEST_LAUNCHES if loops else 0)


def correct_on_cpu(
    kernels: KernelTimes, loops: Mapping[int, Timing], pace: UntracedPace | None
) -> Corrected:
    """`loops` has the time of each loop that was timed by itself."""
    found = Corrected(kernels)

    def correct(sources: Sources, untraced: Timing, less_ms: float = 0.0) -> None:
        typical, untraced_ms = found.kernels.typical, (untraced.median_ms or 0) - less_ms
        if untraced_ms > 0 and time_in(typical, sources) > _NOTABLE_SLOWDOWN * untraced_ms:
            found.fit(fit_gaps_and_kernels(typical, sources, untraced_ms), sources, untraced)

    for number, timing in loops.items():
        correct(kernels.loops.get(number, ()), timing)
    if pace:
        rest, typical = _outside(kernels, loops), found.kernels.typical
        correct(rest, pace.period, typical.total - time_in(typical, rest))
    return found


def correct_on_gpu(kernels: KernelTimes, launching: Timing) -> Corrected:
    """A GPU times its kernels itself. Tracing slows their launches, which only widens the gaps."""
    found, typical = Corrected(kernels), kernels.typical
    sources, events = _outside(kernels, ()), by_device(event for event, _ in kernels.example)[0]
    span_ms = replayed_ms(events, launching.median_ms or 0.0, typical.busy + queued_gaps_ms(events))
    found.fit(fit_gaps(typical, sources, span_ms), sources, Timing())
    return found


def _outside(kernels: KernelTimes, loops: Collection[int]) -> list[KernelSource | None]:
    inside = {source for number in loops for source in kernels.loops.get(number, ())}
    return [None, *(source for source in kernels.typical.times if source not in inside)]


def _are_short(call: Tally, sources: Sources, fewest_launches: int) -> bool:
    launches = sum(call.launches[source] for source in sources if source is not None)
    return launches >= fewest_launches and time_in(call, sources) < launches * _SHORT_KERNEL_MS
