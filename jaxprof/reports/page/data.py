"""What the report's code is given. Unknown values are left out."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from jaxprof.analysis.roofline import Roofline
from jaxprof.analysis.sweeps import series_along
from jaxprof.analysis.views import View
from jaxprof.comparing.comparison import compare_runs
from jaxprof.comparing.gate import Gate
from jaxprof.comparing.matching import family_of
from jaxprof.comparing.pairing import LETTERS
from jaxprof.errors import RequestError
from jaxprof.reports import units
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.comparison.sentences import doubts_of
from jaxprof.reports.comparison.sheet import comparison_sheet, selected
from jaxprof.reports.exports.csv_format import profile_csv
from jaxprof.reports.page.job_data import job_data
from jaxprof.reports.sheet import Note, Sheet, printable
from jaxprof.reports.tables import communication, deployment_facts, footer, resource_facts
from jaxprof.reports.tables.findings import findings
from jaxprof.reports.tables.layer_sheet import header, title_of
from jaxprof.reports.tables.notes import notes_on
from jaxprof.reports.tables.side_by_side import comparable, side_by_side
from jaxprof.reports.tables.time_columns import alone_mark, in_model_mark
from jaxprof.results.combining import as_shown
from jaxprof.results.profile import BACKWARD, Case, Profile, Row, total
from jaxprof.results.timing import Timing

_BINS = 24
# Past this many interquartile ranges above the median, samples share the last bin.
_FAR_OUT = 5
_MOST_CURVES, _MOST_BARS = 6, 12

_Data = dict[str, Any]


def page_data(profiles: Sequence[Profile]) -> _Data:
    runs = [_run(as_shown(profile)) for profile in profiles]
    for letter, run in zip(LETTERS, runs if runs[1:] else (), strict=False):
        run["letter"] = letter
    data: _Data = _shown({"runs": runs, "beside": list(_beside(profiles))})
    for run, profile in zip(data["runs"], profiles, strict=True):
        run["csv"] = profile_csv(profile, View())
    return data


def _shown(value: Any) -> Any:
    """Without nulls in records, needless digits, or characters that would reorder text."""
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items() if each is not None}
    if isinstance(value, (list, tuple)):
        return [_shown(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return printable(value) if isinstance(value, str) else value


def _run(profile: Profile) -> _Data:
    about = {
        "Run": profile.id,
        "Started": profile.created,
        "Command": profile.command and shlex.join(profile.command),
        "Credit": profile.credit,
    }
    groups: dict[str, Mapping[str, object]] = {
        "This run": about | profile.settings,
        "Machine": profile.machine,
        "Versions": profile.versions,
    }
    return {
        "title": title_of(profile),
        "id": profile.id,
        "facts": [
            (title, [pair for pair in facts.items() if pair[1]])
            for title, facts in groups.items()
            if any(facts.values())
        ],
        "cases": [
            _case(profile, case, title)
            for case, title in zip(profile.cases, titles_of(profile.cases), strict=True)
        ],
        "sweeps": [] if profile.job else list(_sweeps(profile.cases)),
        "job": job_data(profile, partial(_sheet, has_header=False)) if profile.job else None,
    }


def _case(profile: Profile, case: Case, title: str) -> _Data:
    roofline = Roofline(case)
    names = ["time", "error"] if any(row.error for row in case.rows) else ["time"]
    names += ["own_error"] * any(row.own_error is not None for row in case.rows)
    names += ["joules"] * bool(case.power)
    return {
        "title": title or (case.runtime if case.tool else case.label),
        "program": case.program,
        "header": [" · ".join(facts) for facts in header(profile, case)[:-1] if facts],
        "cards": [card for card in _cards(case) if card[1] != units.UNKNOWN],
        "findings": findings({"": case}),
        "totals": list(footer.totals(case, names)),
        "notes": _texts(notes_on(case, case.rows, names)),
        "warnings": [(warning.message, warning.advice) for warning in case.warnings],
        "time": "In model"
        if case.tracing
        else case.statistic.capitalize()
        if case.tool
        else "Time",
        "rowsMs": case.rows_ms,
        "rows": [_row(row, case, roofline) for row in case.rows],
        "peaks": case.peaks
        and {
            "compute": list(case.peaks.flops_per_s.items()),
            "memory": [(each.size, each.bytes_per_s) for each in case.peaks.bandwidths],
        },
    }


def _cards(case: Case) -> Iterator[tuple[str, str, str]]:
    model = case.whole_model
    if case.out_of_memory:
        yield "Whole model", "Out of memory", ""
    elif model.statistic:
        spread = f", spread {units.percent(model.spread, 0)}" * (model.spread is not None)
        yield "Whole model", units.duration(model.typical_ms), model.statistic + spread
    if case.throughput:
        yield "Throughput", units.number(case.throughput), footer.throughput_unit(case)
    layers = len({row.layer for row in case.rows if row.is_layer})
    yield (
        "Layers",
        f"{layers:,}",
        f"{units.duration(case.rows_ms)} in all rows" * bool(case.rows_ms),
    )
    yield "Parameters", units.count(total(row.params for row in case.rows)), ""
    whose = (
        "" if not case.mesh else ", on one device" if case.is_imported_trace else ", on all devices"
    )
    yield "FLOPs", units.count(resource_facts.flops_of(case)), f"in a call{whose}"
    if case.communicates and case.rows_ms:
        exposed_ms = communication.exposed_ms(case)
        share = units.percent(exposed_ms / case.rows_ms, 0)
        yield "Exposed communication", units.duration(exposed_ms), f"{share} of all rows"
    if case.memory:
        where = f"by {case.method.runtime_name}" + ", on each device" * bool(case.mesh)
        yield "Memory", units.byte_count(case.memory.total), where
    yield from deployment_facts.cards(case)
    if case.power:
        assumed = f"assuming {case.power.model_w:g} W" if case.power.is_assumed else "a call"
        yield "Energy", units.energy(case.energy_mj), assumed


def _row(row: Row, case: Case, roofline: Roofline) -> _Data:
    place, is_layer = roofline.place_of(row), row.is_layer
    return {
        "name": row.layer,
        "label": row.label if row.label != row.layer else None,
        "modules": row.path if row.operation else row.path[:-1],
        "backward": (is_layer and not row.is_update and row.direction == BACKWARD) or None,
        "kind": None if row.kind == "unknown" else row.kind,
        "family": (family_of(row) or ("dense" if row.mnk else "other")) if is_layer else "overhead",
        "shape": units.shapes(row.output_shapes) if row.output_shapes else None,
        "params": row.params if is_layer or row.params else None,
        "flops": row.flops if is_layer else None,
        "ms": case.time_of(row),
        "comm": row.comm_ms or None,
        "exposed": row.comm_exposed_ms if row.comm_ms else None,
        "sent": row.comm_bytes or None,
        "commMark": "^" if row.comm_estimated else None,
        "calls": row.calls if is_layer and row.calls != 1 else None,
        "perCall": case.time_per_call(row) if row.calls != 1 else None,
        "mark": (in_model_mark(row) if case.tracing else alone_mark(row)) or None,
        "alone": row.alone_ms if case.tracing else None,
        "aloneMark": alone_mark(row) or None if case.tracing else None,
        "fused": row.fused_into,
        "error": row.error,
        "ownError": row.own_error,
        "mj": row.energy_mj if is_layer else None,
        "mjMark": "^" if row.watts_estimated else None,
        "live": row.live_bytes,
        "intensity": place.flops_per_byte,
        "rate": place.flops_per_s,
        "ofPeak": place.share,
        "bound": place.bound,
        "spread": _distribution(row.in_model, "in the model")
        or _distribution(row.alone, "alone" * (not case.tool)),
    }


def _distribution(timing: Timing, where: str) -> _Data | None:
    marks = [
        (name, getattr(timing, f"{name}_ms"))
        for name in ("min", "median", "mean", "p90", "p99", "max")
    ]
    known = [(name, ms) for name, ms in marks if ms is not None]
    if len({ms for _, ms in known}) < 2:
        return None
    data: _Data = {"where": where, "marks": known, "samples": timing.samples}
    samples = [sample for burst in timing.bursts for sample in burst.samples_ms]
    if samples and (low := min(samples)) < max(samples):
        far = (timing.median_ms or 0) + _FAR_OUT * (timing.iqr_ms or 0)
        high = min(max(samples), far) if far > low else max(samples)
        bins = [0] * _BINS
        for sample in samples:
            bins[min(int(_BINS * (sample - low) / (high - low)), _BINS - 1)] += 1
        data |= {"low": low, "high": high, "bins": bins}
    return data


def _sweeps(cases: Sequence[Case]) -> Iterator[_Data]:
    for axis in ("batch", "size", "threads", "devices"):
        swept = series_along(axis, (case for case in cases if case.rows_ms))
        for each, title in zip(swept, titles_of([each[0] for each in swept]), strict=True):
            ordered = each if axis == "size" else sorted(each, key=lambda case: getattr(case, axis))
            yield {"axis": axis, "title": title, **_curves(ordered, axis)}


def _curves(cases: Sequence[Case], axis: str) -> _Data:
    """Over batches, times are for each example. Layers go by their own times, as fusion changes."""
    examples = [case.batch or 1 if axis == "batch" else 1 for case in cases]
    times = [{row.label: row.own_ms for row in case.rows if row.is_layer} for case in cases]
    costliest = sorted(times[-1], key=lambda name: -(times[-1][name] or 0))[:_MOST_CURVES]
    is_whole = all(case.model_ms for case in cases)

    def each_example(values: Sequence[float | None]) -> list[float | None]:
        return [ms / count if ms else None for ms, count in zip(values, examples, strict=True)]

    return {
        "steps": [str(getattr(case, axis)) for case in cases],
        "whole": "Whole model" if is_whole else "Sum of all rows",
        "model": each_example([case.model_ms if is_whole else case.rows_ms for case in cases]),
        "layers": [(name, each_example([each.get(name) for each in times])) for name in costliest],
    }


def _beside(profiles: Sequence[Profile]) -> Iterator[_Data]:
    """Several runs are compared. One run's cases are listed side by side."""
    if not profiles[1:]:
        for cases in comparable(as_shown(profiles[0]).cases):
            if cases[1:]:
                yield _sheet(side_by_side(profiles[0], cases, View()), has_header=False)
        return
    try:
        comparison = compare_runs(profiles, Gate())
    except RequestError as error:
        yield {"lead": [f"These runs are not compared. {error.cause} {error.fix}"]}
        return
    for table in comparison.tables:
        rows = selected(table, "change", None)
        bars = [
            (row.label, row.times_ms) for row in selected(table, "time", None) if not row.part_of
        ]
        data = _sheet(comparison_sheet(table, rows, is_narrow=False), has_header=True)
        data["notes"] += doubts_of(comparison)
        yield data | {"sides": [side.letter for side in table.sides], "bars": bars[:_MOST_BARS]}


def _sheet(sheet: Sheet, has_header: bool) -> _Data:
    return {
        "header": [" · ".join(facts) for facts in sheet.header if facts and has_header],
        "lead": sheet.lead,
        "columns": [
            (column.title, column.numeric, column.marked_cells()) for column in sheet.columns
        ],
        "totals": sheet.totals,
        "notes": _texts(sheet.notes),
    }


def _texts(notes: Iterable[Note]) -> list[str]:
    return [note.text for note in notes if not note.names_an_option]
