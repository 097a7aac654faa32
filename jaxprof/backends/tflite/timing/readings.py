"""What the agent has measured of one model. Each result is checked, and kept as it comes."""

import math
import re
import time
from dataclasses import dataclass, field

from jaxprof.backends.tflite.timing.placement import Placement
from jaxprof.backends.tflite.timing.replies import Adapter, Opened, ProfilerReply, RoundEvent
from jaxprof.hosts import replies
from jaxprof.results.timing import Burst

_TENSOR = re.compile(r"[0-9]{1,10}")
_MOST_AXES, _MOST_VALUES = 64, 2**40


@dataclass(frozen=True)
class NoProfiler:
    reason: str
    has_crashed: bool = False


@dataclass
class Readings:
    """The results so far, from which a partial case is made if the agent fails."""

    slice_count: int
    alone: bool  # whether the user asked for each op's time alone
    adapter: Adapter | None = None
    no_profiler: NoProfiler | None = None
    start: float = field(default_factory=time.monotonic)
    opened: Opened | None = None
    placement: Placement | None = None
    whole: list[Burst] = field(default_factory=list)
    probes: tuple[list[Burst], list[Burst]] = field(default_factory=lambda: ([], []))
    slices: dict[int, list[Burst]] = field(default_factory=dict)
    first_events: dict[int, RoundEvent] = field(default_factory=dict)
    has_used_profiler: bool = False
    legend: list[list[str]] = field(default_factory=list)  # for each of the graph's stretches
    profiles: list[ProfilerReply] = field(default_factory=list)  # by round
    conditions: list[replies.Condition] = field(default_factory=list)  # before, then by round
    idle_w: float | None = None
    model_w: float | None = None
    watts: dict[int, float] = field(default_factory=dict)

    @property
    def times_alone(self) -> bool:
        return self.alone or self.no_profiler is not None

    @property
    def profiled_calls(self) -> list[Burst]:
        """The whole model's times under the profiler. On a GPU there are none."""
        return [Burst(0, n, each.whole_ms) for n, each in enumerate(self.profiles) if each.whole_ms]

    def add(self, number: int, event: RoundEvent) -> None:
        """`number` is the round's. Raises ValueError for an event that makes no sense."""
        if event.whole:
            is_later_turn = len(self.whole) > number
            earlier = self.whole.pop().samples_ms if is_later_turn else []
            self.whole.append(Burst(0, number, earlier + event.whole))
        for bursts, samples in zip(self.probes, event.probes or (), strict=False):
            bursts.append(Burst(0, number, samples))
        self.idle_w, self.model_w = self.idle_w or event.idle_w, self.model_w or event.model_w
        if event.slice is None:
            return
        is_known = all(map(_TENSOR.fullmatch, (*event.shapes, *event.errors)))
        if event.slice >= self.slice_count or not is_known:
            raise ValueError("it is about another model")
        if not all(map(_is_possible_shape, event.shapes.values())):
            raise ValueError("no tensor is so large")
        if event.samples:
            self.slices.setdefault(event.slice, []).append(Burst(0, number, event.samples))
        if event.watts:
            self.watts[event.slice] = event.watts
        else:
            self.first_events.setdefault(event.slice, event)

    def has_whole_rounds(self, count: int) -> bool:
        counts = {len(self.whole), *map(len, self.slices.values())}
        reached = self.slices if self.times_alone else self.first_events
        return counts == {count} and len(reached) == self.slice_count


def _is_possible_shape(shape: list[int]) -> bool:
    return len(shape) <= _MOST_AXES and math.prod(filter(None, shape)) <= _MOST_VALUES
