"""Of a trace's many programs, the few that are worth a table."""

from collections.abc import Sequence
from dataclasses import replace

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


def with_main_programs(profiles: Sequence[Profile]) -> list[Profile]:
    """Each run with the programs that have a table in it, or in any of the others."""
    main = [case for profile in profiles for case in main_and_minor(profile.cases)[0]]
    own, names = set(map(id, main)), {case.program for case in main} - {None}
    return [
        replace(run, cases=[x for x in run.cases if id(x) in own or x.program in names])
        for run in profiles
    ]
