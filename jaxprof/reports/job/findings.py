"""What to change in a job, each with the time that it would save."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxprof.analysis.fixes import with_fixes
from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.job.commands import masked_words_hint, program_option, tune_command
from jaxprof.reports.job.compile_origins import describe_loop
from jaxprof.reports.job.compiles import add_up_compiles, cause_of
from jaxprof.reports.job.out_of_memory import failed_part, memory_findings
from jaxprof.reports.job.serving import eager_prefill_advice, steps_are_requests
from jaxprof.reports.job.slowdowns import trend_findings
from jaxprof.results.job import (
    ANEW,
    DTYPE,
    EAGER,
    FETCH,
    NEW_BODY,
    PUT,
    PYTHON,
    SHAPE,
    SHARDING,
    STATIC,
    STRUCTURE,
    Compile,
    JobPart,
    Outcome,
    SourceLine,
    SourceLocation,
    UnrolledLoop,
    shown_part,
)
from jaxprof.results.profile import Profile
from jaxprof.results.serving import PREFILL

_MOST_FINDINGS = 3
# The least share of the wall time for a one-off cost, and of a step for a cost in every step.
_NOTABLE_ONCE, _NOTABLE_IN_STEPS = 0.01, 0.05
_NOTABLE_COMPILING, _NOTABLE_LAYER = 0.10, 0.25
_WORTH_TUNING = 0.5  # of the steps' time, for a function that no rule fits
_MANY_COMPILES, _MANY_COMPILES_SHARE = 100, 0.25
_NOTABLE_LOOP = 0.3  # of a program's operations
_INTERRUPTS = ("KeyboardInterrupt", "SystemExit")
_STEPS_OF_COMPILES = 5
_CACHED_FROM_MS = 1000  # By default JAX keeps no quicker compile.
# Packages in which the main thread waits for a loader that already runs ahead.
_LOADERS = ("queue", "threading", "multiprocessing", "concurrent")
_WORKERS = "Make it faster, or give it more workers."
_FIXES = {
    SHAPE: "Pad it to one shape, or drop a last batch that is smaller.",
    DTYPE: "Give it one dtype from the first call on, as with jnp.asarray(x, dtype).",
    SHARDING: "Place it with jax.device_put before the first call, with the sharding that later "
    "calls use.",
    STATIC: "If it is a number, pass it as an array. If it is an object, reuse one.",
    STRUCTURE: "Give it one pytree structure from the first call on.",
    ANEW: "Call jit once, outside the loop, and pass what changes as an argument.",
    NEW_BODY: "Wrap the enclosing function in jax.jit once, outside the loop, and pass what "
    "changes as an argument.",
}
_PREFETCH = "Make it faster, or prefetch in a thread or in worker processes."
_LINE_FIXES = {
    EAGER: "Move them into the jitted step, or do them with NumPy.",
    FETCH: "Fetch results less often, and together, with jax.device_get.",
    PUT: "Send the next batch while this step runs.",
}


class _Saving(NamedTuple):
    time_ms: float
    text: str


def job_findings(profile: Profile) -> list[str]:
    """Faults come before what any job could gain."""
    part, failed = shown_part(profile.job), failed_part(profile)
    memory, trends = list(memory_findings(profile)), list(trend_findings(profile))
    if failed and any(each.outcome is Outcome.ENDED for each in failed.failed_allocations):
        return [*memory, *trends]  # Nothing else matters until the job runs.
    faults = sorted(
        [
            *_recompiles(part),
            *_unrolled_loops(part),
            *([] if steps_are_requests(part) else [*_idle_lines(part), *_blocking_fetch(part)]),
            *_eager_prefill(part),
            *_eager_work(part),
        ],
        reverse=True,
    )
    gains = sorted([*_heaviest_layer(profile, part), *_missing_cache(part)], reverse=True)
    if failed:  # Such a job is not made faster before it fits.
        texts = [each.text for each in faults[:_MOST_FINDINGS]]
        return [*memory, *_unfinished_compiles(part), *trends, *texts]
    savings = [saving.text for saving in (*faults, *gains)[:_MOST_FINDINGS]]
    return [*_unfinished_compiles(part), *trends, *savings, *_tuning(profile, part)]


def _unfinished_compiles(part: JobPart) -> Iterator[str]:
    for each in part.compiles:
        if each.unfinished and each.stopped_by in (None, *_INTERRUPTS):
            where = f", called at {each.place.short}," if each.place else ""
            end = f"{each.stopped_by} came" if each.stopped_by else "the run ended"
            time = units.duration(each.time_ms)
            yield f"{each.function}{where} was still {each.unfinished} when {end}, after {time}."


def _unrolled_loops(part: JobPart) -> Iterator[_Saving]:
    """Each loop's part of the compiles that unrolled it, by its count of operations."""
    found: dict[tuple[SourceLocation, ...], list[tuple[float, Compile, UnrolledLoop]]] = {}
    for each in part.compiles:
        if each.origins and each.origins.loops:
            loop = each.origins.loops[0]
            if (share := loop.avoidable_operations / each.origins.operations) >= _NOTABLE_LOOP:
                found.setdefault(tuple(loop.places), []).append((share * each.time_ms, each, loop))
    for uses in found.values():
        time_ms = sum(time_ms for time_ms, *_ in uses)
        _, worst, loop = max(uses, key=lambda use: use[0])
        if worst.origins and time_ms >= _NOTABLE_COMPILING * part.wall_ms:
            share = loop.operations / worst.origins.operations
            yield _Saving(
                time_ms,
                f"{describe_loop(loop)} in {worst.function}, which makes {units.percent(share, 0)} "
                "of the operations that XLA compiles. Use jax.lax.scan, whose body is compiled "
                "once; for layers, scan over their stacked weights. "
                + _saving_text(time_ms, part, "about "),
            )


