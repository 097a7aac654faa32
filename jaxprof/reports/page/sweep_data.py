"""The curves of a run's sweeps, as the report's JavaScript is given them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxprof.analysis.sweeps import series_along
from jaxprof.analysis.views import View, rows_in
from jaxprof.reports.case_titles import titles_of
from jaxprof.reports.tables.time_columns import alone_mark, in_model_mark, time_cell
from jaxprof.results.case_selection import SWEPT, setting_names, setting_of
from jaxprof.results.profile import Case, Row

_MOST_CURVES = 6

_Data = dict[str, Any]
_Time = tuple[float | None, str]  # in milliseconds, and its mark


def sweep_data(cases: Sequence[Case], view: View) -> Iterator[_Data]:
    measured = [case for case in cases if case.rows_ms]
    arguments = [name for name in setting_names(measured) if name.startswith(SWEPT)]
    for axis in (*arguments, "batch", "size", "threads", "devices"):
        swept = series_along(axis, measured)
        name = axis.removeprefix(SWEPT) if axis in arguments else axis.capitalize()
        for each, title in zip(swept, titles_of([each[0] for each in swept]), strict=True):
            curves = _curves(_by(axis, each), axis, view)
            yield {"axis": axis, "name": name, "title": title, **curves}


def _by(axis: str, cases: Sequence[Case]) -> Sequence[Case]:
    """Numbers are put in order, and other values stay as they were given."""
    try:
        return sorted(cases, key=lambda case: float(setting_of(case, axis)))
    except ValueError:
        return cases


def _curves(cases: Sequence[Case], axis: str, view: View) -> _Data:
    """`layers` has the times of the table of cases, and `alone` those that Gains to goes by."""
    is_whole = all(case.model_ms for case in cases)
    tables = [{x.label: x for x in rows_in(case, view) if x.is_layer} for case in cases]

    def layers(time_of: Callable[[Case, Row], _Time]) -> list[_Data]:
        times = [
            {name: time_of(case, row) for name, row in table.items()}
            for case, table in zip(cases, tables, strict=True)
        ]
        shares: dict[str, float] = {}  # The largest at any step, as a depth changes the layers.
        for case, own in zip(cases, times, strict=True):
            for name, (ms, _) in own.items():
                if ms and case.rows_ms:
                    shares[name] = max(shares.get(name, 0), ms / case.rows_ms)
        costliest = sorted(shares, key=lambda name: -shares[name])[:_MOST_CURVES]
        return [_curve(name, [own.get(name, (None, "")) for own in times]) for name in costliest]

    is_traced = all(case.tracing for case in cases)
    has_both = any(case.tracing for case in cases) and all(case.has_alone for case in cases)
    return {
        "steps": [str(setting_of(case, axis)) for case in cases],
        "examples": [(case.batch or 1) if axis == "batch" else 1 for case in cases],
        "whole": "Whole model" if is_whole else "Sum of all rows",
        "model": [case.model_ms if is_whole else case.rows_ms for case in cases],
        "layerCount": len({name for table in tables for name in table}),
        "isTraced": is_traced,
        "layers": layers(_as_in_the_table),
        "alone": layers(lambda _, row: _alone(row)) if has_both else None,
    }


def _as_in_the_table(case: Case, row: Row) -> _Time:
    return (row.in_model_ms, in_model_mark(row)) if case.tracing else _alone(row)


def _alone(row: Row) -> _Time:
    return row.alone.typical_ms, alone_mark(row)


def _curve(name: str, times: Sequence[_Time]) -> _Data:
    cells = [time_cell(ms, mark) + mark for ms, mark in times]
    return {"name": name, "ms": [ms for ms, _ in times], "cells": cells}
