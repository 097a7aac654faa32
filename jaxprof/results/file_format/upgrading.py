"""Fills in what a file does not state: a run of an earlier release, a CSV or another tool's.

Reports know nothing of earlier releases. Whatever an old run needs in order to be shown goes here.
"""

from dataclasses import replace

from jaxprof.errors import first_few
from jaxprof.results.file_format.unstated_method import with_method
from jaxprof.results.profile import Case, Notice, Profile, Row

# A row gets a note once this much of its time is other layers' work.
_NOTABLE_PART = 0.10


def upgrade(profile: Profile) -> Profile:
    """Changes nothing in a run of this release, or in one that was upgraded before."""
    return replace(profile, cases=[_upgrade_case(case) for case in profile.cases])


def _upgrade_case(case: Case) -> Case:
    warnings = [_with_cause(warning, case) for warning in case.warnings]
    return replace(_note_unshared_kernels(with_method(case)), warnings=warnings)


def _with_cause(warning: Notice, case: Case) -> Notice:
    """Each cause of a warning used to have its own advice, which so stands in as its key."""
    if warning.cause or warning.code not in ("rows-differ", "dispatch-floor"):
        return warning
    value = case.excess if warning.code == "rows-differ" else None
    return replace(warning, cause=warning.advice, value=value)


def _note_unshared_kernels(case: Case) -> Case:
    """A kernel that holds several heavy layers used to give all of its time to one row."""
    labels = [row.label for row in case.rows if _holds_other_layers(row)]
    if not labels:
        return case
    note = (
        f"The time of {first_few(labels)} includes the matmuls or convolutions of other layers. "
        "Measure the model again to have it shared among them."
    )
    return case if note in case.notes else replace(case, notes=[*case.notes, note])


def _holds_other_layers(row: Row) -> bool:
    others_ms = sum(
        kernel.time_ms * (1 - kernel.own_work)
        for kernel in row.kernels
        if kernel.own_work is not None and not (kernel.shares or kernel.collective)
    )
    return others_ms > _NOTABLE_PART * (row.in_model_ms or 0)
