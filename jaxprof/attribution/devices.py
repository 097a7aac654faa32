"""Holds the devices that ran one call against each other."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxprof.attribution.tally import KernelSource, Tally, mean_exchanges
from jaxprof.results.communication import MeshDevice, Span

# A device lags if it is the last in most calls, beyond what chance gives, and the others lose time.
_MOST_CALLS, _CHANCE, _NOTABLE_WAIT = 0.8, 0.05, 0.05


class Load(NamedTuple):
    """What one device did in one call, in milliseconds."""

    total: float
    compute: float
    wait: float | None

    @classmethod
    def of(cls, call: Tally) -> "Load":
        exposed = sum(call.times[source] for source in call.exchanges)
        waits = [each.wait_ms for each in call.exchanges.values() if each.wait_ms is not None]
        return cls(call.total, call.busy - exposed, sum(waits) if waits else None)

    def changed_as(self, old: "Load", new: "Load") -> "Load":
        total, compute, wait = (
            own and own * (after or 0) / (before or 1)
            for own, before, after in zip(self, old, new, strict=True)
        )
        return Load(total or 0.0, compute or 0.0, wait)


def with_waits(devices: Sequence[Tally]) -> list[Tally]:
    """The device that comes last to a collective waits for none, so its time is the transfer."""
    transfers = {}
    for source in devices[0].exchanges if devices[1:] else ():
        runs = [call.exchanges[source].each_ms for call in devices if source in call.exchanges]
        if len(runs) == len(devices) and len(set(map(len, runs))) == 1:
            transfers[source] = sum(map(min, zip(*runs, strict=True)))

    def of_device(call: Tally) -> Tally:
        exchanges = {
            source: each._replace(wait_ms=max(each.time_ms - transfers[source], 0.0), each_ms=())
            for source, each in call.exchanges.items()
            if source in transfers
        }
        return replace(call, exchanges=call.exchanges | exchanges)

    return list(map(of_device, devices))


def mean_device(devices: Sequence[Tally], span_ms: float) -> Tally:
    """A device is idle for as much of the call as it begins late or ends early."""
    times: Counter[KernelSource] = Counter()
    launches: Counter[KernelSource] = Counter()
    for call in devices:
        times.update({source: time / len(devices) for source, time in call.times.items()})
        launches |= call.launches
    idle = max(span_ms - sum(times.values()), 0.0)
    return Tally(dict(times), launches, idle, devices[0].names, mean_exchanges(devices))


def mesh_devices(
    names: Sequence[str], calls: Sequence[Sequence[Load]], timelines: Sequence[list[Span]]
) -> list[MeshDevice]:
    """Each call has a load for each device."""
    last = laggard(calls)
    return [
        mesh_device(names[at], own, timelines[at], at == last)
        for at, own in enumerate(zip(*calls, strict=True))
    ]


def mesh_device(name: str, calls: Sequence[Load], timeline: list[Span], lags: bool) -> MeshDevice:
    compute_ms = round(statistics.median(call.compute for call in calls), 6)
    waits = [call.wait for call in calls if call.wait is not None]
    wait_ms = round(statistics.median(waits), 6) if waits else None
    return MeshDevice(name, compute_ms, wait_ms, lags, timeline)


def laggard(calls: Sequence[Sequence[Load]]) -> int | None:
    """The place of the device that the others wait for. Each call has a load for each device."""
    waits = [[load.wait for load in call if load.wait is not None] for call in calls]
    waits = [own for own, call in zip(waits, calls, strict=True) if 1 < len(own) == len(call)]
    if not waits:
        return None
    ((last, times),) = Counter(own.index(min(own)) for own in waits).most_common(1)
    count, devices = len(waits), len(waits[0])
    lost_ms = statistics.median(statistics.fmean(own) - own[last] for own in waits)
    step_ms = statistics.median(call[0].total for call in calls)
    if times < _MOST_CALLS * count or lost_ms * devices / (devices - 1) < _NOTABLE_WAIT * step_ms:
        return None
    from scipy.special import bdtrc  # the binomial distribution's upper tail

    return last if devices * bdtrc(times - 1, count, 1 / devices) <= _CHANCE else None