def _saving_text(time_ms: float, part: JobPart, limit: str = "up to ") -> str:
    share = units.percent(time_ms / (part.wall_ms or 1), 0)
    whole = "window" if part.capture else "job"
    return f"Potential saving: {limit}{units.duration(time_ms)}, {share} of the {whole}."


def _step_saving_text(time_ms: float, part: JobPart) -> str:
    share = units.percent(time_ms / (_steady_ms(part) or 1), 0)
    return f"Potential saving: up to {units.duration(time_ms)}, {share} of the steps' time."


def _recompiles(part: JobPart) -> Iterator[_Saving]:
    by_cause: dict[tuple[str, str | None, SourceLocation | None], list[Compile]] = {}
    for each in part.compiles:
        if each.function and each.is_again:
            cause = each.changes[0].what if each.changes else each.cause
            line = each.place if each.is_control_flow else None
            by_cause.setdefault((each.function, cause, line), []).append(each)
        elif not each.function and each.place and each.step > 1 and _is_in_a_loop(each, part):
            yield _Saving(
                each.time_ms,
                f"{each.place.short} compiled {plural(each.count, 'program')} during the steps. "
                "Wrap it in jax.jit once, outside the loop, and keep its shapes the same. "
                + _saving_text(each.time_ms, part),
            )
        elif not each.function and each.place and _are_many_and_long(each, part):
            yield _Saving(
                each.time_ms,
                f"{each.place.short} compiled {each.count:,} eager operations, one at a time. "
                "Wrap it in jax.jit, or use NumPy if its shapes vary or it is in a callback. "
                + _saving_text(each.time_ms, part),
            )
    for (function, cause, line), compiles in by_cause.items():
        lost, worst = add_up_compiles(compiles), max(compiles, key=lambda each: each.time_ms)
        if lost.time_ms < _NOTABLE_ONCE * part.wall_ms:
            continue
        fix = _FIXES.get(cause or "")
        if part.serving and cause == SHAPE:
            fix = "Pad the prompts, and the batch, to a few sizes."
        times = "once more" if lost.count == 1 else f"{lost.count:,} more times"
        text = f"{function} was compiled {times} ({cause_of(worst)})."
        if worst.is_control_flow:
            text = f"The {function}{f' at {line.short}' if line else ''} was compiled {times}"
            text += f" ({cause_of(worst)})." if worst.changes else f", since {cause_of(worst)}."
            if worst.changes:
                fix = "Keep its length and its shapes the same, as by padding, and jit it."
        elif worst.cause == ANEW:
            where = f" at {worst.place.short}" if worst.place else ""
            text = f"{function} is jitted again on each call{where}, so it was compiled {times}."
        sentences = [text, fix, _saving_text(lost.time_ms, part, "")]
        yield _Saving(lost.time_ms, " ".join(filter(None, sentences)))


