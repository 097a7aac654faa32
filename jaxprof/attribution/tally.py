"""Adds up the events of one call of a model, so that each instant counts once."""

from array import array
from bisect import bisect, bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from jaxprof.attribution.command_buffers import is_command_buffer
from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import CONTAINERS, ENDINGS, HloProgram, Instruction

# On a GPU, an event under one of these names is the loop's own bookkeeping, and not its body.
_LOOPS = CONTAINERS - {"async-start"}


class Stray(NamedTuple):
    """Work on the device that no instruction accounts for."""

    name: str
    is_copy: bool = False
    operation: str = ""  # what the trace calls it, if anything


KernelSource = Instruction | Stray
JoinedEvents = list[tuple[KernelEvent, KernelSource]]


def collective_in(source: KernelSource) -> Instruction | None:
    return source.collective if isinstance(source, Instruction) else None


class Exchange(NamedTuple):
    """All that one collective took in a call, whether or not compute hid it."""

    time_ms: float
    messages: int
    wait_ms: float | None = None  # for the slowest device
    each_ms: Sequence[float] = ()

    def scaled_by(self, factor: float) -> "Exchange":
        wait_ms = None if self.wait_ms is None else factor * self.wait_ms
        return Exchange(factor * self.time_ms, self.messages, wait_ms)


@dataclass(frozen=True, slots=True)
class Tally:
    """Times are in milliseconds, and add up to the time from the first kernel to the last."""

    times: dict[KernelSource, float]
    launches: Counter[KernelSource]
    idle: float
    names: dict[KernelSource, list[str]]  # of the kernels that a GPU ran for each instruction
    exchanges: dict[KernelSource, Exchange] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return sum(self.times.values()) + self.idle

    @property
    def busy(self) -> float:
        """The time in kernels. A loop's gaps do not count: their source is never launched."""
        return sum(time for source, time in self.times.items() if source in self.launches)


def join(events: Iterable[KernelEvent], program: HloProgram | None) -> JoinedEvents:
    """Pairs the events of one execution of a program with its instructions."""
    joined = [(event, _source(event, program)) for event in events]
    # A loop's event spans its body's events. A small loop is one kernel, with no events inside.
    opened: set[KernelSource] = set()
    for source in {source for _, source in joined}:
        while isinstance(source, Instruction) and source.outer:
            source = source.outer
            opened.add(source)
    starts = sorted(event.start for event, _ in joined)

    def holds_others(event: KernelEvent, source: KernelSource) -> bool:
        if isinstance(source, Instruction):
            return source in opened
        is_loop = event.run_id is not None and source.operation in _LOOPS
        return is_loop and bisect(starts, event.start) < bisect_left(starts, event.end)

    return [pair for pair in joined if not holds_others(*pair)]


def _source(event: KernelEvent, program: HloProgram | None) -> KernelSource:
    # A command buffer is many kernels under one name, which says nothing of their layers.
    if program and event.module in ("", program.name) and not is_command_buffer(event):
        instruction = program.by_name.get(event.hlo_op)
        if instruction and instruction.outer and instruction.outer.opcode == "fusion":
            instruction = instruction.outer  # A library call lends its name to a fusion around it.
        if instruction and instruction.communicator:
            event.is_ending = instruction.opcode in ENDINGS
            return instruction.communicator
        if instruction and (event.run_id is not None or instruction.opcode not in _LOOPS):
            return instruction
    return _stray(event.name, event.is_copy, event.hlo_op, event.framework_op)


@cache  # so that equal events share one object
def _stray(name: str, is_copy: bool, hlo_op: str, framework_op: str) -> Stray:
    return Stray(name, is_copy, hlo_op.partition(".")[0] or framework_op.rpartition(":")[2])


