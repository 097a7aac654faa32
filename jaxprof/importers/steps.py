"""Finds the steps of a job in the events of one device."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxprof.attribution.events import Event
from jaxprof.attribution.hlo import Instruction, Program
from jaxprof.attribution.tally import Joined, expected_launches, join, missing_from

# The programs of a step must hold this much of the kernel time for the rest to be left out.
_STEP_SHARE = 0.9


@dataclass(frozen=True)
class Steps:
    steps: list[list[Joined]]  # each is the executions in it
    is_whole_trace: bool  # if so, there is one step, and it holds every event
    incomplete: int  # executions that lack events
    left_out_ms: float = 0.0


def find_steps(events: Sequence[Event], programs: Mapping[int, Program]) -> Steps:
    """A step is one execution of each of the programs that ran equally often, if they dominate."""
    executions: dict[int, list[Joined]] = defaultdict(list)
    for program_id, execution in _executions(events, programs):
        executions[program_id].append(join(execution, programs.get(program_id)))
    strays = [join([event], None) for event in events if event.program_id is None]

    whole = {key: _complete(found, programs.get(key)) for key, found in executions.items()}
    incomplete = sum(len(executions[key]) - len(whole[key]) for key in executions)
    everything = [*(each for found in executions.values() for each in found), *strays]
    time_by_count: Counter[int] = Counter()
    for key, found in executions.items():
        if key in programs:  # Without its HLO, a program's executions cannot be told apart.
            time_by_count[len(whole[key])] += _duration(found)
    count, time = max(time_by_count.items(), key=lambda pair: pair[1], default=(0, 0))
    transfers = _duration([stray for stray in strays if stray[0][0].is_copy])
    if count < 2 or time < _STEP_SHARE * (_duration(everything) - transfers):
        return Steps([everything], True, incomplete)

    repeated = [found for key, found in whole.items() if key in programs and len(found) == count]
    steps = [list(step) for step in zip(*repeated, strict=True)]
    _add_strays(steps, strays)
    kept = sum(map(_duration, steps))
    return Steps(steps, False, incomplete, (_duration(everything) - kept) / 1e9)


def _executions(
    events: Sequence[Event], programs: Mapping[int, Program]
) -> Iterator[tuple[int, list[Event]]]:
    """A CPU numbers its executions. On a GPU, one begins where an instruction comes round again."""
    numbered: dict[tuple[int, int], list[Event]] = defaultdict(list)
    current: dict[int, tuple[list[Event], set[str]]] = {}
    once = {
        key: {each.name for each, times in program.launched() if times == 1}
        for key, program in programs.items()
    }
    previous = None
    for event in events:
        if (key := event.program_id) is None:
            continue
        if event.run_id is not None:
            numbered[key, event.run_id].append(event)
            continue
        # One instruction may launch several kernels in a row.
        if key in current and previous != (key, event.hlo_op) and event.hlo_op in current[key][1]:
            yield key, current.pop(key)[0]
        found, seen = current.setdefault(key, ([], set()))
        found.append(event)
        if event.hlo_op in once.get(key, ()):
            seen.add(event.hlo_op)
        previous = key, event.hlo_op
    yield from ((key, found) for key, (found, _) in current.items())
    yield from ((key, found) for (key, _), found in numbered.items())


def _complete(executions: Sequence[Joined], program: Program | None) -> list[Joined]:
    if program is None:
        return list(executions)
    expected = expected_launches(program)
    regular = {instruction for instruction, times in program.launched() if times}
    launches = [Counter(source for _, source in execution) for execution in executions]
    counts = [
        sum(
            n for source, n in each.items() if isinstance(source, Instruction) and source in regular
        )
        for each in launches
    ]
    # Two executions in a row of a single instruction look like one with twice the kernels.
    most = max(counts) if len(regular) > 1 else 0
    return [
        execution
        for execution, each, count in zip(executions, launches, counts, strict=True)
        if count >= most and not missing_from(each, expected)
    ]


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
