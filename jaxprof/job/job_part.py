"""What one process has measured so far, as it is saved."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import jax

from jaxprof.job.compiles import place_of
from jaxprof.job.ledger import Ledger
from jaxprof.job.stacks import Doing
from jaxprof.job.watcher import Watcher
from jaxprof.results.job import FETCH, PYTHON, UNPLACED, JobPart, Line, Phase, Place

_MOST_LINES = 200
# These wait for the device in C++, where no stack shows it.
_FETCHES = re.compile(r"\b(np|numpy)\.(as)?array\(|\.block_until_ready\(")
_MOSTLY_HIDDEN = 4


def job_part(ledger: Ledger, watcher: Watcher, notes: Sequence[str]) -> JobPart:
    step = watcher.functions.step
    compiles = watcher.compiles.listed()
    lines = _lines(
        ledger, {x.place for x in compiles if step and x.function == step.name and x.place}
    )
    has_steps = step is not None and step.steps.count > 1
    return JobPart(
        round(1000 * ledger.reached_s, 3),
        _phases(ledger, watcher),
        sorted(lines, key=lambda x: -x.idle_ms - x.hidden_ms / 10)[:_MOST_LINES],
        compiles,
        step.steps.result(step.name, ledger.rounds(), ledger.cause_of_step)
        if step and has_steps
        else None,
        {name: [round(1000 * s, 2) for s in own] for name, own in ledger.timeline.items()},
        1000 * ledger.slice_s,
        watcher.device,
        bool(jax.config.values["jax_compilation_cache_dir"]),
        notes=list(notes),
    )


def _phases(ledger: Ledger, watcher: Watcher) -> list[Phase]:
    functions = watcher.functions.by_name.copy()
    called = [name for name, function in functions.items() if function.calls]
    times: dict[str, list[float]] = {name: [0.0, 0.0] for name in (*called, UNPLACED)}
    for moment, time_ms, in_steps_ms in ledger.moments():
        own = times.setdefault(moment.phase, [0.0, 0.0])
        own[:] = own[0] + time_ms, own[1] + in_steps_ms
    return [
        Phase(
            name,
            round(ms, 3),
            round(in_steps, 3),
            functions[name].calls if name in functions else None,
        )
        for name, (ms, in_steps) in sorted(times.items(), key=lambda pair: -pair[1][0])
    ]


def _lines(ledger: Ledger, step_places: Container[Place]) -> Iterator[Line]:
    times: dict[Doing, list[float]] = defaultdict(lambda: [0.0] * 4)
    for moment, time_ms, in_steps_ms in ledger.moments():
        if moment.doing:
            times[moment.doing][moment.is_hidden] += time_ms
            times[moment.doing][2 + moment.is_hidden] += in_steps_ms
    for doing, own in times.items():
        if place := place_of(doing):
            is_in_c = doing.activity == PYTHON and doing.library is None
            waits = is_in_c and own[1] > _MOSTLY_HIDDEN * own[0] and _FETCHES.search(place.text)
            activity = FETCH if waits else doing.activity
            idle, hidden, idle_in_steps, hidden_in_steps = (round(ms, 3) for ms in own)
            yield Line(
                place,
                activity,
                doing.library,
                idle,
                hidden,
                idle_in_steps,
                hidden_in_steps,
                place in step_places,
            )
