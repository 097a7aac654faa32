"""Every column that a case's table can have, by the name that `--columns` has for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath

from jaxprof.analysis.column_names import GROUPS
from jaxprof.analysis.kernel_kinds import transposed_share
from jaxprof.analysis.roofline import Roofline, RooflinePoint
from jaxprof.analysis.usage import gflops_per_watt, has_memory_peak
from jaxprof.analysis.views import BLOCK_KIND, View, ViewRow, cannot_sort, times_of_members
from jaxprof.reports import units
from jaxprof.reports.sheet import Column
from jaxprof.reports.tables import communication, time_columns
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.profile import FORWARD, OVERHEAD_ROWS, Case, Row, format_shape, most

PEAK_MARK = "<"
_SORTED_COLUMNS = {"memory": "at_peak", "peak": "peak"}
_KNOWN_WITHOUT_RUNNING = {"flops", "bytes", "intensity", "mnk", *GROUPS["memory"]} - {"temp"}


def key_columns(rows: Sequence[Row], has_backward: bool) -> list[Column]:
    numbers = [str(row.index) for row in rows]
    names, sources = [row.layer for row in rows], [row.source for row in rows]
    columns = [
        Column("#", numbers, numeric=True, is_key=True),
        Column("Layer", names, wraps=True, is_key=True, links=sources),
    ]
    if has_backward:
        passes = [row.direction if row.is_layer and not row.is_update else "-" for row in rows]
        columns.append(Column("Pass", passes, is_key=True))
    return columns


def shown_names(case: Case, chosen: Sequence[str]) -> list[str]:
    """The names of the columns to show. A group gives only the columns that apply to the case."""
    names = [
        name
        for each in chosen
        for name in GROUPS.get(each, [each])
        if each not in GROUPS or _applies(name, case)
    ]
    if case.tool and "time" in names:  # The time column already shows the tool's statistic.
        names = [name for name in names if name != case.statistic or name in chosen]
    if not case.tracing:  # Without a trace, "time" and "alone" are one column.
        names = ["time" if name == "alone" else name for name in names]
    elif all(row.alone_ms is None for row in case.rows):
        names = ["time" if name == "alone" and name not in chosen else name for name in names]
    return list(dict.fromkeys(names if chosen else _usual_names(case)))


def names_in_view(case: Case, view: View) -> list[str]:
    """The columns that the view asks for, and the one that it sorts by if that is a rare one."""
    names = shown_names(case, view.columns)
    sorted_by = _SORTED_COLUMNS.get(view.sort)
    if sorted_by and sorted_by not in names and not cannot_sort(case, view):
        is_usual = "time" in names and not view.columns  # Share stays last, beside its bars.
        names.insert(names.index("time") if is_usual else len(names), sorted_by)
    return names


def _applies(name: str, case: Case) -> bool:
    if name in communication.COLUMNS:
        return case.mesh is not None or case.communicates
    if name == "at_peak":
        return has_memory_peak(case)
    if name == "saved":
        return case.has_backward
    return name in _KNOWN_WITHOUT_RUNNING or (
        case.runtime is not None and not (name in ("temp", "first_call") and case.method.per_kernel)
    )


def _usual_names(case: Case) -> list[str]:
    if case.tool:
        return _known_names(case)
    rows, is_measured = case.rows, case.runtime is not None
    has_shapes = any(row.params is not None for row in rows)  # An imported trace has no shapes.
    types = {_type_of(row) for row in rows} - {"-", "int32", "bool"}
    wanted = {
        "kind": True,
        **dict.fromkeys(("input", "output"), has_shapes),
        "calls": has_shapes and any(row.calls != 1 for row in rows if row.is_layer),
        "params": has_shapes,
        "flops": any(row.params is not None or row.flops for row in rows),
        "bytes": has_shapes and not is_measured,
        "lower_bound": case.chip,
        "at_peak": case.out_of_memory and has_memory_peak(case),
        "type": case.method.per_kernel and (case.quantize or len(types) > 1),
        "time": is_measured,
        **dict.fromkeys(("compute", "comm", "exposed", "comm_bytes"), case.communicates),
        "per_call": is_measured and any((row.calls or 1) > 1 for row in rows),
        "spread": is_measured and (not case.tracing or case.tracing.calls),
        "alone": case.tracing and any(row.alone_ms is not None for row in rows),
        "share": is_measured,
        "ran_by": len({row.ran_by for row in rows} - {None}) > 1,
        "watts": case.power and not case.power.is_assumed,
        "joules": case.power or case.energy_missing,
        "own_error": any(row.own_error is not None for row in rows),
        "error": any(row.error is not None for row in rows),
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _known_names(case: Case) -> list[str]:
    """Another tool's table has the columns that the tool gave."""
    rows = case.rows
    statistics = [name for name in ("mean", "p90", "p99", "max") if name != case.statistic]
    known = {
        "kind": any(row.kind not in ("unknown", "split") for row in rows),
        "input": any(row.input_shapes for row in rows),
        "output": any(row.output_shapes for row in rows),
        "calls": any((row.calls or 1) > 1 for row in rows),
        "flops": any(row.flops for row in rows),
        "ran_by": len({row.ran_by for row in rows} - {None}) > 1,
        "time": True,
        **{name: any(getattr(row.alone, f"{name}_ms") for row in rows) for name in statistics},
        "share": True,
    }
    return [name for name, is_known in known.items() if is_known]


