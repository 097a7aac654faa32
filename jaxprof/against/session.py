"""Measures pairs of processes until the verdict is settled, or the time is up."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxprof.against.pair import in_short_turns, one_after_the_other, sharing_of
from jaxprof.against.settling import unsettled
from jaxprof.against.side import Side, TimeIsUp
from jaxprof.analysis.views import View
from jaxprof.backends.protocol import Progress, Sharing
from jaxprof.comparing.comparison import Comparison, compare_runs
from jaxprof.comparing.evidence import TURNS_SETTING
from jaxprof.comparing.gate import Gate
from jaxprof.errors import JaxprofError, OutOfMemory, RequestError
from jaxprof.results.pooling import is_same_model, pool_cases
from jaxprof.results.profile import Case, Profile
from jaxprof.results.sampling import USUAL_ROUNDS
from jaxprof.results.store import id_for_now
from jaxprof.runner.new_run import finish_case

_NO_ROOM = "This device allows only one process at a time"
_ALONE_ONCE = "The Alone times are from the first pair of processes only."


@dataclass(frozen=True)
class Goal:
    """When there are enough pairs."""

    gate: Gate
    view: View
    fewest_pairs: int
    seconds: float


@dataclass(frozen=True)
class Pair:
    """What two processes measured."""

    base: Profile  # the revision's
    new: Profile
    why_long_turns: str | None = None  # a clause, if each turn was a whole process


def measure_pairs(
    sides: Sequence[Side],
    goal: Goal,
    folder: Path,
    send: Callable[[Pair], None],
    progress: Progress,
) -> None:
    """Raises TimeIsUp if the time ends a pair. `folder` is for temporary files."""
    deadline = time.monotonic() + goal.seconds
    device, pairs = _Device(sharing_of(sides[0].request, folder), folder, deadline), list[Pair]()
    while True:
        used = 1 - (deadline - time.monotonic()) / goal.seconds
        progress(f"Measuring pair {len(pairs) + 1}", min(max(1 - 1 / (len(pairs) + 1), used), 1))
        order = -1 if len(pairs) % 2 else 1
        base, new = device.measure(sides[::order])[::order]
        _check_same_inputs(base, new, sides)
        pairs.append(Pair(base, new, device.why_long_turns))
        send(pairs[-1])
        runs = pooled_runs(pairs, [side.name for side in sides])
        if len(pairs) == 1:
            sides = _for_later_pairs(sides, runs, goal.view)
        has_enough = len(pairs) >= goal.fewest_pairs
        if has_enough and not any(unsettled(compare_runs(runs, goal.gate, view=goal.view))):
            return


class _Device:
    """Measures pairs in short turns, until two processes turn out not to fit."""

    def __init__(self, sharing: Sharing | None, folder: Path, deadline: float) -> None:
        self._sharing, self._folder, self._deadline = sharing, folder, deadline
        self.why_long_turns = None if sharing else _NO_ROOM

    def measure(self, sides: Sequence[Side]) -> list[Profile]:
        if self._sharing and not self.why_long_turns:
            try:
                runs = in_short_turns(sides, self._sharing, self._folder, self._deadline)
                if not (trouble := _trouble_in(runs)):
                    return runs
            except OutOfMemory:
                trouble = "ran out of memory"
            except JaxprofError as error:
                # On a full GPU, a library may just fail to start. A real fault will come again.
                if isinstance(error, TimeIsUp) or not self._sharing.loads_in_turn:
                    raise
                trouble = "failed"
            self.why_long_turns = f"One version {trouble} while the other was loaded"
        return one_after_the_other(sides, self._folder, self._deadline)


def _trouble_in(runs: Sequence[Profile]) -> str | None:
    if any(case.out_of_memory for run in runs for case in run.cases):
        return "ran out of memory"
    # JAX takes the CPU if a GPU admits only one process.
    first, second = ([case.device for case in run.cases] for run in runs)
    return None if first == second else "got another device"


def _for_later_pairs(sides: Sequence[Side], runs: Sequence[Profile], view: View) -> list[Side]:
    """Later pairs leave out what no verdict rests on: power, and mostly the times alone."""
    measuring = replace(sides[0].request.measuring, energy=False)
    if measuring.alone and not any(case.out_of_memory for run in runs for case in run.cases):
        comparison = compare_runs(runs, Gate(), view=view)
        measuring = replace(measuring, alone=_judges_times_alone(comparison))
    # A run goes on until it is steady by itself, but here another pair tells more than more rounds.
    if measuring.runs is None and len(runs[0].cases) == 1:
        usual = runs[0].cases[0].whole_model.bursts[:USUAL_ROUNDS]
        measuring = replace(measuring, runs=sum(len(each.samples_ms) for each in usual) or None)
    return [replace(side, request=replace(side.request, measuring=measuring)) for side in sides]


def _judges_times_alone(comparison: Comparison) -> bool:
    has_parts = any(row.part_of and row.changes[0].matters for row in comparison.rows)
    return has_parts or not all(all(table.in_model) for table in comparison.tables)


def _check_same_inputs(base: Profile, new: Profile, sides: Sequence[Side]) -> None:
    for before, after in zip(base.cases, new.cases, strict=False):
        if before.is_built and after.is_built and before.inputs != after.inputs:
            raise RequestError(
                f"The inputs differ: {', '.join(before.inputs)} in {sides[0].name}, and "
                f"{', '.join(after.inputs)} in {sides[1].name}.",
                "Give both the same, with --input, --batch or --size.",
            )


def pooled_runs(pairs: Sequence[Pair], names: Sequence[str]) -> list[Profile]:
    """The revision's run and the working tree's."""
    length = "process" if any(pair.why_long_turns for pair in pairs) else "short"
    settings = {TURNS_SETTING: id_for_now(), "turn_length": length}
    sides = [pair.base for pair in pairs], [pair.new for pair in pairs]
    return [_pooled(runs, name, settings) for runs, name in zip(sides, names, strict=True)]


def _pooled(runs: Sequence[Profile], name: str, settings: dict[str, str]) -> Profile:
    cases = [_pooled_case(same, name) for same in zip(*(run.cases for run in runs), strict=True)]
    return replace(runs[0], cases=cases, settings=runs[0].settings | settings | {"revision": name})


def _pooled_case(cases: Sequence[Case], name: str) -> Case:
    if too_large := next((case for case in cases if case.out_of_memory), None):
        return too_large
    if not all(is_same_model(cases[0], case) for case in cases):
        raise RequestError(
            f"In {name}, the model had different layers when it was built in another process.",
            "Make the model's structure deterministic.",
        )
    case = finish_case(pool_cases(cases), None)
    if cases[0].has_alone and not cases[-1].has_alone:
        return replace(case, notes=[*case.notes, _ALONE_ONCE])
    return case
