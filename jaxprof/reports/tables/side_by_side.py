"""One table for several cases, with a column for each: devices, or the steps of a sweep."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from jaxprof.analysis import sweeps
from jaxprof.analysis.bounds import utilisation
from jaxprof.analysis.usage import has_memory_peak
from jaxprof.analysis.views import View, ViewRow, lines_of, rows_in, select
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.case_titles import by_machine, titles_of, unlike_machines
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.reports.tables import (
    communication,
    deployment_facts,
    footer,
    memory_facts,
    quality_facts,
    resource_facts,
)
from jaxprof.reports.tables.columns import Columns, key_columns, names_in_view, shown_names
from jaxprof.reports.tables.findings import findings
from jaxprof.reports.tables.layer_sheet import header, title_of
from jaxprof.reports.tables.notes import about_the_run, about_the_view, notes_on, shown_of
from jaxprof.reports.tables.time_columns import fusion_remarks
from jaxprof.results.profile import UNUSED_ROW, Case, Profile, Row, total

# Below this an error is float32's rounding, and gets no column.
_NOTABLE_ERROR = 1e-4
# Stands for a row that only other cases have.
_ABSENT = Row(0, UNUSED_ROW, "", calls=0)
_STATIC = ("kind", "input", "output", "calls", "params", "flops")
_SAME_IN_A_SWEEP = ("kind", "calls", "params")
_EXTRAS = {
    "type": "type",
    "joules": "energy",
    "error": "error",
    "at_peak": "at peak",
    "peak": "of peak",
}


def group_comparable(cases: Sequence[Case]) -> list[list[Case]]:
    """Groups the cases that ran the same model."""
    groups: dict[Hashable, list[Case]] = {}
    for index, case in enumerate(cases):
        # An imported trace is grouped with no other case, and a summary only in a sweep of
        # arguments. A summary with lower bounds has more to say than one column holds.
        is_known = case.inputs or case.tool or any(row.params for row in case.rows)
        is_swept = case.sweep and not case.chip
        key = (case.signature, case.program) if is_swept or (case.runtime and is_known) else index
        groups.setdefault(key, []).append(case)
    return list(groups.values())


def side_by_side(profile: Profile, cases: Sequence[Case], view: View) -> Sheet:
    """`view` has one column at most.

    Sorting goes by the first case that was measured, or in a sweep of arguments by the first that
    has the most layers.
    """
    titled = dict(zip(titles_of(cases), cases, strict=True))
    measured = {title: case for title, case in titled.items() if not case.out_of_memory}
    first = next(iter(measured.values()), cases[0])
    if first.sweep:
        first = max(measured.values() or cases, key=lambda x: sum(row.is_layer for row in x.rows))
    lines, available = select(first, view)
    tables = {title: rows_in(case, view) for title, case in measured.items()}
    rows, numbers = _rows_of_all_cases(lines, rows_in(first, view), tables, view)

    sweeps_arguments = len({case.swept for case in cases}) > 1
    shared_names = _shared_columns(cases, sweeps_arguments, tables)
    static = [name for name in shown_names(first, ()) if name in shared_names]
    if view.group:
        static = [name for name in static if name not in ("input", "output")]
        layers = {frozenset(row.key for row in x.rows if row.is_layer) for x in measured.values()}
        if len(layers) == 1 or not sweeps_arguments:  # A depth changes how many a group has.
            static.insert(0, "count")
    columns = key_columns(rows, first.has_backward)
    own_lines = [*lines, *lines_of(first, rows[len(lines) :])]
    columns += map(Columns(first, own_lines, rows).column, static)
    notes: list[tuple[Note, str]] = []
    for title, case in measured.items():
        own_columns, own_notes = _case_columns_and_notes(case, tables[title], rows, numbers, view)
        columns += [replace(c, title=f"{title} {c.title}".strip()) for c in own_columns]
        notes += [(note, title) for note in own_notes]

    swept = [
        (axis, each, name)
        for axis in sweeps.AXES
        if (series := sweeps.measured_series(axis, cases))
        for each, name in zip(series, titles_of([each[0] for each in series]), strict=True)
    ]
    columns += [_saturation_column(*each, rows, view) for each in swept]
    return Sheet(
        columns,
        title=title_of(profile),
        header=_header(profile, [case for case in cases if case.is_built] or cases),
        totals=[
            *((title, _summary(case, sweeps_arguments)) for title, case in titled.items()),
            *dict.fromkeys(pair for case in cases for pair in footer.departures(case)),
            *filter(None, (_model_saturation(*each) for each in swept)),
        ],
        findings=findings(measured, names_tune=True),
        notes=[
            *shown_of(len(lines), available),
            *about_the_view(first, view, available, shows_count="count" in static),
            *map(Note, filter(None, [unlike_machines(cases)])),
            _note_on_cells(list(measured.values()), view),
            *dict.fromkeys(Note(_SATURATION_NOTES[axis]) for axis, _, _ in swept),
            *_merge_notes(notes, len(measured)),
            *about_the_run(profile),
        ],
        row_keys=[row.key for row in rows],
    )


def _shared_columns(
    cases: Sequence[Case], sweeps_arguments: bool, tables: dict[str, list[Row]]
) -> Sequence[str]:
    """The columns that are given once, for all cases."""
    if not sweeps_arguments:
        return _SAME_IN_A_SWEEP if len({(x.batch, x.size) for x in cases}) > 1 else _STATIC
    rows = [row for table in tables.values() for row in table if row.is_layer]
    count = len({row.key for row in rows})
    return [
        name for name in _SAME_IN_A_SWEEP if len({(x.key, getattr(x, name)) for x in rows}) == count
    ]


def _rows_of_all_cases(
    lines: Sequence[ViewRow], first: Sequence[Row], tables: dict[str, list[Row]], view: View
) -> tuple[list[Row], dict[tuple[str, str], int]]:
    """The first case's rows, then the rows that only other cases have; and each row's number."""
    numbers = {row.key: row.index for row in first}
    others = {row.key: row for table in tables.values() for row in table if row.key not in numbers}
    numbers |= {
        key: at for at, key in enumerate(others, start=max(numbers.values(), default=-1) + 1)
    }
    extra = [] if view.top else [replace(row, index=numbers[key]) for key, row in others.items()]
    return [*(line.row for line in lines), *extra], numbers


def _case_columns_and_notes(
    case: Case,
    table: Sequence[Row],
    rows: Sequence[Row],
    numbers: dict[tuple[str, str], int],
    view: View,
) -> tuple[list[Column], list[Note]]:
    """One case's columns and notes. The caller puts the case's title before each column's."""
    by_key = {row.key: row for row in table}
    own = [by_key.get(row.key, _ABSENT) for row in rows]
    names = names_in_view(case, view)
    if not view.columns and not case.runtime:
        names = ["at_peak" if view.sort == "memory" and "at_peak" in names else "flops"]
    elif not view.columns:
        has_errors = any((row.error or 0) > _NOTABLE_ERROR for row in case.rows)
        names = ["time", *(n for n in names if n in _EXTRAS and (n != "error" or has_errors))]
    members = {}
    if view.group:
        groups, _ = select(case, replace(view, top=None))
        members = {line.row.key: line.members for line in groups}
    lines = [replace(x, members=members.get(x.row.key, ())) for x in lines_of(case, own)]
    columns = map(Columns(case, lines, table).column, names)
    main, *extras = (_without_absent(column, own) for column in columns)
    if names[0] == "time":
        hosts = [
            numbers.get(row.host_key) if row.host_key and case.time_of(row) is None else None
            for row in own
        ]
        cells = [
            cell if host is None else f"→ #{host}"
            for cell, host in zip(main.cells, hosts, strict=True)
        ]
        remarks = fusion_remarks(own, table) or [None] * len(own)
        named = [None if host is None else x for host, x in zip(hosts, remarks, strict=True)]
        main = replace(main, cells=cells, remarks=named)
    # The floor is that of the times alone, which a traced case does not show here.
    has_alone = "alone" in names or (names[0] == "time" and not case.tracing)
    shown = [replace(r, on_floor=r.on_floor and has_alone) for r in own if r is not _ABSENT]
    return (
        [
            replace(main, title="", hide_rank=None),
            *(replace(c, title=_EXTRAS[n]) for n, c in zip(names[1:], extras, strict=True)),
        ],
        list(notes_on(case, shown, names)),
    )


