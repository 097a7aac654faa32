"""Compares the devices that ran one call: their waits, their mean, and any straggler."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxprof.attribution.tally import KernelSource, Tally, mean_exchanges
from jaxprof.results import stats
from jaxprof.results.communication import MeshDevice, Span

# A device lags if it is the last in most calls, beyond what chance gives, and the others lose time.
_MOST_CALLS, _CHANCE, _NOTABLE_WAIT = 0.8, 0.05, 0.05


class DeviceLoad(NamedTuple):
    """What one device did in one call, in milliseconds."""

    total: float
    compute: float
    wait: float | None

    @classmethod
    def of(cls, call: Tally) -> "DeviceLoad":
        exposed = sum(call.times[source] for source in call.exchanges)
        waits = [each.wait_ms for each in call.exchanges.values() if each.wait_ms is not None]
        return cls(call.total, call.busy - exposed, sum(waits) if waits else None)

    def scaled_like(self, old: "DeviceLoad", new: "DeviceLoad") -> "DeviceLoad":
        """Scales each figure by the ratio of `new` to `old`."""

        def scale(own: float, before: float | None, after: float | None) -> float:
            return own * (after or 0) / (before or 1)

        return DeviceLoad(
            total=scale(self.total, old.total, new.total),
            compute=scale(self.compute, old.compute, new.compute),
            wait=None if self.wait is None else scale(self.wait, old.wait, new.wait),
        )


def with_waits(devices: Sequence[Tally]) -> list[Tally]:
    """Adds each device's wait in each collective.

    The device that comes last to a collective waits for no other, so its time is the transfer.
    """
    if len(devices) < 2:
        return list(devices)
    transfers = {}
    for source in devices[0].exchanges:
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
    """The devices' mean. A device is idle for as long as it begins late or ends early."""
    times: Counter[KernelSource] = Counter()
    launches: Counter[KernelSource] = Counter()
    for call in devices:
        times.update({source: time / len(devices) for source, time in call.times.items()})
        launches |= call.launches
    idle = max(span_ms - sum(times.values()), 0.0)
    return Tally(
        times=dict(times),
        launches=launches,
        idle=idle,
        names=devices[0].names,
        exchanges=mean_exchanges(devices),
    )


def mesh_devices(
    names: Sequence[str], calls: Sequence[Sequence[DeviceLoad]], timelines: Sequence[list[Span]]
) -> list[MeshDevice]:
    """Each device's part in a typical call. Each of `calls` has a load for each device."""
    last = find_straggler(calls)
    return [
        mesh_device(names[at], own, timelines[at], lags=at == last)
        for at, own in enumerate(zip(*calls, strict=True))
    ]


def mesh_device(
    name: str, calls: Sequence[DeviceLoad], timeline: list[Span], lags: bool
) -> MeshDevice:
    compute_ms = round(statistics.median(call.compute for call in calls), 6)
    waits = [call.wait for call in calls if call.wait is not None]
    wait_ms = round(statistics.median(waits), 6) if waits else None
    return MeshDevice(name, compute_ms=compute_ms, wait_ms=wait_ms, lags=lags, timeline=timeline)


def find_straggler(calls: Sequence[Sequence[DeviceLoad]]) -> int | None:
    """The index of the device that the others wait for. Each call has a load for each device."""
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
    return last if devices * stats.binomial_tail(times, count, 1 / devices) <= _CHANCE else None
