"""The batch, or the number of devices, at which a layer or the model stops gaining from more."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from jaxprof.analysis.views import View, rows_in
from jaxprof.results.case_selection import SWEPT, set_by_sweep, setting_names, setting_of
from jaxprof.results.profile import Case, RowKey

# Less than this is within a layer's usual noise, and not worth more memory or more devices.
NOTABLE_GAIN = 0.10
AXES = ("batch", "devices")


@dataclass(frozen=True)
class Saturation:
    level: int  # the smallest batch or device count whose time for each example is near the best
    still_gains: bool  # `level` is the largest that was measured


def series_along(axis: str, cases: Sequence[Case]) -> list[list[Case]]:
    """The sets of cases that differ in this one setting, and ran on one kind of machine."""
    varying = {axis, *set_by_sweep(cases)} if axis.startswith(SWEPT) else {axis}
    fixed = [name for name in setting_names(cases) if name not in varying]
    series: dict[Hashable, list[Case]] = {}
    for case in cases:
        if setting_of(case, axis):
            key = tuple(setting_of(case, name) for name in fixed)
            series.setdefault((key, case.hardware), []).append(case)
    return [each for each in series.values() if len({setting_of(x, axis) for x in each}) > 1]


def measured_series(axis: str, cases: Sequence[Case]) -> list[list[Case]]:
    measured = [
        case for case in cases if case.model_ms or (case.tool and not _warns(case, "cumulative"))
    ]
    return series_along(axis, [case for case in measured if not _warns(case, "cold-run")])


def _warns(case: Case, code: str) -> bool:
    return any(warning.code == code for warning in case.warnings)


def of_model(axis: str, series: Sequence[Case]) -> Saturation | None:
    return _saturation(axis, {getattr(case, axis): case.model_ms for case in series})


def of_layers(axis: str, series: Sequence[Case], view: View) -> dict[RowKey, Saturation]:
    """Each layer's saturation, by its times alone if it has any: fusion changes along a sweep."""
    times: dict[RowKey, dict[int, float | None]] = {}
    for case in series:
        for row in rows_in(case, view):
            if row.is_layer:
                times.setdefault(row.key, {})[getattr(case, axis)] = row.own_ms
    complete = {key: each for key, each in times.items() if len(each) == len(series)}
    return {key: found for key, each in complete.items() if (found := _saturation(axis, each))}


def _saturation(axis: str, times_ms: Mapping[int, float | None]) -> Saturation | None:
    """A larger batch has more examples, while more devices split the same batch."""
    each_ms = {at: ms / (at if axis == "batch" else 1) for at, ms in times_ms.items() if ms}
    if len(each_ms) < len(times_ms):
        return None
    enough_ms = (1 + NOTABLE_GAIN) * min(each_ms.values())
    level = min(at for at, time in each_ms.items() if time <= enough_ms)
    return Saturation(level, level == max(each_ms))
