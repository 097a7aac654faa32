"""The data that the report's JavaScript is given. Unknown values are left out."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxprof.analysis.bounds import model_bound_ms, utilisation
from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.analysis.usage import has_memory_peak, peak_bytes_by_kind
from jaxprof.analysis.views import View, rows_in
from jaxprof.comparing.pairing import LETTERS
from jaxprof.reports import units
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.exports.csv_format import profile_csv
from jaxprof.reports.job.commands import program_option, tune_command
from jaxprof.reports.page.job_data import job_data
from jaxprof.reports.page.rows_data import rows_data
from jaxprof.reports.page.sheets import note_texts, side_by_side_tables
from jaxprof.reports.page.sustained_data import sustained_cards, sustained_data
from jaxprof.reports.page.sweep_data import sweep_data
from jaxprof.reports.page.verdicts import is_before_and_after, verdicts_data
from jaxprof.reports.sheet import Note, printable
from jaxprof.reports.tables import (
    communication,
    deployment_facts,
    footer,
    largest_facts,
    memory_facts,
    quality_facts,
    resource_facts,
)
from jaxprof.reports.tables.findings import findings
from jaxprof.reports.tables.layer_sheet import header, title_of
from jaxprof.reports.tables.notes import about_the_run, about_the_view, notes_on
from jaxprof.results.profile import Case, Profile, total
from jaxprof.results.resources import Peaks

_Data = dict[str, Any]


def page_data(profiles: Sequence[Profile], view: View) -> _Data:
    runs = [_run(with_device_means(profile), view) for profile in profiles]
    if len(runs) > 1:
        for letter, run in zip(LETTERS, runs, strict=False):
            run["letter"] = letter
    data: _Data = _compact({"runs": runs, "beside": list(side_by_side_tables(profiles, view))})
    data |= {"verdicts": verdicts_data(profiles), "isBeforeAndAfter": is_before_and_after(profiles)}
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
            _case(profile, case, title, view) | rows
            for case, title, rows in zip(
                profile.cases, titles_of(profile.cases), rows_data(profile, view), strict=True
            )
        ],
        "sweeps": [] if profile.job else list(sweep_data(profile.cases, view)),
        "job": job_data(profile) if profile.job else None,
    }


def _case(profile: Profile, case: Case, title: str, view: View) -> _Data:
    count = len(rows_in(case, view))
    names = ["time", "error"] if any(row.error for row in case.rows) else ["time"]
    if any(row.own_error is not None for row in case.rows):
        names.append("own_error")
    if has_memory_peak(case):
        names.append("at_peak")
    if case.power:
        names.append("joules")
    if case.peaks:
        names.append("peak")
    if resource_facts.is_rated_alone(case):
        names.append("alone")
    if case.communicates:
        names.append("exposed")
    facts, found = header(profile, case), profile.largest
    return {
        "title": title or (case.runtime if case.tool else case.label),
        "program": case.program,
        "header": [" · ".join(line) for line in (facts.model, facts.setting, *facts.board) if line],
        "cards": [card for card in _cards(case) if card[1] != units.UNKNOWN],
        "findings": findings(
            {"": case},
            names_tune=not profile.job and "tuned" not in profile.settings,
            command=tune_command(profile, program_option(profile, case.program)),
        ),
        "totals": [*footer.totals(case, names), *(largest_facts.totals(found) if found else ())],
        "notes": note_texts(
            [
                *about_the_view(case, view, count),
                *_statistics(case),
                *notes_on(case, case.rows, names),
                *about_the_run(replace(profile, credit=None)),  # The credit is under About.
                *(largest_facts.notes(found, case) if found else ()),
            ]
        ),
        "warnings": [(warning.message, warning.advice) for warning in case.warnings],
        "time": _time_title(case),
        "isRatedAlone": resource_facts.is_rated_alone(case) or None,
        "heldKinds": list(peak_bytes_by_kind(case).items()),
        "rowsMs": case.rows_ms,
        "sustained": sustained_data(case.sustained) if case.sustained else None,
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
        if case.tracing.is_paired:
            text += " It is corrected for the machine's drift, and its samples are as measured."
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
    yield from quality_facts.cards(case.quality)
    if case.throughput:
        yield "Throughput", units.number(case.throughput), footer.throughput_unit(case)
    layers = len({row.layer for row in case.rows if row.is_layer})
    rows_time = f"{units.duration(case.rows_ms)} in all rows" if case.rows_ms else ""
    yield "Layers", f"{layers:,}", rows_time
    yield "Parameters", units.count(total(row.params for row in case.rows)), ""
    scope = "in a call"
    if case.mesh:
        scope += ", on one device" if case.is_imported_trace else ", on all devices"
    yield "FLOPs", resource_facts.flops_text(case.rows), scope
    if case.communicates and case.rows_ms:
        exposed_ms = communication.exposed_ms(case)
        share = units.percent(exposed_ms / case.rows_ms, 0)
        yield "Exposed communication", units.duration(exposed_ms), f"{share} of all rows"
    if used := utilisation(case):
        mfu = units.at_least(units.percent(used.model), used.is_complete)
        yield "MFU", mfu, "of the device's peak"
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