def kind_cell(row: Row) -> str:
    share = transposed_share(row)
    return f"{row.kind}, {share:.0%} transpose" if share else row.kind


def flops_cell(row: Row) -> str:
    return units.at_least(units.count(row.least_flops or row.flops), not row.least_flops)


class Columns:
    """Makes the columns for `lines`. `all_rows` are all the case's rows at the view's depth."""

    def __init__(self, case: Case, lines: Sequence[ViewRow], all_rows: Sequence[Row]) -> None:
        self._case, self._lines, self._all_rows = case, lines, all_rows
        self._rows = [line.row for line in lines]

    def column(self, name: str) -> Column:
        layers, timed, roofline = self._layer_cells, self._timed_cells, self._roofline_cells

        def shapes(own: Sequence[Sequence[int]]) -> str:
            return units.shapes(own) if own or not self._case.tool else units.UNKNOWN

        match name:
            case "kind":
                return Column("Kind", list(map(kind_cell, self._rows)), hide_rank=2)
            case "source":
                files = layers(lambda r: PurePath(r.source).name if r.source else "-")
                return Column("Source", files, links=[row.source for row in self._rows])
            case "count":
                counts = [
                    str(len(line.members)) if line.row.is_layer and line.members else "-"
                    for line in self._lines
                ]
                return Column("Count", counts, numeric=True)
            case "range":
                ranges = [_range(self._case, line) for line in self._lines]
                return Column("Each", ranges, numeric=True, hide_rank=6)
            case "input":
                return Column("Input", layers(lambda r: shapes(r.input_shapes)), hide_rank=1)
            case "output":
                return Column("Output", layers(lambda r: shapes(r.output_shapes)), hide_rank=4)
            case "calls":
                return Column("Calls", layers(self._calls), numeric=True)
            case "params":
                return Column(
                    "Params", layers(lambda r: units.count(r.params)), numeric=True, hide_rank=3
                )
            case "flops":
                return Column("FLOPs", layers(flops_cell), numeric=True, hide_rank=5)
            case "bytes":
                sizes = layers(lambda row: units.byte_count(row.bytes))
                return Column("Bytes", sizes, numeric=True, hide_rank=6)
            case "type":
                return Column("Type", list(map(_type_of, self._rows)), hide_rank=8)
            case "ran_by":
                return Column("Ran by", timed(lambda r: r.ran_by or units.UNKNOWN), hide_rank=3)
            case "error":
                errors = [units.error(row.error) if row.is_layer else "-" for row in self._rows]
                return Column("Error", errors, numeric=True, hide_rank=10)
            case "own_error":
                errors = [
                    units.error(r.own_error) if _has_own_error(r) else "-" for r in self._rows
                ]
                return Column("Own error", errors, numeric=True, hide_rank=9)
            case "weights":
                return self._memory_column("Weights", lambda row: row.weight_bytes)
            case "output_bytes":
                return self._memory_column("Outputs", lambda row: row.output_bytes)
            case "temp":
                return self._memory_column("Temp", lambda row: row.temp_bytes)
            case "saved":
                return self._saved_column()
            case "live":
                peak = peak_row(self._case, self._all_rows)
                marks = [PEAK_MARK if peak and row.key == peak.key else "" for row in self._rows]
                return replace(self._memory_column("Live", lambda row: row.live_bytes), marks=marks)
            case "at_peak":
                return self._memory_column("At peak", lambda row: row.at_peak_bytes)
            case "lower_bound":
                times = [
                    units.duration(r.lower_bound_ms) if r.is_layer else "-" for r in self._rows
                ]
                return Column("At least", times, numeric=True)
            case "intensity":
                ratios = (each.flops_per_byte for each in self._roofline_points)
                cells = [
                    units.number(ratio) if row.is_layer and not row.is_merged else "-"
                    for row, ratio in zip(self._rows, ratios, strict=True)
                ]
                return Column("FLOP/B", cells, numeric=True)
            case "mnk":
                return Column("MxNxK", layers(lambda r: format_shape(r.mnk) if r.mnk else "-"))
            case "flop_rate":
                return Column(
                    "FLOP/s", roofline(lambda each: units.count(each.flops_per_s)), numeric=True
                )
            case "byte_rate":
                return Column(
                    "GB/s", roofline(lambda each: units.giga(each.bytes_per_s)), numeric=True
                )
            case "peak":
                return Column(
                    "Of peak", roofline(lambda each: units.percent(each.share, 0)), numeric=True
                )
            case "bound":
                return Column("Bound", roofline(lambda each: each.bound or units.UNKNOWN))
            case "watts":
                return self._energy_column("Power", lambda row: units.power(row.watts), 4)
            case "joules":
                return self._energy_column("Energy", lambda row: units.energy(row.energy_mj), 9)
            case "efficiency":
                return self._energy_column("GFLOP/s/W", _efficiency, 4)
        if name in communication.COLUMNS:
            return communication.column(name, self._case, self._rows)
        return time_columns.column(name, self._case, self._lines)

    @cached_property
    def _roofline_points(self) -> list[RooflinePoint]:
        return list(map(Roofline(self._case).place_of, (line.rated for line in self._lines)))

    def _calls(self, row: Row) -> str:
        if row.calls is None:
            is_unknown = row.kind != BLOCK_KIND and bool(self._case.inputs)
            return units.UNKNOWN if is_unknown else "-"
        return str(row.calls) if row.is_layer else "-"

    def _layer_cells(self, cell: Callable[[Row], str]) -> list[str]:
        return ["-" if row.layer in OVERHEAD_ROWS else cell(row) for row in self._rows]

    def _timed_cells(self, cell: Callable[[Row], str]) -> list[str]:
        return [cell(row) if _has_own_time(row) else "-" for row in self._rows]

    def _roofline_cells(self, cell: Callable[[RooflinePoint], str]) -> list[str]:
        return [
            cell(place) if row.is_layer and _has_own_time(row) else "-"
            for row, place in zip(self._rows, self._roofline_points, strict=True)
        ]

    def _memory_column(self, title: str, size: Callable[[Row], int | None]) -> Column:
        def cell(row: Row) -> str:
            is_absent = size(row) is None and (row.is_merged or not row.is_layer)
            return "-" if is_absent else units.byte_count(size(row))

        return Column(title, list(map(cell, self._rows)), numeric=True)

    def _saved_column(self) -> Column:
        column = self._memory_column("Saved", lambda row: row.saved_bytes)
        applies = [self._case.has_backward and row.direction == FORWARD for row in self._rows]
        cells = [cell if fits else "-" for cell, fits in zip(column.cells, applies, strict=True)]
        return replace(column, cells=cells)

    def _energy_column(self, title: str, cell: Callable[[Row], str], hide_rank: int) -> Column:
        cells = self._timed_cells(cell)
        marks = [
            ESTIMATE_MARK if row.watts_estimated and text != "-" else ""
            for row, text in zip(self._rows, cells, strict=True)
        ]
        return Column(title, cells, numeric=True, hide_rank=hide_rank, marks=marks)


