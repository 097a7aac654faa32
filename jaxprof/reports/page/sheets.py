"""The report's tables whose cells are text already: comparisons, and cases side by side."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.analysis.views import View
from jaxprof.comparing.comparison import compare_runs
from jaxprof.comparing.gate import Gate
from jaxprof.errors import RequestError
from jaxprof.reports.comparison.sentences import doubts_of
from jaxprof.reports.comparison.sheet import comparison_sheet, select_rows
from jaxprof.reports.exports.csv_format import profile_csv
from jaxprof.reports.sheet import Column, Note, Sheet, printable
from jaxprof.reports.tables.side_by_side import group_comparable, side_by_side
from jaxprof.results.profile import Profile

_MOST_BARS = 12


_Data = dict[str, Any]


def side_by_side_tables(profiles: Sequence[Profile], view: View) -> Iterator[_Data]:
    """Several runs are compared. One run's cases are listed, and compared if they are no sweep."""
    if len(profiles) > 1:
        try:
            yield from _comparisons(profiles, view)
        except RequestError as error:
            yield {"lead": [f"These runs are not compared. {error.cause} {error.fix}"]}
        return
    for cases in group_comparable(with_device_means(profiles[0]).cases):
        if len(cases) < 2:
            continue
        run = replace(profiles[0], cases=cases, job=[])
        # TFLite does not count devices.
        if len({(x.batch, x.size, x.devices or 1, x.swept) for x in cases}) == 1:
            with suppress(RequestError):
                yield from _comparisons([run], view)
        sheet = side_by_side(run, cases, view)
        keys = [(layer, direction, "") for direction, layer in sheet.row_keys]
        yield sheet_data(sheet, has_header=True) | _csv_lines(profile_csv(run, view), keys)


def _comparisons(profiles: Sequence[Profile], view: View) -> Iterator[_Data]:
    comparison = compare_runs(profiles, Gate(), view=view)
    for table in comparison.tables:
        rows = select_rows(table, "change", None)
        by_time = select_rows(table, "time", None)
        bars = [(row.label, row.times_ms) for row in by_time if not row.part_of]
        data = sheet_data(comparison_sheet(table, rows, is_narrow=False), has_header=True)
        data["notes"] += doubts_of(comparison)
        text = replace(comparison, tables=[table]).render("csv")
        data |= _csv_lines(text, [(row.layer, row.direction, row.part_of or "") for row in rows])
        yield data | {
            "sides": [side.letter for side in table.sides],
            "bars": bars[:_MOST_BARS],
            "barCount": len(bars),
        }


def _csv_lines(text: str, keys: Sequence[tuple[str, str, str]]) -> _Data:
    """The CSV's header, and its lines for each key. A key is a layer, a direction and `part_of`."""
    head, *lines = text.splitlines()
    found: dict[tuple[str, ...], list[str]] = {}
    for line, record in zip(lines, csv.DictReader([head, *lines]), strict=True):
        key = (record.get(name, "").lstrip("'") for name in ("layer", "direction", "part_of"))
        found.setdefault(tuple(key), []).append(line)
    own = [found.get(tuple(printable(x).lstrip("'") for x in key), []) for key in keys]
    return {"csvHead": head, "csvLines": own}


def sheet_data(sheet: Sheet, has_header: bool) -> _Data:
    return {
        "header": [" · ".join(facts) for facts in sheet.header if facts and has_header],
        "lead": sheet.lead,
        "columns": list(map(_column, sheet.columns)),
        "totals": sheet.totals,
        "notes": note_texts(sheet.notes),
    }


def _column(column: Column) -> tuple[str, bool, list[str], _Data]:
    hosts = [remark and remark.text for remark in column.remarks or ()]
    traits = {
        "rank": column.hide_rank,
        "isKey": column.is_key,
        "wraps": column.wraps,
        "hosts": hosts if any(hosts) else None,
    }
    return column.title, column.numeric, column.marked_cells(), traits


def note_texts(notes: Iterable[Note]) -> list[str]:
    """The notes without their hints, which say how to get another table in a terminal."""
    return [note.text for note in notes if note.text]
