"""Of a trace's many programs, the few that are worth a table."""

from collections.abc import Sequence

from jaxprof.results.profile import Case

# Every eager operation is a program of its own.
_NOTABLE_SHARE, _MOST_TABLES = 0.01, 4


def traced_ms(case: Case) -> float:
    """The program's time over all of its traced calls."""
    calls = case.tracing.calls if case.tracing else None
    return (case.in_model_ms or 0) * (calls or 1)


def main_and_minor(cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Of a trace's many programs, the few that are worth a table, and the rest."""
    if len({case.program for case in cases}) < 2:
        return list(cases), []
    least_ms = _NOTABLE_SHARE * sum(map(traced_ms, cases))
    longest = sorted(cases, key=traced_ms, reverse=True)[:_MOST_TABLES]
    main = {id(cases[0]), *(id(case) for case in longest if traced_ms(case) >= least_ms)}
    return [x for x in cases if id(x) in main], [x for x in cases if id(x) not in main]