def _without_absent(column: Column, rows: Sequence[Row]) -> Column:
    """A row that the case lacks has no figure, which is not the same as an unknown one."""
    cells = ["-" if row is _ABSENT else cell for cell, row in zip(column.cells, rows, strict=True)]
    return replace(column, cells=cells)


_SATURATION_NOTES = {
    "batch": "Gains to is the smallest batch whose time per example is within "
    f"{sweeps.NOTABLE_GAIN:.0%} of the best. It uses the Alone times if the run has them. + means "
    "that the layer still improved at the largest batch.",
    "devices": "Scales to is the fewest devices on which the layer's time, with its "
    f"communication, is within {sweeps.NOTABLE_GAIN:.0%} of the best. It uses the Alone times if "
    "the run has them. + means that the layer still improved on the most devices.",
}


def _saturation_column(
    axis: str, series: Sequence[Case], name: str, rows: Sequence[Row], view: View
) -> Column:
    levels = sweeps.of_layers(axis, series, view)
    verb = "gains" if axis == "batch" else "scales"
    title = f"{name} {verb} to" if name else f"{verb.title()} to"
    cells = [str(levels[row.key].level) if row.key in levels else "-" for row in rows]
    marks = ["+" if row.key in levels and levels[row.key].still_gains else "" for row in rows]
    return Column(title, cells, numeric=True, marks=marks)


