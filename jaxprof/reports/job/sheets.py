"""The tables of a job: its wall time, its lines, its compiles and its steps."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.job.compile_origins import origins_sheet, shorten_code
from jaxprof.reports.job.compiles import compile_sheet
from jaxprof.reports.job.findings import job_findings
from jaxprof.reports.job.out_of_memory import failed_part, memory_sheets
from jaxprof.reports.job.serving import serving_sheet
from jaxprof.reports.job.slowdowns import slowdown_sheet
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.reports.tables.layer_sheet import title_of
from jaxprof.results.job import (
    COMPILING,
    EAGER,
    FETCH,
    OWN,
    PUT,
    PYTHON,
    UNPLACED,
    JobPart,
    Phase,
    SourceLine,
    StepGroup,
    Steps,
    shown_part,
)
from jaxprof.results.profile import Profile

_MOST_FUNCTIONS, _MOST_LINES, _MOST_SLOW_STEPS, _MOST_PROCESSES = 8, 8, 6, 16
_NOTABLE_SHARE = 0.01
_ACTIVITIES = {EAGER: "eager operations", FETCH: "fetching a result", PUT: "sending data"}
_SPARKS, _SLOWED_MARK, _SPARK_WIDTH = "▁▂▃▄▅▆▇█", "·", 60


def job_sheets(profile: Profile, draws: bool = True) -> dict[str, Sheet]:
    """The job's tables, by subject. `draws` says whether text may hold a chart."""
    part = shown_part(profile.job)
    sheets = {
        "time": _wall_sheet(profile, part),
        "processes": _process_sheet(profile.job),
        "lines": _line_sheet(part),
        "compiles": compile_sheet(part),
        "origins": None if failed_part(profile) else origins_sheet(part),
        **memory_sheets(profile),
        "serving": serving_sheet(part.serving),
        "slowdowns": slowdown_sheet(profile),
        "steps": _step_sheet(profile, part, draws),
    }
    return {subject: sheet for subject, sheet in sheets.items() if sheet}


def _wall_sheet(profile: Profile, part: JobPart) -> Sheet:
    phases = _merge_minor_functions(part)
    shares = [phase.time_ms / (part.wall_ms or 1) for phase in phases]
    calls = ["-" if phase.calls is None else f"{phase.calls:,}" for phase in phases]
    columns = [
        Column("Where the time went", [phase.name for phase in phases], wraps=True, is_key=True),
        Column("Calls", calls, numeric=True, hide_rank=1),
        Column(
            "Time", [_sampled_time(phase.time_ms, phase.calls) for phase in phases], numeric=True
        ),
        Column("Share", list(map(units.percent, shares)), numeric=True),
    ]
    if part.steps:
        columns.append(
            Column("Per step", [_per_step(part, x.in_steps_ms) for x in phases], numeric=True)
        )
    placed = 1 - part.time_in(UNPLACED) / (part.wall_ms or 1)
    versions = [f"{x} {profile.versions[x]}" for x in ("jax", "jaxprof") if x in profile.versions]
    process = f"process {part.process} of {part.processes}" if part.processes > 1 else ""
    return Sheet(
        columns,
        title=title_of(profile),
        header=[
            [fact for fact in (part.device, process) if fact],
            [*versions, *([f"run {profile.id}"] if profile.id else [])],
        ],
        bars=[share / (max(shares) or 1) for share in shares],
        totals=[("Wall time", f"{units.duration(part.wall_ms)}, {units.percent(placed)} placed")],
        notes=[
            Note(
                "These times are estimated by sampling. While the device runs a function, the "
                "time is counted under that function, whatever Python is doing.",
                is_legend=True,
            )
        ],
    )


def _sampled_time(time_ms: float, calls: int | None) -> str:
    return "too short" if calls and not time_ms else units.duration(time_ms)


def _per_step(part: JobPart, in_steps_ms: float) -> str:
    return units.duration(part.per_step(in_steps_ms)) if in_steps_ms else "-"


