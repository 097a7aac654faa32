"""The power that a device draws while it repeats the model, or one layer of it."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import jax

from jaxprof.agent_code import counters
from jaxprof.backends.protocol import Progress
from jaxprof.backends.xla.compiling.compiler import Executable
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.timing import nvml
from jaxprof.backends.xla.timing.alone import AloneTimer
from jaxprof.backends.xla.timing.feed import Feed
from jaxprof.graph.layers import Layer
from jaxprof.results.profile import total
from jaxprof.results.resources import Power
from jaxprof.results.sampling import worth_metering

# Waiting for each call would leave a GPU idle in between.
_QUEUED_CALLS = 16
# Below this part of its call, a layer ends before the next is queued, and the GPU rests between.
_LEAST_BUSY = 0.4


@dataclass(frozen=True)
class PowerReading:
    power: Power | None = None
    layers: dict[Layer, float] = field(
        default_factory=dict
    )  # the watts of layers read by themselves
    missing: str | None = None  # why there is no power


def read_power(
    device: Device,
    whole: Executable,
    feed: Feed,
    alone: AloneTimer | None,
    progress: Progress,
) -> PowerReading:
    try:
        with _meter_of(device) as meter:
            calls = 1 if device.platform == "cpu" else _QUEUED_CALLS
            progress("Reading power", 0.0)
            idle_w = meter.watts_during(lambda: time.sleep(meter.lag_s / 10))
            if not (model_w := meter.watts_during(_repeating_step(whole, feed, calls))):
                return PowerReading(missing=f"the counter of {meter.source} did not advance")
            layers = _watts_by_layer(meter, alone, calls, progress) if alone else {}
            return PowerReading(Power(meter.source, idle_w, model_w), layers)
    except OSError as error:
        return PowerReading(missing=str(error))


@dataclass(frozen=True)
class _Meter:
    """The counters of all the case's devices. Each ticks by itself, so they are read in turn."""

    each: list[counters.Counter]

    @property
    def source(self) -> str:
        return str(self.each[0].source)

    @property
    def lag_s(self) -> float:
        return float(self.each[0].lag_s)

    def watts_during(self, step: Callable[[], None]) -> float | None:
        return total(counter.watts_during(step) for counter in self.each)


@contextmanager
def _meter_of(device: Device) -> Iterator[_Meter]:
    """Raises OSError, with the reason, if the device has no meter."""
    if device.platform == "cpu":
        yield _Meter([counters.rapl()])
    elif device.platform == "gpu":
        with ExitStack() as opened:
            readers = [opened.enter_context(nvml.energy_counter(gpu)) for gpu in device.members]
            yield _Meter([counters.Counter("NVML", joules, nvml.LAG_S) for joules in readers])
    else:
        raise OSError(f"jaxprof knows no power sensor of a {device.platform.upper()}")


def _repeating_step(executable: Executable, feed: Feed, calls: int) -> Callable[[], None]:
    def step() -> None:
        for _ in range(calls - 1):
            feed.call(executable.run)
        jax.block_until_ready(feed.call(executable.run))

    return step


def _watts_by_layer(
    meter: _Meter, alone: AloneTimer, calls: int, progress: Progress
) -> dict[Layer, float]:
    """Reads the layers that are worth metering. Equal layers share a reading."""
    times: dict[Hashable, float] = {}
    on_host, on_device = alone.host_timings(), alone.device_timings()
    for layer, timing in (on_device or on_host).items():
        key, busy_ms = layer.piece.signature, timing.median_ms or 0.0
        if not on_device or busy_ms >= _LEAST_BUSY * (on_host[layer].median_ms or 0.0):
            times[key] = times.get(key, 0.0) + busy_ms
    wanted = set(worth_metering(times, 2 * meter.lag_s))
    watts: dict[Hashable, float | None] = {}

    def read(layer: Layer, executable: Executable, feed: Feed) -> None:
        if (key := layer.piece.signature) in wanted and key not in watts:
            progress("Reading power", len(watts) / len(wanted))
            watts[key] = meter.watts_during(_repeating_step(executable, feed, calls))

    alone.visit(read)
    return {layer: w for layer in alone.stopwatches if (w := watts.get(layer.piece.signature))}
