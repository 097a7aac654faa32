"""Which of a run's cases reports show: the mean of a program's devices, and its main programs.

An import has a case for each device, and a job has one for each process.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from jaxprof.errors import first_few
from jaxprof.results.aggregation import BLANK_ROW
from jaxprof.results.communication import MeshDevice
from jaxprof.results.profile import (
    OVERHEAD_ROWS,
    PROCESS_PREFIX,
    Case,
    Notice,
    Profile,
    Row,
    RowKey,
    Tracing,
)
from jaxprof.results.row_fields import PROCESSES, add_up
from jaxprof.results.timing import Burst, Timing


def with_device_means(profile: Profile) -> Profile:
    """The run with one case for each program, where it has one for each of its devices."""
    return replace(profile, cases=list(average_devices(profile.cases).values()))


def average_devices(cases: Sequence[Case]) -> dict[int, Case]:
    """The mean of each program's devices, under the index of the first of their cases."""
    groups: dict[Hashable, list[int]] = {}
    for index, case in enumerate(cases):
        key = (case.program, case.platform) if case.is_one_of_several else index
        groups.setdefault(key, []).append(index)
    return {own[0]: _mean_case([cases[index] for index in own]) for own in groups.values()}


def _mean_case(cases: Sequence[Case]) -> Case:
    first = cases[0]
    if len(cases) == 1 or not first.mesh:
        return first
    by_key = [{row.key: row for row in case.rows} for case in cases]
    keys = sorted(dict.fromkeys(key for own in by_key for key in own), key=_is_overhead)
    indices = {key: index for index, key in enumerate(keys)}

    location, prefixes = first.location, [""] * len(cases)
    if (count := len({case.location for case in cases})) > 1:
        is_by_process = str(first.location).startswith(PROCESS_PREFIX)
        location = f"{count} processes" if is_by_process else f"{count} hosts"
        prefixes = [f"{case.location} " for case in cases]
    names, members = [], list[MeshDevice]()
    for case, prefix in zip(cases, prefixes, strict=True):
        names.append(f"{prefix}{case.device}")
        members += _renamed_members(case, prefix, indices)

    tracings = [case.tracing or Tracing(calls=None) for case in cases]
    most_traced = max(range(len(cases)), key=lambda at: tracings[at].calls or 0)
    is_cut = any(tracing.timeline_is_cut for tracing in tracings)
    return replace(
        first,
        rows=[_mean_row([own.get(key) for own in by_key], indices[key]) for key in keys],
        device=first.platform,
        location=location,
        tracing=replace(tracings[most_traced], timeline_is_cut=is_cut),
        mesh=replace(first.mesh, members=members),
        notes=cases[most_traced].notes,
        warnings=list(_joint_warnings(cases, names)),
    )


def _is_overhead(key: RowKey) -> bool:
    _, layer = key
    return layer in OVERHEAD_ROWS


def _mean_row(of_devices: Sequence[Row | None], index: int) -> Row:
    """A device that lacks the row spent no time on it."""
    present = [row for row in of_devices if row]
    absent = [BLANK_ROW for row in of_devices if not row]
    # The devices ran each step together, so they are no independent samples of it.
    series = [[ms for burst in row.in_model.bursts for ms in burst.samples_ms] for row in present]
    samples = [fmean(same) * len(present) / len(of_devices) for same in zip(*series, strict=False)]
    timing = Timing.of([Burst(process=0, round=0, samples_ms=[round(ms, 6) for ms in samples])])
    return add_up([*present, *absent], PROCESSES, index=index, in_model=timing)


def _renamed_members(case: Case, prefix: str, indices: dict[RowKey, int]) -> Iterator[MeshDevice]:
    """The case's devices, with timelines that point at the rows of the mean case."""
    if not case.mesh:
        return
    moved = {row.index: indices[row.key] for row in case.rows}
    for member in case.mesh.members:
        spans = [span for span in member.timeline if span.row in moved]
        timeline = [replace(span, row=moved[span.row]) for span in spans]
        yield replace(member, name=prefix + member.name, timeline=timeline)


def _joint_warnings(cases: Sequence[Case], names: Sequence[str]) -> Iterator[Notice]:
    """One warning of each sort, which names its devices unless all devices have it."""
    alike: dict[Hashable, dict[str, Notice]] = {}
    for case, name in zip(cases, names, strict=True):
        for warning in case.warnings:
            # A warning with a figure is worded differently for each device.
            sort = warning.code, warning.message if warning.value is None else warning.cause
            alike.setdefault(sort, {})[name] = warning
    for by_device in alike.values():
        warning = next(iter(by_device.values()))
        if len(by_device) < len(cases):
            warning = replace(warning, message=f"{first_few(list(by_device))}: {warning.message}")
        yield warning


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