def _merge_minor_functions(part: JobPart) -> list[Phase]:
    functions = [phase for phase in part.phases if phase.calls is not None]
    phases = list(part.phases)
    if len(functions) > _MOST_FUNCTIONS:
        minor = functions[_MOST_FUNCTIONS - 1 :]
        rest = Phase(
            name=f"{len(minor)} more functions",
            time_ms=sum(phase.time_ms for phase in minor),
            in_steps_ms=sum(phase.in_steps_ms for phase in minor),
            calls=sum(phase.calls or 0 for phase in minor),
        )
        phases = [*(phase for phase in phases if phase not in minor), rest]
    return sorted(phases, key=lambda phase: (phase.name in (OWN, UNPLACED), -phase.time_ms))


def _process_sheet(parts: Sequence[JobPart]) -> Sheet | None:
    if parts[0].processes < 2:
        return None
    shown = sorted(parts, key=lambda part: -part.idle_in_steps_ms)[:_MOST_PROCESSES]
    shown.sort(key=lambda part: part.process)

    def times(title: str, values: Sequence[float | None]) -> Column:
        return Column(title, list(map(units.duration, values)), numeric=True)

    note = f"The other tables of the job are of process {shown_part(parts).process}"
    note += ", whose device was idle longest in the steps." if len(parts) > 1 else "."
    notes = [Note(note)]
    if (lacking := parts[0].processes - len(parts)) > 0:
        missing = (
            f"The parts of {lacking} of the {parts[0].processes} processes are missing. If they "
            "were saved on other hosts, copy their part-N.json files into this run's folder."
        )
        notes.append(Note(missing))
    return Sheet(
        [
            Column("Process", [str(part.process) for part in shown], numeric=True, is_key=True),
            Column("Host", [part.host or units.UNKNOWN for part in shown], wraps=True),
            times("Wall time", [part.wall_ms for part in shown]),
            times("Compiling", [part.time_in(COMPILING) for part in shown]),
            times("Step", [x.steps.timing.median_ms if x.steps else None for x in shown]),
            times("Idle per step", [part.per_step(part.idle_in_steps_ms) for part in shown]),
        ],
        notes=notes,
    )


def _line_sheet(part: JobPart) -> Sheet | None:
    step_ms = sum(phase.in_steps_ms for phase in part.phases)

    def weight(line: SourceLine) -> float:
        """The line's share of the job or of the steps, whichever is larger."""
        waited_ms = line.hidden_in_steps_ms if line.activity == FETCH else 0.0
        in_steps_ms = line.idle_in_steps_ms + min(waited_ms, part.idle_in_steps_ms)
        return max(line.idle_ms / (part.wall_ms or 1), in_steps_ms / (step_ms or 1))

    notable = [line for line in part.lines if weight(line) >= _NOTABLE_SHARE]
    lines = sorted(sorted(notable, key=weight)[-_MOST_LINES:], key=lambda line: -line.idle_ms)
    if not lines:
        return None
    columns = [
        Column("Line", [line.place.short for line in lines], is_key=True),
        Column("Function", [line.place.function for line in lines], hide_rank=4),
        Column("Code", [shorten_code(line.place.text) for line in lines], hide_rank=3, wraps=True),
        Column("Doing", list(map(_activity_text, lines)), hide_rank=5),
        Column("Device idle", [units.duration(line.idle_ms) for line in lines], numeric=True),
    ]
    if part.steps:
        per_step = [_per_step(part, line.idle_in_steps_ms) for line in lines]
        columns.append(Column("Per step", per_step, numeric=True))
    notes = []
    if any(line.activity == FETCH and line.hidden_ms for line in lines):
        waits = [units.duration(x.hidden_ms) if x.activity == FETCH else "-" for x in lines]
        columns.append(Column("Waits", waits, numeric=True))
        notes.append(
            Note(
                "Waits is the time in which Python waits for the device, and so cannot prepare "
                "the next step."
            )
        )
    return Sheet(columns, notes=notes)


def _activity_text(line: SourceLine) -> str:
    if line.activity == PYTHON:
        return f"Python in {line.library}" if line.library else "Python"
    return _ACTIVITIES.get(line.activity, line.activity)


