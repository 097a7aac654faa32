"""Tells the gaps inside a loop or a cond, which are its overhead, from the model's idle time."""

from dataclasses import replace

from jaxprof.attribution.hlo import HloProgram, Instruction
from jaxprof.attribution.tally import JoinedEvents, KernelSource, Stray, Tally


class Gaps:
    """Gives each loop and cond of a program a source that stands for its gaps."""

    def __init__(self, program: HloProgram) -> None:
        flows = [each for each in program.by_name.values() if each.is_control_flow]
        self._sources = {flow: Stray(flow.name, operation="gaps") for flow in flows}
        self.flow_of: dict[KernelSource, Instruction] = {v: k for k, v in self._sources.items()}
        self._between: dict[tuple[KernelSource, KernelSource], Stray | None] = {}

    def split(self, counted: Tally, call: JoinedEvents) -> Tally:
        """Moves the gaps inside each loop and cond from the idle time to that loop's source."""
        if not (self._sources and call):
            return counted
        times, idle = dict(counted.times), counted.idle
        ordered = sorted(call, key=lambda pair: pair[0].start)
        reached, last = ordered[0][0].end, ordered[0][1]
        for event, source in ordered:
            if event.start > reached and (inside := self._source_between(last, source)):
                gap_ms = (event.start - reached) / 1e9
                times[inside], idle = times.get(inside, 0.0) + gap_ms, idle - gap_ms
            if event.end > reached:
                reached, last = event.end, source
        return replace(counted, times=times, idle=max(idle, 0.0))

    def _source_between(self, one: KernelSource, other: KernelSource) -> Stray | None:
        if (one, other) not in self._between:
            first, second = (
                list(each.outwards())[1:] if isinstance(each, Instruction) else []
                for each in (one, other)
            )
            around = (self._sources.get(flow) for flow in first if flow in second)
            self._between[one, other] = next(filter(None, around), None)
        return self._between[one, other]