def tally(executions: Sequence[JoinedEvents]) -> Tally:
    """Adds up the executions' time by source.

    Kernels that overlap share each instant equally, but a collective has only the instants in which
    nothing computes. Only gaps within an execution are idle.
    """
    joined = [pair for execution in executions for pair in execution]
    starts = sorted(event.start for event, _ in joined)
    ends = sorted(event.end for event, _ in joined)
    moments = sorted(starts + ends)
    sent = [event for event, source in joined if collective_in(source)]
    sent_starts, sent_ends = sorted(x.start for x in sent), sorted(x.end for x in sent)

    # The time that a kernel would have been given by each moment, had it been running all along.
    # These are arrays, since a trace without steps is one tally of millions of events.
    earned, exposed, busy = array("d", [0.0]), array("d", [0.0]), 0
    for moment, following in pairwise(moments):
        running = bisect(starts, moment) - bisect(ends, moment)
        if running:
            busy += following - moment
        if sent:
            sending = bisect(sent_starts, moment) - bisect(sent_ends, moment)
            running -= sending
            is_exposed = sending and not running
            exposed.append(exposed[-1] + ((following - moment) / sending if is_exposed else 0))
        earned.append(earned[-1] + ((following - moment) / running if running else 0))

    times: dict[KernelSource, float] = {}
    names: dict[KernelSource, list[str]] = {}
    for event, source in joined:
        if (
            event.name != source.name
            and not event.is_ending
            and event.name not in names.setdefault(source, [])
        ):
            names[source].append(event.name)
        own = exposed if sent and collective_in(source) else earned
        share = own[bisect_left(moments, event.end)] - own[bisect_left(moments, event.start)]
        times[source] = times.get(source, 0.0) + share / 1e9
    idle = covered_ms(span_of(execution) for execution in executions if execution) - busy / 1e9
    launches = Counter(source for event, source in joined if not event.is_ending)
    exchanges = _exchanges(executions) if sent else {}
    return Tally(times=times, launches=launches, idle=idle, names=names, exchanges=exchanges)


def span_of(execution: JoinedEvents) -> tuple[int, int]:
    start, end = min(x.start for x, _ in execution), max(x.end for x, _ in execution)
    first, last = execution[0][0].execution or (start, end)
    return min(start, first), max(end, last)


def _exchanges(executions: Sequence[JoinedEvents]) -> dict[KernelSource, Exchange]:
    runs: dict[KernelSource, list[tuple[int, int]]] = {}
    for execution in executions:
        previous = None
        for event, source in execution:
            if collective_in(source):
                own = runs.setdefault(source, [])
                # On a GPU, a collective may launch several kernels in a row.
                goes_on = event.is_ending or (event.run_id is None and source is previous)
                start, end = own.pop() if own and goes_on else (event.start, event.end)
                own.append((min(start, event.start), max(end, event.end)))
            previous = source
    lengths = {source: [(b - a) / 1e9 for a, b in own] for source, own in runs.items()}
    return {source: Exchange(sum(own), len(own), each_ms=own) for source, own in lengths.items()}


def tally_each(steps: Iterable[Sequence[JoinedEvents]]) -> list[Tally]:
    """A tally of each step. To save memory, like steps share their counts and names."""
    tallies: list[Tally] = []
    for each in map(tally, steps):
        last = tallies[-1] if tallies else each
        is_alike = (each.launches.items(), each.names) == (last.launches.items(), last.names)
        tallies.append(
            replace(each, launches=last.launches, names=last.names) if is_alike else each
        )
    return tallies


def covered_ms(intervals: Iterable[tuple[int, int]]) -> float:
    """The length of the union of these intervals, which are in picoseconds."""
    length, reached = 0, None
    for start, end in sorted(intervals):
        start = start if reached is None else max(start, reached)
        if end > start:
            length, reached = length + end - start, end
    return length / 1e9


def mean_exchanges(calls: Sequence[Tally]) -> dict[KernelSource, Exchange]:
    found: dict[KernelSource, list[Exchange]] = {}
    for call in calls:
        for source, exchange in call.exchanges.items():
            found.setdefault(source, []).append(exchange)
    means = {}
    for source, same in found.items():
        time_ms = sum(each.time_ms for each in same) / len(calls)
        known = [each for each in same if each.wait_ms is not None]
        waiting = sum(x.wait_ms or 0 for x in known) / (sum(x.time_ms for x in known) or 1)
        messages = max(each.messages for each in same)
        means[source] = Exchange(time_ms, messages, waiting * time_ms if known else None)
    return means
