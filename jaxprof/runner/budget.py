"""Holds a sustained run to --budget, without a baseline."""

import math

from jaxprof.comparing.gate import budgeted_ms
from jaxprof.errors import JaxprofError, RequestError
from jaxprof.reports import units
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.comparison.sentences import budgeted_time
from jaxprof.results.profile import Profile
from jaxprof.results.sampling import Schedule
from jaxprof.results.timing import FEWEST_FOR_P99


class OverBudget(JaxprofError):
    exit_code = 1


def check_budget(schedule: Schedule, budget_ms: float) -> None:
    """Refuses, before anything runs, a budget that the run could not be held to."""
    if not budget_ms:
        raise RequestError("--budget cannot be 0.", "Give a time such as 30ms.")
    if schedule.rate and round(schedule.rate * schedule.duration_s, 6) < FEWEST_FOR_P99:
        raise RequestError(
            f"--budget applies to p99, which needs {FEWEST_FOR_P99} calls, and "
            f"{schedule.duration_s:g} s at {schedule.rate:g} a second has fewer.",
            f"Give --duration {math.ceil(FEWEST_FOR_P99 / schedule.rate)}s or more.",
        )


def hold_to_budget(profile: Profile, budget_ms: float) -> str:
    """Returns the sentence for a run that passes. Raises OverBudget, or RequestError if unsure."""
    budget, failures = units.duration(budget_ms), []
    try:
        for title, case in zip(titles_of(profile.cases), profile.cases, strict=True):
            name = f"The case {title}" if len(profile.cases) > 1 else "The model"
            if case.out_of_memory:
                failures.append(f"{name} runs out of memory.")
            elif budgeted_ms(case) > budget_ms:
                failures.append(f"{name} takes {budgeted_time(case)}, and the budget is {budget}.")
        if failures:
            raise OverBudget(" ".join(failures))
    except JaxprofError as error:
        error.profile = profile
        raise
    return f"The model takes {budgeted_time(max(profile.cases, key=budgeted_ms))} of {budget}."