def _model_saturation(axis: str, series: Sequence[Case], name: str) -> tuple[str, str] | None:
    if not (found := sweeps.of_model(axis, series)):
        return None
    trend = "still gains at" if found.still_gains else "stops gaining at"
    level = f"batch {found.level}" if axis == "batch" else plural(found.level, "device")
    return name or "Throughput", f"the whole model {trend} {level}"


def _header(profile: Profile, cases: Sequence[Case]) -> list[list[str]]:
    """What all cases share, and then a line for each device with what its own cases share."""
    machines = [_machine_facts(profile, own) for own in by_machine(cases).values()]
    start = 1 if cases[0].device else 0  # The first fact is the device.
    shared = _common_facts([setting[start:] for setting, _ in machines])
    first = header(profile, cases[0])
    model = first.model
    if cases[0].sweep:  # Swept arguments can change all that is said of the model.
        model = _common_facts([header(profile, case).model for case in cases])
    lines = [[*model, *shared]]
    for setting, deployment in machines if cases[0].device else ():
        lines.append([*(fact for fact in setting if fact not in shared), *deployment])
    return [*lines, first.versions]


def _machine_facts(profile: Profile, cases: Sequence[Case]) -> tuple[list[str], list[str]]:
    """The setting that one machine's cases share, and the facts of its runtimes and its board."""
    hosts = sorted({host for case in cases for host in (case.location or "").split("+")})
    cases = [replace(case, location=first_few(hosts) or None) for case in cases]
    threads = cases[0].threads if len({case.threads for case in cases}) == 1 else None
    board = None
    if boards := [case.board for case in cases if case.board]:
        board = replace(  # The board's state over all the cases.
            boards[0],
            temperature_after_c=boards[-1].temperature_after_c,
            throttled=any(each.throttled for each in boards),
        )
    if len({case.devices for case in cases}) > 1:  # Each column's title has its number of devices.
        cases = [replace(case, mesh=None) for case in cases]
    headers = [header(profile, replace(case, threads=threads, board=board)) for case in cases]
    # A board's CPU and its GPU each have a runtime.
    ran = [case for case in cases if not case.out_of_memory] or cases
    deployments = [header(profile, replace(case, board=board)).board for case in ran]
    facts = [
        fact for lines in zip(*deployments, strict=False) for fact in dict.fromkeys(chain(*lines))
    ]
    return _common_facts([each.setting for each in headers]), facts


def _common_facts(lists: Sequence[Sequence[str]]) -> list[str]:
    return [fact for fact in lists[0] if all(fact in each for each in lists)]


