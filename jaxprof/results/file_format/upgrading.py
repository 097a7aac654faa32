"""Fills in what earlier releases did not save."""

from dataclasses import replace

from jaxprof.results.file_format.unstated_method import with_method
from jaxprof.results.profile import Case, Notice, Profile


def upgraded(profile: Profile) -> Profile:
    cases = [
        replace(with_method(case), warnings=[_with_cause(each, case) for each in case.warnings])
        for case in profile.cases
    ]
    return replace(profile, cases=cases)


def _with_cause(warning: Notice, case: Case) -> Notice:
    """Of the warnings that have several causes, each cause had its own advice."""
    if warning.cause or warning.code not in ("rows-differ", "dispatch-floor"):
        return warning
    value = case.excess if warning.code == "rows-differ" else None
    return replace(warning, cause=warning.advice, value=value)
