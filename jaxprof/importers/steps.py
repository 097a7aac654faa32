"""Finds the steps of a job in the events of one device."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxprof.attribution.events import Event
from jaxprof.attribution.hlo import Program
from jaxprof.attribution.losses import Expectation, fullest
from jaxprof.attribution.tally import Joined, join

# The programs of a step should hold nearly all of the kernel time, and must hold most of it.
_STEP_SHARES = (0.99, 0.9)


@dataclass(frozen=True)
class Steps:
    steps: list[list[Joined]]  # each is the executions in it
    is_whole_trace: bool  # if so, there is one step, and it holds every event
    incomplete: int  # executions that lack events
    left_out_ms: float = 0.0


def find_steps(events: Sequence[Event], programs: Mapping[int, Program]) -> Steps:
    """A step is the shortest pattern of executions that repeats, if there is one."""
    executions: dict[int, list[Joined]] = defaultdict(list)
    for program_id, execution in _executions(events, programs):
        executions[program_id].append(join(execution, programs.get(program_id)))
    strays = [join([event], None) for event in events if event.program_id is None]
    everything = [*(each for found in executions.values() for each in found), *strays]

    # Without its HLO, a program's executions cannot be told apart.
    known = {key: found for key, found in executions.items() if key in programs}
    whole = {key: _complete(found, programs[key]) for key, found in known.items()}
    incomplete = sum(len(known[key]) - len(whole[key]) for key in known)
    times = {key: _duration(found) for key, found in known.items()}
    kernel_time = _duration(everything) - _duration([s for s in strays if s[0][0].is_copy])

    counts = sorted({len(found) for found in whole.values() if len(found) > 1}, reverse=True)
    for share, count in itertools.product(_STEP_SHARES, counts):
        repeated = [key for key, found in whole.items() if found and len(found) % count == 0]
        if sum(times[key] for key in repeated) >= share * kernel_time and (
            steps := _in_turn([whole[key] for key in repeated], count)
        ):
            _add_strays(steps, strays)
            left_out = _duration(everything) - sum(map(_duration, steps))
            return Steps(steps, False, incomplete, left_out / 1e9)
    return Steps([[part for each in everything for part in _apart(each)]], True, incomplete)


def _in_turn(programs: Sequence[Sequence[Joined]], count: int) -> list[list[Joined]] | None:
    """Deals the executions out to `count` steps. None if one step would begin inside another."""
    steps: list[list[Joined]] = [[] for _ in range(count)]
    for executions in programs:
        for place, execution in enumerate(executions):
            steps[place * count // len(executions)].append(execution)
    starts = [[execution[0][0].launched for execution in step] for step in steps]
    return steps if all(max(a) <= min(b) for a, b in itertools.pairwise(starts)) else None


def _apart(execution: Joined) -> list[Joined]:
    """The kernels of a lone library call may be several executions, so their gaps are not idle."""
    is_lone = len({source for _, source in execution}) == 1
    return [[pair] for pair in execution] if is_lone else [execution]


def _executions(
    events: Sequence[Event], programs: Mapping[int, Program]
) -> Iterator[tuple[int, list[Event]]]:
    """A CPU numbers its executions. On a GPU, one begins where an instruction comes round again."""
    numbered: dict[tuple[int, int], list[Event]] = defaultdict(list)
    current: dict[int, tuple[list[Event], set[str]]] = {}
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
        # A fusion is one kernel, but a library call may launch several in a row.
        goes_on = (
            previous == (key, event.hlo_op) and once.get(key, {}).get(event.hlo_op) != "fusion"
        )
        if key in current and event.hlo_op in current[key][1] and not goes_on:
            yield key, current.pop(key)[0]
        found, seen = current.setdefault(key, ([], set()))
        found.append(event)
        if event.hlo_op in once.get(key, ()):
            seen.add(event.hlo_op)
        previous = key, event.hlo_op
    yield from ((key, found) for key, (found, _) in current.items())
    yield from ((key, found) for (key, _), found in numbered.items())


def _complete(executions: Sequence[Joined], program: Program) -> list[Joined]:
    expected = Expectation(program)
    calls = [expected.counts_of(Counter(source for _, source in each)) for each in executions]
    # Two executions in a row of a lone library call look like one with twice the kernels.
    places = fullest(calls) if len(expected.regular) > 1 else range(len(calls))
    return [executions[place] for place in places if not calls[place].missing]


def _add_strays(steps: Sequence[list[Joined]], strays: Sequence[Joined]) -> None:
    """A copy that runs during a step belongs to it."""
    waiting = sorted(strays, key=lambda stray: -stray[0][0].start)
    for step in steps:
        events = [event for execution in step for event, _ in execution]
        start, end = min(event.start for event in events), max(event.end for event in events)
        while waiting and waiting[-1][0][0].start <= end:
            if (stray := waiting.pop())[0][0].start >= start:
                step.append(stray)


def _duration(executions: Sequence[Joined]) -> int:
    return sum(event.end - event.start for execution in executions for event, _ in execution)
