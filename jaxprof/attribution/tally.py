"""Adds up the events of one call of a model, so that each instant counts once."""

from array import array
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from jaxprof.attribution.command_buffers import is_command_buffer
from jaxprof.attribution.events import Event
from jaxprof.attribution.hlo import CONTAINERS, Instruction, Program

# On a GPU, an event under one of these names is the loop's own bookkeeping, and not its body.
_LOOPS = CONTAINERS - {"async-start"}


class Stray(NamedTuple):
    """Work on the device that no instruction accounts for."""

    name: str
    is_copy: bool = False
    operation: str = ""  # what the trace calls it, if anything


KernelSource = Instruction | Stray
Joined = list[tuple[Event, KernelSource]]


@dataclass(frozen=True, slots=True)
class Tally:
    """Times are in milliseconds, and add up to the time from the first kernel to the last."""

    times: dict[KernelSource, float]
    launches: Counter[KernelSource]
    idle: float
    names: dict[KernelSource, list[str]]  # of the kernels that a GPU ran for each instruction

    @property
    def total(self) -> float:
        return sum(self.times.values()) + self.idle

    @property
    def busy(self) -> float:
        """Without the gaps, of which a loop's have a source that is never launched."""
        return sum(time for source, time in self.times.items() if source in self.launches)


def join(events: Iterable[Event], program: Program | None) -> Joined:
    """Pairs the events of one execution of a program with its instructions."""
    joined = [(event, _source(event, program)) for event in events]
    # A loop's event spans those of its body. A small one is a single kernel, and has none inside.
    opened: set[KernelSource] = set()
    for source in {source for _, source in joined}:
        while isinstance(source, Instruction) and source.outer:
            opened.add(source := source.outer)
    starts = sorted(event.start for event, _ in joined)

    def holds_others(event: Event, source: KernelSource) -> bool:
        if isinstance(source, Instruction):
            return source in opened
        is_loop = event.run_id is not None and source.operation in _LOOPS
        return is_loop and bisect(starts, event.start) < bisect_left(starts, event.end)

    return [pair for pair in joined if not holds_others(*pair)]


def _source(event: Event, program: Program | None) -> KernelSource:
    # A command buffer is many kernels under one name, which says nothing of their layers.
    if program and event.module in ("", program.name) and not is_command_buffer(event):
        instruction = program.by_name.get(event.hlo_op)
        if instruction and (event.run_id is not None or instruction.opcode not in _LOOPS):
            return instruction
    return _stray(event.name, event.is_copy, event.hlo_op, event.framework_op)


@cache  # so that equal events share one
def _stray(name: str, is_copy: bool, hlo_op: str, framework_op: str) -> Stray:
    return Stray(name, is_copy, hlo_op.partition(".")[0] or framework_op.rpartition(":")[2])


def tally(executions: Sequence[Joined]) -> Tally:
    """Kernels that overlap share each instant equally. Only gaps within an execution are idle."""
    joined = [pair for execution in executions for pair in execution]
    starts = sorted(event.start for event, _ in joined)
    ends = sorted(event.end for event, _ in joined)
    moments = sorted(starts + ends)

    # The time that a kernel would have been given by each moment, had it been running all along.
    # It is no dict, because a trace without steps is one tally of millions of events.
    earned, busy = array("d", [0.0]), 0
    for moment, following in pairwise(moments):
        running = bisect(starts, moment) - bisect(ends, moment)
        earned.append(earned[-1] + ((following - moment) / running if running else 0))
        busy += following - moment if running else 0

    times: dict[KernelSource, float] = {}
    names: dict[KernelSource, list[str]] = {}
    for event, source in joined:
        if event.name != source.name and event.name not in names.setdefault(source, []):
            names[source].append(event.name)
        share = earned[bisect_left(moments, event.end)] - earned[bisect_left(moments, event.start)]
        times[source] = times.get(source, 0.0) + share / 1e9
    spans = [
        (min(event.start for event, _ in execution), max(event.end for event, _ in execution))
        for execution in executions
        if execution
    ]
    idle = covered_ms(spans) - busy / 1e9
    return Tally(times, Counter(source for _, source in joined), idle, names)


def tally_each(steps: Iterable[Sequence[Joined]]) -> list[Tally]:
    """Steps that launched the same kernels share their counts and names, to save memory."""
    tallies: list[Tally] = []
    for each in map(tally, steps):
        last = tallies[-1] if tallies else each
        is_alike = (each.launches.items(), each.names) == (last.launches.items(), last.names)
        tallies.append(
            Tally(each.times, last.launches, each.idle, last.names) if is_alike else each
        )
    return tallies


def covered_ms(intervals: Iterable[tuple[int, int]]) -> float:
    """The length of their union."""
    length, reached = 0, None
    for start, end in sorted(intervals):
        start = start if reached is None else max(start, reached)
        if end > start:
            length, reached = length + end - start, end
    return length / 1e9
