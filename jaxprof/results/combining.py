"""An import has a case for each device, and a job one for each process. Reports take their mean."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from jaxprof.errors import first_few
from jaxprof.results.adding_up import PROCESSES, added_up
from jaxprof.results.communication import MeshDevice
from jaxprof.results.profile import OVERHEAD_ROWS, Case, Notice, Profile, Row, Tracing
from jaxprof.results.timing import Burst, Timing


def as_shown(profile: Profile) -> Profile:
    return replace(profile, cases=list(combined(profile.cases).values()))


def combined(cases: Sequence[Case]) -> dict[int, Case]:
    """By the index of the first case in each."""
    groups: dict[Hashable, list[int]] = {}
    for index, case in enumerate(cases):
        key = (case.program, case.platform) if case.is_one_of_several else index
        groups.setdefault(key, []).append(index)
    return {own[0]: _mean([cases[index] for index in own]) for own in groups.values()}


def _mean(cases: Sequence[Case]) -> Case:
    first = cases[0]
    if not (cases[1:] and first.mesh):
        return first
    by_key = [{row.key: row for row in case.rows} for case in cases]
    keys = sorted(dict.fromkeys(key for own in by_key for key in own), key=_is_overhead)
    numbers = {key: index for index, key in enumerate(keys)}
    rows = [_mean_row([own.get(key) for own in by_key], numbers[key]) for key in keys]
    hosts = {case.location for case in cases}
    places = "processes" if str(first.location).startswith("process ") else "hosts"
    prefixes = [f"{case.location} " * (len(hosts) > 1) for case in cases]
    names = [prefix + str(case.device) for prefix, case in zip(prefixes, cases, strict=True)]
    members = [x for pair in zip(cases, prefixes, strict=True) for x in _members(*pair, numbers)]
    tracings = [case.tracing or Tracing(None) for case in cases]
    return replace(
        first,
        rows=rows,
        device=first.platform,
        location=first.location if len(hosts) == 1 else f"{len(hosts)} {places}",
        tracing=replace(
            max(tracings, key=lambda tracing: tracing.calls or 0),
            timeline_is_cut=any(tracing.timeline_is_cut for tracing in tracings),
        ),
        mesh=replace(first.mesh, members=members),
        notes=max(cases, key=lambda case: (case.tracing and case.tracing.calls) or 0).notes,
        warnings=list(_warnings(cases, names)),
    )


def _is_overhead(key: tuple[str, str]) -> bool:
    return key[1] in OVERHEAD_ROWS


def _mean_row(found: Sequence[Row | None], index: int) -> Row:
    """A device that lacks the row spent no time on it."""
    present = [row for row in found if row]
    rows = [*present, *[Row(0, "", "")] * (len(found) - len(present))]
    # The devices ran each step together, so they are no independent samples of it.
    series = [[ms for burst in row.in_model.bursts for ms in burst.samples_ms] for row in present]
    samples = [fmean(same) * len(present) / len(found) for same in zip(*series, strict=False)]
    timing = Timing.of([Burst(0, 0, [round(ms, 6) for ms in samples])])
    return added_up(rows, PROCESSES, index=index, in_model=timing)


def _members(case: Case, prefix: str, numbers: dict[tuple[str, str], int]) -> Iterator[MeshDevice]:
    moved = {row.index: numbers[row.key] for row in case.rows}
    for member in case.mesh.members if case.mesh else ():
        spans = [replace(x, row=moved[x.row]) for x in member.timeline if x.row in moved]
        yield replace(member, name=prefix + member.name, timeline=spans)


def _warnings(cases: Sequence[Case], names: Sequence[str]) -> Iterator[Notice]:
    """One of each sort, which names its devices unless all have it."""
    alike: dict[Hashable, dict[str, Notice]] = {}
    for case, name in zip(cases, names, strict=True):
        for warning in case.warnings:
            key = warning.code, warning.message if warning.value is None else warning.cause
            alike.setdefault(key, {})[name] = warning
    for whose in alike.values():
        warning, prefix = next(iter(whose.values())), f"{first_few(list(whose))}: "
        yield replace(warning, message=prefix * (len(whose) < len(cases)) + warning.message)
