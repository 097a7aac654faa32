"""The data that the report's JavaScript is given. Unknown values are left out."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxprof.analysis.bounds import model_bound_ms, utilisation
from jaxprof.analysis.roofline import Roofline
from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.analysis.sweeps import series_along
from jaxprof.analysis.usage import has_memory_peak, peak_bytes_by_kind
from jaxprof.analysis.views import View, ViewRow, select
from jaxprof.comparing.matching import family_of
from jaxprof.comparing.pairing import LETTERS
from jaxprof.reports import units
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.exports.csv_format import profile_csv
from jaxprof.reports.job.commands import program_option, tune_command
from jaxprof.reports.page.job_data import job_data
from jaxprof.reports.page.sheets import note_texts, side_by_side_tables
from jaxprof.reports.page.sustained_data import sustained_cards, sustained_data
from jaxprof.reports.sheet import Note, printable
from jaxprof.reports.tables import (
    communication,
    deployment_facts,
    footer,
    largest_facts,
    memory_facts,
    resource_facts,
)
from jaxprof.reports.tables.columns import kind_cell
from jaxprof.reports.tables.findings import findings, most_at_stake
from jaxprof.reports.tables.layer_sheet import header, title_of
from jaxprof.reports.tables.notes import about_the_view, notes_on
from jaxprof.reports.tables.time_columns import alone_mark, in_model_mark
from jaxprof.results.case_selection import SWEPT, setting_names, setting_of
from jaxprof.results.profile import BACKWARD, Case, Profile, Row, total
from jaxprof.results.resources import Peaks
from jaxprof.results.timing import Timing

_BINS = 24
# Past this many interquartile ranges above the median, samples share the last bin.
_FAR_OUT = 5
_MOST_CURVES = 6

_Data = dict[str, Any]


def page_data(profiles: Sequence[Profile], view: View) -> _Data:
    runs = [_run(with_device_means(profile), view) for profile in profiles]
    if len(runs) > 1:
        for letter, run in zip(LETTERS, runs, strict=False):
            run["letter"] = letter
    data: _Data = _compact({"runs": runs, "beside": list(side_by_side_tables(profiles, view))})
    for run, profile in zip(data["runs"], profiles, strict=True):
        run["csv"] = profile_csv(profile, View())
        shown = with_device_means(profile)
        if shown.cases == profile.cases and view == View():
            continue  # The second CSV would be the same, and takes seconds for a large run.
        if (shown_csv := profile_csv(shown, view)) != run["csv"]:
            run["shownCsv"] = shown_csv
    return data


def _compact(value: Any) -> Any:
    """Drops nulls from records and needless digits, and spells out control characters."""
    if isinstance(value, dict):
        return {key: _compact(each) for key, each in value.items() if each is not None}
    if isinstance(value, (list, tuple)):
        return [_compact(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.6g}")
    return printable(value) if isinstance(value, str) else value


def _run(profile: Profile, view: View) -> _Data:
    about = {
        "Run": profile.id,
        "Started": profile.created,
        "Command": shlex.join(profile.command) if profile.command else None,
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
            _case(profile, case, title, view)
            for case, title in zip(profile.cases, titles_of(profile.cases), strict=True)
        ],
        "sweeps": [] if profile.job else list(_sweeps(profile.cases)),
        "job": job_data(profile) if profile.job else None,
    }


def _case(profile: Profile, case: Case, title: str, view: View) -> _Data:
    roofline, (lines, count) = Roofline(case), select(case, view)
    names = ["time", "error"] if any(row.error for row in case.rows) else ["time"]
    if any(row.own_error is not None for row in case.rows):
        names.append("own_error")
    if has_memory_peak(case):
        names.append("at_peak")
    if case.power:
        names.append("joules")
    facts, found = header(profile, case), profile.largest
    return {
        "title": title or (case.runtime if case.tool else case.label),
        "program": case.program,
        "header": [" · ".join(line) for line in (facts.model, facts.setting, *facts.board) if line],
        "cards": [card for card in _cards(case) if card[1] != units.UNKNOWN],
        "findings": findings(
            {"": case}, command=tune_command(profile, program_option(profile, case.program))
        ),
        "totals": [*footer.totals(case, names), *(largest_facts.totals(found) if found else ())],
        "notes": note_texts(
            [
                *about_the_view(case, view, count),
                *_statistics(case),
                *notes_on(case, case.rows, names),
                *(largest_facts.notes(found, case) if found else ()),
            ]
        ),
        "warnings": [(warning.message, warning.advice) for warning in case.warnings],
        "time": _time_title(case),
        "heldKinds": list(peak_bytes_by_kind(case).items()),
        "rowsMs": case.rows_ms,
        "rows": [_row(line, case, roofline) for line in lines],
        "sustained": sustained_data(case.sustained) if case.sustained else None,
        "atStake": most_at_stake(case),
        "peaks": _peaks(case.peaks) if case.peaks else None,
    }


def _time_title(case: Case) -> str:
    if case.tracing:
        return "In model"
    return case.statistic.capitalize() if case.tool else "Time"


def _peaks(peaks: Peaks) -> _Data:
    return {
        "compute": list(peaks.flops_per_s.items()),
        "memory": [(each.size, each.bytes_per_s) for each in peaks.bandwidths],
    }


def _statistics(case: Case) -> Iterator[Note]:
    if case.tracing and case.tracing.calls:
        text = (
            "In model is the mean over the traced calls, without the fastest and the slowest ones."
        )
        yield Note(f"{text} Alone is a median." if case.has_alone else text)
    elif case.tracing:
        yield Note("In model is the total over the trace.")


def _cards(case: Case) -> Iterator[tuple[str, str, str]]:
    model = case.whole_model
    if case.out_of_memory:
        yield "Whole model", "Out of memory", ""
    elif model.statistic:
        spread = "" if model.spread is None else f", spread {units.percent(model.spread, 0)}"
        yield "Whole model", units.duration(model.typical_ms), model.statistic + spread
    if case.sustained:
        yield from sustained_cards(case.sustained)
    if case.throughput:
        yield "Throughput", units.number(case.throughput), footer.throughput_unit(case)
    layers = len({row.layer for row in case.rows if row.is_layer})
    rows_time = f"{units.duration(case.rows_ms)} in all rows" if case.rows_ms else ""
    yield "Layers", f"{layers:,}", rows_time
    yield "Parameters", units.count(total(row.params for row in case.rows)), ""
    scope = "in a call"
    if case.mesh:
        scope += ", on one device" if case.is_imported_trace else ", on all devices"
    yield "FLOPs", units.count(resource_facts.flops_of(case)), scope
    if case.communicates and case.rows_ms:
        exposed_ms = communication.exposed_ms(case)
        share = units.percent(exposed_ms / case.rows_ms, 0)
        yield "Exposed communication", units.duration(exposed_ms), f"{share} of all rows"
    if used := utilisation(case):
        yield "MFU", units.percent(used.model), "of the device's peak"
    if case.chip:
        bound = units.duration(model_bound_ms(case, case.chip))
        yield "Lower bound", bound, f"on {case.chip.name}, not measured"
    if case.memory:
        provenance = memory_facts.provenance(case, case.memory)
        yield "Memory", units.byte_count(case.memory.total), provenance
    yield from deployment_facts.cards(case)
    if case.power:
        assumed = f"assuming {case.power.model_w:g} W" if case.power.is_assumed else "a call"
        yield "Energy", units.energy(case.energy_mj), assumed


def _row(line: ViewRow, case: Case, roofline: Roofline) -> _Data:
    row, place, is_layer = line.row, roofline.place_of(line.rated), line.row.is_layer
    return {
        "count": len(line.members) or None,
        "name": row.layer,
        "label": row.label if row.label != row.layer else None,
        "modules": list(filter(None, row.path if row.operation else row.path[:-1])),
        "source": row.source,
        "backward": True if is_layer and not row.is_update and row.direction == BACKWARD else None,
        "kind": None if row.kind == "unknown" else kind_cell(row),
        "family": _family(row),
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
        "aloneMark": (alone_mark(row) or None) if case.tracing else None,
        "fused": row.fused_into,
        "error": row.error,
        "ownError": row.own_error,
        "mj": row.energy_mj if is_layer else None,
        "mjMark": "^" if row.watts_estimated else None,
        "live": None if row.at_peak_bytes is not None else row.live_bytes,
        "atPeak": row.at_peak_bytes,
        "held": row.at_peak or None,
        "intensity": place.flops_per_byte,
        "rate": place.flops_per_s,
        "ofPeak": place.share,
        "bound": place.bound,
        "spread": _distribution(row.in_model, "in the model")
        or _distribution(row.alone, "" if case.tool else "alone"),
    }


def _family(row: Row) -> str:
    if not row.is_layer:
        return "overhead"
    return family_of(row) or ("dense" if row.mnk else "other")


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
    measured = [case for case in cases if case.rows_ms]
    arguments = [name for name in setting_names(measured) if name.startswith(SWEPT)]
    for axis in (*arguments, "batch", "size", "threads", "devices"):
        swept = series_along(axis, measured)
        name = axis.removeprefix(SWEPT) if axis in arguments else axis.capitalize()
        for each, title in zip(swept, titles_of([each[0] for each in swept]), strict=True):
            yield {"axis": axis, "name": name, "title": title, **_curves(_by(axis, each), axis)}


def _by(axis: str, cases: Sequence[Case]) -> Sequence[Case]:
    """Numbers are put in order, and other values stay as they were given."""
    try:
        return sorted(cases, key=lambda case: float(setting_of(case, axis)))
    except ValueError:
        return cases


def _curves(cases: Sequence[Case], axis: str) -> _Data:
    """Over batches, times are for each example. Layers go by their own times, as fusion changes."""
    examples = [(case.batch or 1) if axis == "batch" else 1 for case in cases]
    times = [{row.label: row.own_ms for row in case.rows if row.is_layer} for case in cases]
    last = {name: ms for each in times for name, ms in each.items()}  # A depth changes the layers.
    costliest = sorted(last, key=lambda name: -(last[name] or 0))[:_MOST_CURVES]
    is_whole = all(case.model_ms for case in cases)

    def each_example(values: Sequence[float | None]) -> list[float | None]:
        return [ms / count if ms else None for ms, count in zip(values, examples, strict=True)]

    return {
        "steps": [str(setting_of(case, axis)) for case in cases],
        "whole": "Whole model" if is_whole else "Sum of all rows",
        "model": each_example([case.model_ms if is_whole else case.rows_ms for case in cases]),
        "layers": [(name, each_example([each.get(name) for each in times])) for name in costliest],
    }
