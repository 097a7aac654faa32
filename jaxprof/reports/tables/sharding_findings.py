"""Sentences on what stands out in a case on several devices."""

from statistics import fmean

from jaxprof.errors import first_few
from jaxprof.reports import units
from jaxprof.reports.sheet import Finding
from jaxprof.reports.tables.communication import exposed_ms
from jaxprof.results.profile import Case, Row

# Parts of the step's time. A resharding that is undone is all waste, so less of it is worth saying.
_NOTABLE_EXPOSED, _NOTABLE_UNDONE = 0.05, 0.01
_MOSTLY, _MOST_NAMED = 0.75, 3


def _most_exposed(case: Case) -> Finding | None:
    if not case.rows_ms or (share := exposed_ms(case) / case.rows_ms) < _NOTABLE_EXPOSED:
        return None
    rows = sorted(case.rows, key=lambda row: -(row.comm_exposed_ms or 0))[:_MOST_NAMED]
    named = [_exposed_in(row) for row in rows if row.comm_exposed_ms]
    return Finding(
        share,
        f"Exposed communication (not overlapped with compute) is {share:.0%} of the step, "
        f"{units.duration(exposed_ms(case))}. The most is in {'; '.join(named)}.",
    )


def _exposed_in(row: Row) -> str:
    about = "about " if row.comm_estimated else ""
    text = f"{row.label}, {about}{units.duration(row.comm_exposed_ms)}"
    # The slowest device causes a wait, and sending less would not shorten the wait.
    if (row.comm_wait_ms or 0) > _MOSTLY * (row.comm_ms or 0):
        text += ", mostly a wait for the slowest device"
    return text


def _undone_resharding(case: Case) -> Finding | None:
    kernels = {kernel.name: (row, kernel) for row in case.rows for kernel in row.kernels}
    pairs = [
        (row, kernel, *kernels[kernel.collective.undone_by])
        for row, kernel in kernels.values()
        if kernel.collective and kernel.collective.undone_by in kernels
    ]
    wasted = {k.name: k.time_ms for _, one, _, other in pairs for k in (one, other) if k.collective}
    if not case.rows_ms or (share := sum(wasted.values()) / case.rows_ms) < _NOTABLE_UNDONE:
        return None
    row, kernel, later, _ = max(pairs, key=lambda pair: pair[1].time_ms)
    where = "then" if later is row else later.label
    others = sorted({pair[0].label for pair in pairs} - {row.label})
    text = (
        f"A resharding is undone: {row.label} runs an {kernel.operation}, and {where} reshards the "
        "result again before any layer needs it that way."
    )
    if others:
        text += f" The same happens in {first_few(others)}."
    text += f" That takes {units.duration(sum(wasted.values()))}: check the constraints there."
    return Finding(share, text)


def _straggler(case: Case) -> Finding | None:
    members = case.mesh.members if case.mesh else []
    last, others = [x for x in members if x.lags], [x for x in members if not x.lags]
    if not (last and others and case.rows_ms):
        return None
    wait_ms = fmean(each.wait_ms or 0 for each in others)
    compute_ms = fmean(each.compute_ms for each in others)
    return Finding(
        wait_ms / case.rows_ms,
        f"{last[0].name} lags: the other devices wait {units.duration(wait_ms)} a step in "
        f"collectives, and it waits {units.duration(last[0].wait_ms)}. It computes for "
        f"{units.duration(last[0].compute_ms)}, and they for {units.duration(compute_ms)}.",
    )


def _replicated_weights(case: Case) -> Finding | None:
    if not (case.mesh and case.mesh.replicated and case.devices):
        return None
    sizes = case.mesh.replicated
    named = ", ".join(f"{name} ({units.byte_count(size)})" for name, size in sizes.items())
    freed = sum(sizes.values()) * (case.devices - 1) // case.devices
    return Finding(
        freed,
        f"Every device holds all of {named}. Sharding {'them' if len(sizes) > 1 else 'it'} would "
        f"free up to {units.byte_count(freed)} on each, at the price of more communication.",
    )


FINDERS = (_most_exposed, _undone_resharding, _straggler, _replicated_weights)
