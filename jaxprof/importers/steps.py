"""Sorts the events of one device by program, and into that program's calls."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import HloProgram
from jaxprof.attribution.losses import Expectation, most_complete_calls
from jaxprof.attribution.tally import JoinedEvents, join, span_of

# Each of these is one kernel or one copy, where a library call may launch several in a row.
_ONE_LAUNCH = ("fusion", "copy")


@dataclass(frozen=True)
class TracedSteps:
    """Each step is one call. Where calls cannot be told apart, one step holds every event."""

    steps: dict[int, list[JoinedEvents]]  # by the call's number, without the calls that lack events
    calls: int | None  # None if calls cannot be told apart
    incomplete: int = 0

    def events(self) -> Iterator[KernelEvent]:
        return (event for step in self.steps.values() for each in step for event, _ in each)


def find_steps(
    events: Sequence[KernelEvent], programs: Mapping[int, HloProgram]
) -> dict[int | None, TracedSteps]:
    """The steps of each program, by its ID. The key None has what ran outside every call."""
    executions: dict[int, list[JoinedEvents]] = defaultdict(list)
    for program_id, execution in _executions(events, programs):
        executions[program_id].append(join(execution, programs.get(program_id)))
    found: dict[int | None, TracedSteps] = {
        key: _steps_of(own, programs.get(key)) for key, own in executions.items()
    }
    steps = [step for each in found.values() if each.calls for step in each.steps.values()]
    strays = [join([event], None) for event in events if event.program_id is None]
    if outside := _add_strays_to_steps(steps, strays):
        found[None] = TracedSteps({0: outside}, None)
    return found


def _steps_of(executions: list[JoinedEvents], program: HloProgram | None) -> TracedSteps:
    executions.sort(key=lambda execution: execution[0][0].launched)
    first = executions[0][0][0]
    whole: Sequence[int] = []
    incomplete = 0
    if program:  # Without its HLO, nothing shows where a call ends, or that it is whole.
        expected = Expectation(program, has_light_work=not first.device.startswith("tpu"))
        calls = [expected.counts_of(Counter(source for _, source in each)) for each in executions]
        # In a GPU's xplane, calls in a row of a lone library call look like one with more kernels.
        is_lone = len(expected.regular) == 1 and first.run_id is None
        places = range(len(calls)) if is_lone else most_complete_calls(calls)
        whole = [place for place in places if not calls[place].missing]
        incomplete, lengths = len(executions) - len(whole), set(map(len, executions))
        if is_lone and max(lengths) > 1:
            is_regular = len(lengths) == 1 and len(executions) > 1
            if not is_regular or any(map(_repeats_itself, executions)):
                whole = []
    if whole:
        return TracedSteps(
            {place: [executions[place]] for place in whole}, len(executions), incomplete
        )
    return TracedSteps(
        {0: [part for each in executions for part in _split_lone_call(each)]}, None, incomplete
    )


def _repeats_itself(execution: JoinedEvents) -> bool:
    """Whether the kernels are one sequence several times over, as calls in a row would be."""
    names = [event.name for event, _ in execution]
    periods = (size for size in range(1, len(names) // 2 + 1) if len(names) % size == 0)
    return any(names[size:] == names[:-size] for size in periods)


def _split_lone_call(execution: JoinedEvents) -> list[JoinedEvents]:
    """A lone library call's kernels may be several executions, whose gaps are not idle time."""
    is_lone = len({source for _, source in execution}) == 1
    return [[pair] for pair in execution] if is_lone else [execution]


def _executions(
    events: Sequence[KernelEvent], programs: Mapping[int, HloProgram]
) -> Iterator[tuple[int, list[KernelEvent]]]:
    """Splits the events into executions. Without run IDs, a repeated instruction starts one."""
    numbered: dict[tuple[int, int], list[KernelEvent]] = defaultdict(list)
    current: dict[int, tuple[list[KernelEvent], set[str]]] = {}
    once = {
        key: {each.name: each.opcode for each, times in program.launched() if times == 1}
        for key, program in programs.items()
    }
    previous = None
    for event in events:
        if (key := event.program_id) is None:
            continue
        if event.run_id is not None:
            numbered[key, event.run_id].append(event)
            continue
        opcode = once.get(key, {}).get(event.hlo_op)
        goes_on = previous == (key, event.hlo_op) and opcode not in _ONE_LAUNCH
        if key in current and event.hlo_op in current[key][1] and not goes_on:
            yield key, current.pop(key)[0]
        found, seen = current.setdefault(key, ([], set()))
        found.append(event)
        if event.hlo_op in once.get(key, ()):
            seen.add(event.hlo_op)
        previous = key, event.hlo_op
    yield from ((key, found) for key, (found, _) in current.items())
    yield from ((key, found) for (key, _), found in numbered.items())


def _add_strays_to_steps(
    steps: Sequence[list[JoinedEvents]], strays: Sequence[JoinedEvents]
) -> list[JoinedEvents]:
    """Adds each stray copy to the step during which it ran, and gives the strays that are left."""
    ordered = sorted(((span_of(step[0]), step) for step in steps), key=lambda pair: pair[0])
    starts, outside = [span[0] for span, _ in ordered], list[JoinedEvents]()
    for stray in strays:
        start = stray[0][0].start
        at = bisect.bisect(starts, start) - 1
        if at >= 0 and start <= ordered[at][0][1]:
            ordered[at][1].append(stray)
        else:
            outside.append(stray)
    return outside