def _is_in_a_loop(record: Compile, part: JobPart) -> bool:
    """A line can need many small programs at once, but hardly a program for every other step."""
    steps = part.steps.count if part.steps else 0
    is_long = record.time_ms >= _NOTABLE_ONCE * part.wall_ms
    return is_long and record.count >= max(_STEPS_OF_COMPILES, steps / 2)


def _are_many_and_long(record: Compile, part: JobPart) -> bool:
    return record.count >= _MANY_COMPILES and record.time_ms >= _MANY_COMPILES_SHARE * part.wall_ms


def _steady_ms(part: JobPart) -> float:
    """All steps' time, without their compiles."""
    return part.idle_in_steps_ms + sum(x.in_steps_ms for x in part.phases if x.calls is not None)


def _idle_lines(part: JobPart) -> Iterator[_Saving]:
    groups: dict[tuple[str, str, str, str | None], list[SourceLine]] = {}
    for line in part.lines:
        jit = line.library if _is_in_a_jit(line) else None
        key = line.place.file, line.place.function, line.activity, jit
        groups.setdefault(key, []).append(line)
    for (_, function, activity, jit), lines in groups.items():
        idle_ms = sum(line.idle_in_steps_ms for line in lines)
        if not idle_ms or idle_ms < _NOTABLE_IN_STEPS * _steady_ms(part):
            continue
        place = max(lines, key=lambda line: line.idle_in_steps_ms).place
        each = f"{units.duration(part.per_step(idle_ms))} a step"
        where = place.short if function == "<module>" else f"{function} ({place.short})"
        text = f"The device is idle for {each} while Python is in {where}. {_PREFETCH}"
        if any(line.library in _LOADERS and line.place == place for line in lines):
            text = f"The device is idle for {each} while {where} waits for the loader. {_WORKERS}"
        elif activity != PYTHON:
            what = "Eager operations" if activity == EAGER else "Transfers"
            text = f"{what} in {where} keep the device waiting for {each}. {_LINE_FIXES[activity]}"
        elif jit:
            fix = "flax.nnx.cached_partial, or jax.jit on nnx.split's state, avoids that."
            fix = fix if jit == "flax" else "Flatten them once, outside the loop."
            text = f"At {place.short}, {jit} takes {each} to flatten the step's arguments. {fix}"
        yield _Saving(idle_ms, f"{text} {_step_saving_text(idle_ms, part)}")


def _is_in_a_jit(line: SourceLine) -> bool:
    return line.activity == PYTHON and line.library in ("flax", "equinox") and line.calls_step


def _hidden_python_ms(part: JobPart) -> float:
    return sum(line.hidden_in_steps_ms for line in part.lines if line.activity != FETCH)


def _eager_work(part: JobPart) -> Iterator[_Saving]:
    """Eager operations that the device spends time running, and not only waiting for."""
    lines = [line for line in part.lines if line.activity == EAGER]
    line = max(lines, key=lambda each: each.idle_ms + each.hidden_ms, default=None)
    time_ms = part.time_in(EAGER)
    jitted_ms = sum(phase.time_ms for phase in part.phases if phase.calls is not None)
    if not (part.steps or part.serving) and time_ms > max(
        jitted_ms, _NOTABLE_COMPILING * part.wall_ms
    ):
        # If every sample found Python waiting for the device, no line is known.
        where = f", mostly from {line.place.short}" if line else ""
        yield _Saving(
            time_ms,
            f"Most of the work is in eager operations{where}. Put the whole step under jax.jit. "
            f"{_saving_text(time_ms, part)}",
        )


def _eager_prefill(part: JobPart) -> Iterator[_Saving]:
    if part.serving and (advice := eager_prefill_advice(part.serving)):
        time_ms, text = advice
        yield _Saving(time_ms, f"{text} {_saving_text(time_ms, part)}")


def _blocking_fetch(part: JobPart) -> Iterator[_Saving]:
    """A fetch that blocks Python, whose work for the next step could overlap the device's."""
    waits: Sequence[SourceLine] = [line for line in part.lines if line.activity == FETCH]
    line = max(waits, key=lambda each: each.hidden_in_steps_ms, default=None)
    if line is None or not part.steps or part.steps.ahead_ms > line.hidden_in_steps_ms / 2:
        return
    saved_ms = min(line.hidden_in_steps_ms, part.idle_in_steps_ms)
    is_in_most_steps = _hidden_python_ms(part) < saved_ms  # Or the other steps would hide more.
    if is_in_most_steps and saved_ms >= _NOTABLE_IN_STEPS * _steady_ms(part):
        waited, idle = (
            units.duration(part.per_step(ms))
            for ms in (line.hidden_in_steps_ms, part.idle_in_steps_ms)
        )
        code = f" ({line.place.text})" if line.place.text else ""
        yield _Saving(
            saved_ms,
            f"{line.place.short}{code} waits {waited} a step for the device, which then waits "
            f"{idle} for Python. Fetch results only now and then, so that the two overlap. "
            + _step_saving_text(saved_ms, part),
        )


