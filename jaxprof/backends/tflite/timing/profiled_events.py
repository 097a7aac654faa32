"""The profiler's events, each with its slices and its time in a typical call."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.timing.alignment import Origin, align
from jaxprof.backends.tflite.timing.readings import Readings
from jaxprof.results import stats

# A GPU kernel's name has a label for each op that it does.
_THEN = " -> "


@dataclass(frozen=True)
class ProfiledEvent:
    name: str
    origin: Origin
    time_ms: float


def events_of(deployable: Deployable, readings: Readings) -> list[ProfiledEvent]:
    if not readings.profiles:
        return []
    names = readings.profiles[0].names
    labels = [name.split(_THEN) for name in names]
    found = iter(align(list(_legend(deployable, readings)), [x for each in labels for x in each]))
    origins = [_join_origins(list(islice(found, len(each)))) for each in labels]
    times = _typical_times([call for each in readings.profiles for call in each.times_us])
    return [ProfiledEvent(*each) for each in zip(names, origins, times, strict=True)]


def slice_times(deployable: Deployable, readings: Readings) -> dict[int, float]:
    """Rough times of the slices that run on the same processor alone as in the model."""
    times = {i: statistics.median(each[-1].samples_ms) for i, each in readings.slices.items()}
    if not readings.times_alone:
        for event in events_of(deployable, readings):
            if event.origin.is_all and event.origin.slices:
                index = event.origin.slices[0]
                times[index] = times.get(index, 0.0) + event.time_ms
    placement = readings.placement
    misplaced = placement.on_gpu & placement.refused.keys() if placement else ()
    return {index: time for index, time in times.items() if index not in misplaced}


def _legend(deployable: Deployable, readings: Readings) -> Iterator[tuple[str, int]]:
    stretches = zip(deployable.stretches, readings.legend, strict=False)
    on_cpu = [(name, index) for (index, _), names in stretches for name in names]
    if not (placement := readings.placement):
        yield from on_cpu
        return
    by_slice: dict[int, list[str]] = {}
    for name, index in on_cpu:
        by_slice.setdefault(index, []).append(name)
    for index in placement.order:
        is_on_gpu = index in placement.on_gpu
        kernels = placement.verdicts[index].kernels if is_on_gpu else by_slice.get(index, ())
        yield from ((label, index) for kernel in kernels for label in kernel.split(_THEN))


def _join_origins(origins: Sequence[Origin]) -> Origin:
    """A GPU kernel belongs to its first op. Later ops work on that op's results as they pass."""
    first, *others = origins
    if not (first.slices and first.is_all):
        return first
    slices = [index for each in (first, *others) if each.is_all for index in each.slices]
    return Origin(tuple(dict.fromkeys(slices)))


def _typical_times(calls_us: Sequence[Sequence[float]]) -> list[float]:
    """Divides the median call's time among the events, by their shares in the middle calls.

    The events' own medians would add up to less than a call.
    """
    totals = sorted(map(sum, calls_us))
    middle = stats.trim(calls_us, len(calls_us) // 4, key=sum)
    sums = [sum(times) for times in zip(*middle, strict=True)]
    scale = stats.quantile(totals, 0.5) / (sum(sums) or 1) / 1000
    return [scale * each for each in sums]