def _summary(case: Case, sweeps_arguments: bool) -> str:
    if case.out_of_memory:
        held = [f" {title}: {text}." for title, text in memory_facts.at_peak(case)]
        return f"out of memory: {case.out_of_memory}{''.join(held)}"
    size = list(_size_facts(case)) if sweeps_arguments or not case.runtime else []
    if not case.runtime:
        memory = [f"memory {units.byte_count(case.memory.total)}"] if case.memory else []
        return "; ".join([*size, *memory])
    difference = "" if case.excess is None else f" ({footer.difference(case, case.excess)})"
    facts = [f"whole model {footer.whole_model_time(case)}"]
    if not case.sustained and (p99_ms := case.tail.supported_p99_ms):
        facts.append(f"p99 {units.duration(p99_ms)}")
    if case.throughput:
        facts.append(footer.throughput(case))
    if used := utilisation(case):
        facts.append(f"MFU {units.at_least(units.percent(used.model), used.is_complete)}")
    facts.append(f"rows {units.duration(case.rows_ms)}{difference}")
    means = total(row.alone.mean_ms for row in case.rows)
    if case.tool and case.statistic == "median" and means:
        facts.append(f"their means {units.duration(means, 4)}")
    if case.communicates:
        facts.append(f"communication {communication.summary(case)}")
    if case.memory:
        each = " each" if case.mesh else ""
        facts.append(f"memory {units.byte_count(case.memory.total)}{each}")
    facts += deployment_facts.summary(case)
    facts += quality_facts.summary(case.quality)
    if any(warning.code == "not-finite" for warning in case.warnings):
        facts.append("values that are not finite")
    elif errors := [row.error for row in case.rows if row.error is not None]:
        facts.append(f"largest error {units.error(max(errors))}")
    if case.power:
        facts.append(resource_facts.energy(case))
    return "; ".join([*facts, *size])


def _size_facts(case: Case) -> Iterator[str]:
    if (parameters := total(row.params for row in case.rows)) is not None:
        yield f"{units.count(parameters)} parameters"
    if (flops := resource_facts.flops_text(case.rows)) != units.UNKNOWN:
        yield f"{flops} FLOPs"


def _note_on_cells(cases: Sequence[Case], view: View) -> Note:
    if view.columns and view.columns != ("time",):
        return Note("", hint=f"Each case's cells are those of --columns {view.columns[0]}.")
    if cases and not cases[0].runtime and view.sort == "memory" and has_memory_peak(cases[0]):
        return Note("Each case's cells are the memory at the peak.")
    if cases and not cases[0].runtime:
        hint = "--columns params shows the parameters, and two or more columns each case's table."
        return Note("Each case's cells are FLOPs.", hint=hint)
    if cases and cases[0].tool:
        which = {"mean": " means", "min": " minima"}.get(cases[0].statistic, "")
        return Note(f"Times are the source's{which}.", hint="RUN@N shows one case's own table.")
    hint = "--columns alone shows each layer's time by itself, and --kernels each case's own table."
    if not any(case.tracing for case in cases):
        hint = "--kernels prints each case's own table."
    return Note(" ".join(dict.fromkeys(map(_what_is_timed, cases))), hint=hint)


def _what_is_timed(case: Case) -> str:
    times = f"{case.method.runtime_name}'s times are of each"
    if not (case.tracing or case.method.keeps_fusion):
        return f"Without tracing, {times} layer alone."
    what = "layer inside the compiled model" if case.tracing else "layer's ops alone"
    return f"{times[0].upper()}{times[1:]} {what}."


def _merge_notes(notes: Sequence[tuple[Note, str]], count: int) -> Iterator[Note]:
    """Takes each note with its case's title. A note that holds for only some cases names them.

    Of notes that differ only in their figures, the last note is given.
    """
    titles: dict[Note, list[str]] = {}
    for note, title in notes:
        titles.setdefault(note, []).append(title)
    for note in {note.topic or note.full_text: note for note in titles}.values():
        is_general = note.is_legend or len(titles[note]) == count
        yield note if is_general else replace(note, text=f"{', '.join(titles[note])}: {note.text}")
