"""Of a trace's many programs, the few that are worth a table."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.results.combining import as_shown
from jaxprof.results.profile import Case, Profile

# Every eager operation is a program of its own.
_NOTABLE_SHARE, _MOST_TABLES = 0.01, 4


def traced_ms(case: Case) -> float:
    """Over all its calls."""
    return (case.in_model_ms or 0) * ((case.tracing and case.tracing.calls) or 1)


def main_and_minor(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    if len({case.program for case in cases}) < 2:
        return list(cases), []
    least_ms = _NOTABLE_SHARE * sum(map(traced_ms, cases))
    longest = sorted(cases, key=traced_ms, reverse=True)[:_MOST_TABLES]
    main = {id(cases[0]), *(id(case) for case in longest if traced_ms(case) >= least_ms)}
    return [x for x in cases if id(x) in main], [x for x in cases if id(x) not in main]


def to_compare(profiles: Sequence[Profile]) -> list[Profile]:
    """Each run with the programs that have a table in any, and with the mean of its devices.

    Devices stay apart in one run that is compared with itself, and beside an import that an earlier
    release saved, which does not say which of its cases belong together.
    """
    cases = [case for profile in profiles for case in profile.cases]
    if profiles[1:] and all(case.devices for case in cases if case.is_imported_trace):
        profiles = list(map(as_shown, profiles))
    if not all(run.job or any(case.program for case in run.cases) for run in profiles):
        # Nothing says which program the others' stands for, so it is taken for the main one.
        return [_with(run, {case.program for case in run.cases[:1]}) for run in profiles]
    main = [case for profile in profiles for case in main_and_minor(as_shown(profile).cases)[0]]
    return [_with(run, {case.program for case in main}) for run in profiles]


def _with(profile: Profile, programs: set[str | None]) -> Profile:
    return replace(profile, cases=[case for case in profile.cases if case.program in programs])
