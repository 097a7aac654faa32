"""Says why a function that matters has no per-layer table."""

from collections.abc import Iterator

from jaxprof.errors import plural
from jaxprof.job.functions import Function, Functions
from jaxprof.job.programs import Programs
from jaxprof.job.windows import Windows, is_too_long

_NOTABLE_SHARE = 0.05


def notes_on_tables(
    functions: Functions,
    windows: Windows,
    programs: Programs,
    gave_way: bool,
    skip: int,
    wall_s: float,
) -> Iterator[str]:
    """`gave_way` says that the script started a profiler of its own."""
    step = functions.step

    def reason(function: Function) -> str:
        if is_too_long(function):
            return "one call runs too many kernels to trace. Give `jaxprof layers` its loop's body"
        if windows.traced[function]:
            if function.name not in programs.named:
                return "it was compiled where jaxprof could not see its source"
            return "the trace holds no whole call of it"
        if gave_way or windows.was_refused:
            return "JAX's profiler was in use"
        if step and step.calls <= skip:
            return f"the job ended after {plural(step.calls, 'step')}, and --skip is {skip}"
        if function.calls == 1:
            return "it ran once, and a first call is traced only with --skip 0"
        return "it did not run while a trace could be taken"

    if gave_way:
        yield "The script started JAX's profiler itself, so jaxprof did not trace while that ran."
    for name, cause in programs.failures.items():
        yield f"{name} has no per-layer table. {cause}"
    known = {case.program for case in programs.cases()}.union(programs.failures)
    for each in functions.by_name.values():
        matters = each.busy_s > _NOTABLE_SHARE * wall_s or each is step
        if matters and each.calls and each.name not in known:
            yield f"{each.name} has no per-layer table: {reason(each)}."