def _range(case: Case, line: ViewRow) -> str:
    times = times_of_members(case, line)
    if len(times) < 2:
        return "-"
    return f"{units.duration(min(times), 2)} to {units.duration(max(times), 2)}"


def peak_row(case: Case, rows: Sequence[Row]) -> Row | None:
    """The first row during which the most memory is alive. None if a filter left that row out."""
    peak = most(row.live_bytes for row in case.rows)
    return next((row for row in rows if peak is not None and row.live_bytes == peak), None)


def _has_own_time(row: Row) -> bool:
    is_in_another = row.fused_into is not None and row.own_ms is None
    return not (is_in_another or row.own_ms == 0 or row.calls == 0)


def _has_own_error(row: Row) -> bool:
    is_elsewhere = row.fused_into or row.kind == BLOCK_KIND or row.own_ms == 0
    return row.is_layer and (row.own_error is not None or not is_elsewhere)


def _efficiency(row: Row) -> str:
    return units.number(gflops_per_watt(row.flops, row.energy_mj)) if row.is_layer else "-"


def _type_of(row: Row) -> str:
    weights = f"/{row.weight_dtype}" if row.weight_dtype not in (None, row.compute_dtype) else ""
    return f"{row.compute_dtype or '-'}{weights}".replace("float", "f")
