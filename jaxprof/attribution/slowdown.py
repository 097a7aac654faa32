"""Shares a time that was measured without tracing among kernels that were traced."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.tally import KernelSource, Tally

Sources = Collection[KernelSource | None]  # None stands for the idle time.
# What to multiply each source's time by.
Factors = Mapping[KernelSource | None, float]

_BISECTIONS = 60


def time_in(call: Tally, sources: Sources) -> float:
    return sum(call.idle if each is None else call.times.get(each, 0.0) for each in sources)


def scale_times(call: Tally, factors: Factors) -> Tally:
    times = {source: time * factors.get(source, 1.0) for source, time in call.times.items()}
    exchanges = {
        source: x.scaled_by(factors.get(source, 1.0)) for source, x in call.exchanges.items()
    }
    return replace(call, times=times, idle=call.idle * factors.get(None, 1.0), exchanges=exchanges)


def fit_gaps(call: Tally, sources: Sources, time_ms: float) -> Factors:
    """Factors that make the sources add up to `time_ms`, as far as changing only gaps can."""
    gaps = [each for each in sources if each is None or not call.launches[each]]
    gaps_ms = time_in(call, gaps)
    left_ms = time_ms - (time_in(call, sources) - gaps_ms)
    return dict.fromkeys(gaps, max(left_ms, 0.0) / gaps_ms if gaps_ms else 1.0)


def fit_gaps_and_kernels(call: Tally, sources: Sources, time_ms: float) -> Factors:
    """Factors that make the sources add up to `time_ms`: gaps shrink first, and then kernels.

    Tracing adds about as much to each launch, so a long kernel loses only that much. A short
    kernel cannot lose more than it has, and loses nearly all. But a collective also waits for what
    tracing adds on other devices, so with any collective, every source loses the same fraction.
    """
    if not call.exchanges.keys().isdisjoint(sources):
        return dict.fromkeys(sources, time_ms / time_in(call, sources))
    kernels = [each for each in sources if each is not None and call.launches[each]]
    lengths = {each: call.times[each] / call.launches[each] for each in kernels if call.times[each]}
    factors = dict(fit_gaps(call, sources, time_ms))
    if time_in(call, kernels) <= time_ms:
        return factors

    def after(added_ms: float) -> dict[KernelSource | None, float]:
        return {each: length / (length + added_ms) for each, length in lengths.items()}

    low, high = 0.0, max(lengths.values()) * time_in(call, kernels) / time_ms
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_long = time_in(scale_times(call, after(middle)), kernels) > time_ms
        low, high = (middle, high) if is_long else (low, middle)
    return factors | after(high)


def queued_gaps_ms(events: Sequence[KernelEvent]) -> float:
    """The gaps before kernels that were already in the device's queue, which no host can shorten.

    A CUDA graph's kernels share one launch, and its first kernel waits for that launch to end.
    """
    ordered = sorted(events, key=lambda event: event.start)
    in_launch = Counter(event.launched for event in ordered)
    ends = accumulate((event.end for event in ordered), max)
    gaps = (
        max(event.start - busy_until, 0)
        for (earlier, event), busy_until in zip(pairwise(ordered), ends, strict=False)
        if event.launched == earlier.launched
        or (in_launch[event.launched] == 1 and event.launched < earlier.start)
    )
    return sum(gaps) / 1e9


def replayed_ms(events: Sequence[KernelEvent], launching_ms: float, running_ms: float) -> float:
    """The time from the first kernel to the last, given that no kernel starts before its launch.

    The host takes `launching_ms` to launch all the kernels, and the device takes `running_ms` to
    run them back to back.
    """
    ordered = sorted(events, key=lambda event: event.launched)
    first, last = ordered[0].launched, ordered[-1].launched
    from_end = list(accumulate(event.end - event.start for event in reversed(ordered)))
    return max(
        launching_ms * (event.launched - first) / (last - first or 1)
        + running_ms * remaining / (from_end[-1] or 1)
        for event, remaining in zip(reversed(ordered), from_end, strict=True)
    )
