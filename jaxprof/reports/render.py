"""Chooses the renderer for a format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxprof.analysis.column_names import GROUPS
from jaxprof.analysis.shown_cases import main_and_minor, with_device_means
from jaxprof.analysis.views import View
from jaxprof.errors import RequestError
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.exports.chrome_trace import chrome_trace
from jaxprof.reports.exports.csv_format import profile_csv, records_csv
from jaxprof.reports.exports.deeppool import deeppool
from jaxprof.reports.exports.markup import render_html, render_markdown
from jaxprof.reports.job.sheets import job_sheets
from jaxprof.reports.sheet import Note, Sheet
from jaxprof.reports.tables.layer_sheet import layer_sheet, title_of
from jaxprof.reports.tables.notes import about_the_run, without_tables
from jaxprof.reports.tables.side_by_side import group_comparable, side_by_side
from jaxprof.reports.tables.sustained import sustained_sheets
from jaxprof.reports.terminal.layout import Screen, render_terminal
from jaxprof.results.file_format.json_file import to_json
from jaxprof.results.masking import mask_profile
from jaxprof.results.profile import Notice, Profile

_WIDE = Screen()


def render_profile(profile: Profile, format: str, view: View, screen: Screen = _WIDE) -> str:
    profile = mask_profile(profile)
    if format == "json":  # Always whole, so that it can be opened as a run.
        return to_json(profile)
    if format == "chrome":
        return chrome_trace(profile)
    if format == "csv":
        return profile_csv(profile, view)
    if format == "deeppool":
        return deeppool(profile)
    can_draw = format != "table" or screen.unicode
    sheets = _case_sheets(profile, view, can_draw)
    if profile.job:  # Last, since that is what stays on a screen.
        sheets += [(sheet, []) for sheet in job_sheets(profile, can_draw).values()]
    if not sheets:  # The run's jobs had not finished.
        notes = [Note("No case has been measured yet."), *about_the_run(profile)]
        sheets.append((Sheet([], title_of(profile), [[]], notes=notes), []))
    if format == "html":
        return "\n".join(render_html(sheet, warnings) for sheet, warnings in sheets)
    return "\n".join(_render_sheet(sheet, format, screen) for sheet, _ in sheets)


def _case_sheets(profile: Profile, view: View, can_draw: bool) -> list[tuple[Sheet, list[Notice]]]:
    """A sheet for each case, or for several side by side, with the warnings of its cases."""
    main, minor = main_and_minor(with_device_means(profile).cases)
    is_one_column = len(view.columns) < 2 and GROUPS.keys().isdisjoint(view.columns)
    groups = (
        group_comparable(main) if is_one_column and not view.kernels else [[case] for case in main]
    )
    sheets = []
    for cases in groups:
        if len(cases) > 1:
            sheet = side_by_side(profile, cases, view)
        else:
            sheet = layer_sheet(profile, cases[0], view)
        if minor and cases is groups[-1]:
            sheet = replace(sheet, notes=[*sheet.notes, without_tables(minor)])
        sheets.append((sheet, [warning for case in cases for warning in case.warnings]))
        for case, title in zip(cases, titles_of(cases), strict=True):
            if case.sustained:
                sheets += [(x, []) for x in sustained_sheets(case.sustained, title, can_draw)]
    return sheets


def render_listing(
    sheet: Sheet,
    columns: Sequence[str],
    records: Sequence[Mapping[str, object]],
    format: str,
    screen: Screen,
) -> str:
    """A list such as the saved runs: `sheet` is for people, and `records` are for programs."""
    if format == "json":
        return json.dumps(records, indent=2) + "\n"
    if format == "csv":
        return records_csv(columns, records)
    return _render_sheet(sheet, format, screen)


def _render_sheet(sheet: Sheet, format: str, screen: Screen) -> str:
    if format == "table":
        return render_terminal(sheet, screen)
    if format == "md":
        return render_markdown(sheet)
    raise RequestError(
        f"Unknown format '{format}'.", "Choose table, csv, json, md, html, chrome or deeppool."
    )