def _step_sheet(profile: Profile, part: JobPart, draws: bool) -> Sheet:
    steps = part.steps
    slow = sorted(part.lone_slow_steps(), key=lambda step: -step.time_ms)
    shown = sorted(slow[:_MOST_SLOW_STEPS], key=lambda step: step.number)
    usual_ms = steps.timing.median_ms if steps and steps.timing.median_ms else 1
    columns = [
        Column("Slow step", [f"{step.number:,}" for step in shown], numeric=True),
        Column("Time", [units.duration(step.time_ms) for step in shown], numeric=True),
        Column(
            "Times the median",
            [units.number(step.time_ms / usual_ms) for step in shown],
            numeric=True,
        ),
        Column("Mostly in", [step.cause or units.UNKNOWN for step in shown], wraps=True),
    ]
    notes = [f"These are the {len(shown)} slowest steps."] if len(slow) > len(shown) else []
    if steps:
        notes += _notes_on_steps(steps)
    notes += dict.fromkeys(note for each in profile.job for note in each.notes)
    return Sheet(
        columns if shown else [],
        totals=list(_step_totals(part, draws)),
        findings=job_findings(profile),
        notes=list(map(Note, notes)),
    )


def _step_totals(part: JobPart, draws: bool) -> Iterator[tuple[str, str]]:
    if not (steps := part.steps):
        yield "Steps", "no function ran twice"
        return
    timing = steps.timing
    yield "Steps", f"{plural(steps.count, 'call')} of {steps.function}"
    facts = [f"median {units.duration(timing.median_ms)}"]
    if timing.spread is not None:
        facts.append(f"spread {units.percent(timing.spread, 0)}")
        facts.append(f"p90 {units.duration(timing.p90_ms)}")
    yield (
        "Step time",
        ", ".join(facts) + ("" if steps.slow or part.slowdowns else "; none was slow"),
    )
    if steps.slowed:
        yield "Slowed by jaxprof", _slowed_text(steps, part.steps_before)
    if capture := part.capture:
        numbers = f"steps {capture.first_step:,} to {part.steps_before + steps.count:,}"
        yield "Window", f"{numbers}, {units.duration(capture.at_ms)} into job {capture.job}"
    elif steps.groups and steps.groups[0].count == 1:
        yield "First step", units.duration(steps.groups[0].total_ms)
    if draws and len(steps.groups) > 2 and timing.median_ms:
        line = _sparkline(steps, timing.median_ms)
        yield (
            "Through the window" if part.capture else "Through the job",
            line + (f"  ({_SLOWED_MARK} jaxprof)" if _SLOWED_MARK in line else ""),
        )


def _slowed_text(steps: Steps, steps_before: int) -> str:
    """The numbers are known while each step is a group."""
    text = f"{plural(steps.slowed, 'step')}, to trace and to name layers"
    if len(steps.groups) < steps.count:
        return text
    spans, done = [], steps_before
    for is_slowed, same in itertools.groupby(steps.groups, key=lambda group: group.is_slowed):
        first, done = done + 1, done + len(list(same))
        if is_slowed:
            spans.append(f"{first:,}" if first == done else f"{first:,} to {done:,}")
    return f"{text}: {first_few(spans)}"


def _sparkline(steps: Steps, median_ms: float) -> str:
    """Each mark has the mean of its steps, without jaxprof's. The median is a quarter as high."""
    groups = steps.groups[1:]
    size = math.ceil(len(groups) / _SPARK_WIDTH)
    marks = [groups[at : at + size] for at in range(0, len(groups), size)]

    def draw(own: list[StepGroup]) -> str:
        if not (own := [group for group in own if not group.is_slowed]):
            return _SLOWED_MARK
        mean_ms = sum(x.total_ms for x in own) / (sum(x.count for x in own) or 1)
        return _SPARKS[max(min(round(2 * mean_ms / median_ms), len(_SPARKS)) - 1, 0)]

    return "".join(map(draw, marks))


def _notes_on_steps(steps: Steps) -> Iterator[str]:
    if steps.only_traced:
        yield (
            "Few untraced steps ran, so the step time comes from traced steps, which can be slower."
        )
    if steps.shared > steps.count / 2:
        yield (
            f"The end of most calls of {steps.function} was not observed, as happens when calls "
            "are very short or donate all their results. Consecutive steps are given their "
            "average time."
        )