def _missing_cache(part: JobPart) -> Iterator[_Saving]:
    first = [
        each for each in part.compiles if each.function and not (each.is_again or each.unfinished)
    ]
    time_ms = sum(each.xla_ms for each in first if each.xla_ms >= _CACHED_FROM_MS)
    if not part.has_cache and time_ms >= _NOTABLE_COMPILING * part.wall_ms:
        yield _Saving(
            time_ms,
            "JAX's persistent compilation cache is off. Set JAX_COMPILATION_CACHE_DIR to a "
            f"folder. {_saving_text(time_ms, part)}",
        )


def _is_starved(part: JobPart) -> bool:
    """Whether a loader that already runs ahead sets the pace."""
    starved_ms = sum(line.idle_in_steps_ms for line in part.lines if line.library in _LOADERS)
    return starved_ms > _NOTABLE_IN_STEPS * _steady_ms(part)


def _tuning(profile: Profile, part: JobPart) -> Iterator[str]:
    """The command that tunes the step, or else a costly function that a rule fits."""
    if not part.steps or not (steady_ms := _steady_ms(part)) or _is_starved(part):
        return
    hidden_ms, step = _hidden_python_ms(part), part.steps.function
    ruled = {
        case.program: rows[0].layer
        for case in with_device_means(profile).cases
        if (
            rows := sorted(
                (row for row in with_fixes(case).rows if row.fix),
                key=lambda x: -(x.in_model_ms or 0),
            )
        )
    }
    functions = [phase for phase in part.phases if phase.calls is not None]
    for phase in sorted(functions, key=lambda x: (x.name != step, -x.in_steps_ms)):
        # What Python does meanwhile would take as long with a faster function.
        at_stake = (phase.in_steps_ms - hidden_ms) / steady_ms
        is_worth_it = at_stake >= (_NOTABLE_IN_STEPS if phase.name in ruled else _WORTH_TUNING)
        if is_worth_it and (command := tune_command(profile, program_option(profile, phase.name))):
            share = units.percent(phase.in_steps_ms / steady_ms, 0)
            rule = (
                f", and a rewrite rule applies to {ruled[phase.name]}"
                if phase.name in ruled
                else ""
            )
            yield (
                f"{phase.name} takes {share} of the steps' time{rule}. To look for a faster one, "
                f"run `{command}`.{masked_words_hint(command)}"
            )
            return


def _heaviest_layer(profile: Profile, part: JobPart) -> Iterator[_Saving]:
    if _is_starved(part):
        return
    cases = with_device_means(profile).cases
    if not cases:
        return
    case = cases[0]
    times: dict[str, float] = {}
    for row in case.rows:
        if row.is_layer and row.path[:1] != [PREFILL]:
            times[row.layer] = times.get(row.layer, 0.0) + (row.in_model_ms or 0.0)
    if not case.in_model_ms or len(times) < 2:
        return
    layer = max(times, key=lambda name: times[name])
    share = times[layer] / case.in_model_ms
    own = [phase for phase in part.phases if phase.name == case.program]
    time_ms = sum(min(share * x.time_ms, times[layer] * (x.calls or 0)) for x in own)
    # What Python does meanwhile would take as long with a faster layer.
    time_ms = min(time_ms, sum(x.in_steps_ms for x in own) - _hidden_python_ms(part))
    if share >= _NOTABLE_LAYER and time_ms >= _NOTABLE_IN_STEPS * _steady_ms(part) > 0:
        advice = "Make it smaller, or try it in bfloat16."
        if any(row.fix for row in with_fixes(case).rows if row.layer == layer):
            advice = "`jaxprof tune` has a rewrite rule for it."
        yield _Saving(
            time_ms,
            f"{layer} takes {units.percent(share, 0)} of {case.program}, "
            f"{units.duration(times[layer])} a call. {advice} " + _step_saving_text(time_ms, part),
        )
