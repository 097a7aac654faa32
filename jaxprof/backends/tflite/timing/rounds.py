"""Has the agent measure one model in rounds, and keeps each result as it comes."""

import math
import re
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxprof.backends.protocol import Progress
from jaxprof.backends.tflite.timing.replies import Event, Opened
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault
from jaxprof.results.sampling import Sampling, worth_metering
from jaxprof.results.timing import Burst

_RUNNERS = (None, "xnnpack", "builtin", "external")
# The whole model's calls are spread among the slices, so that a slow spell reaches both alike.
_MOST_TURNS = 5
# Intel's vector units rest while a slice loads, and then run at a third of their speed this long.
_LEAST_WARM_S = 0.002
_TENSOR = re.compile(r"[0-9]{1,10}")
_MOST_AXES, _MOST_VALUES = 64, 2**40


@dataclass
class Readings:
    """Whatever has come, if the agent fails."""

    slice_count: int
    start: float = field(default_factory=time.monotonic)
    opened: Opened | None = None
    whole: list[Burst] = field(default_factory=list)
    probes: tuple[list[Burst], list[Burst]] = field(default_factory=lambda: ([], []))
    slices: dict[int, list[Burst]] = field(default_factory=dict)
    first_events: dict[int, Event] = field(default_factory=dict)
    conditions: list[replies.Condition] = field(default_factory=list)  # before, then by round
    idle_w: float | None = None
    model_w: float | None = None
    watts: dict[int, float] = field(default_factory=dict)

    def add(self, number: int, event: Event) -> None:
        if event.whole:
            earlier = self.whole.pop().samples_ms if self.whole[number:] else []
            self.whole.append(Burst(0, number, earlier + event.whole))
        for bursts, samples in zip(self.probes, event.probes or (), strict=False):
            bursts.append(Burst(0, number, samples))
        self.idle_w, self.model_w = self.idle_w or event.idle_w, self.model_w or event.model_w
        if event.slice is None:
            return
        is_known = all(map(_TENSOR.fullmatch, (*event.shapes, *event.errors)))
        if event.slice >= self.slice_count or event.ran_by not in _RUNNERS or not is_known:
            raise ValueError("it is about another model")
        if not all(map(_is_possible, event.shapes.values())):
            raise ValueError("no tensor is so large")
        if event.samples:
            self.slices.setdefault(event.slice, []).append(Burst(0, number, event.samples))
            self.first_events.setdefault(event.slice, event)
        if event.watts:
            self.watts[event.slice] = event.watts


def _is_possible(shape: list[int]) -> bool:
    return len(shape) <= _MOST_AXES and math.prod(filter(None, shape)) <= _MOST_VALUES


def measure(
    agent: Agent,
    job: Mapping[str, Any],
    sampling: Sampling,
    meter: replies.Meter | None,
    readings: Readings,
    progress: Progress,
) -> None:
    """`job` holds the agent's files, threads and delegate."""
    readings.conditions.append(agent.ask("condition", replies.Condition))
    progress("Loading", 0.0)
    opened = readings.opened = agent.ask("open", Opened, **job)
    start, number = time.perf_counter(), 0

    def keep(event: Event) -> None:
        readings.add(number, event)

    def seconds() -> float:
        return time.perf_counter() - start

    while not sampling.is_done(seconds(), readings.whole, list(readings.slices.values())):
        progress("Timing", sampling.progress(number, seconds()))
        pace = _pace(number, sampling, opened)
        readings.conditions.append(agent.ask("round", replies.Condition, (Event, keep), **pace))
        number += 1
        counts = {len(readings.whole), *map(len, readings.slices.values())}
        if counts != {number} or len(readings.slices) < readings.slice_count:
            raise AgentFault("garbled", "a round lacks some of its results")

    if meter:
        progress("Reading power", 0.0)
        times = {i: statistics.median(b[-1].samples_ms) for i, b in readings.slices.items()}
        agent.ask("power", object, (Event, keep), slices=worth_metering(times, 2 * meter.lag_s))


def _pace(number: int, sampling: Sampling, opened: Opened) -> dict[str, float]:
    size = sampling.burst_size(number, opened.second_call_ms / 1000)
    warm_calls, warm_s = sampling.warm_limits()
    # Each turn loads the model again, which may take no longer than its calls do.
    affordable = size * opened.second_call_ms / (opened.load_ms or math.inf)
    return {
        "number": number,
        "size": size,
        "turns": max(int(min(affordable, size, _MOST_TURNS)), 1),
        "warm_calls": warm_calls,
        "warm_s": warm_s,
        "least_warm_s": _LEAST_WARM_S if sampling.warmup is None else 0,
    }
