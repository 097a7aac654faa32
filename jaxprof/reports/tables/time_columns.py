"""The columns of a table that hold times, and the lines of `--kernels`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from jaxprof.analysis.trust import is_rough
from jaxprof.analysis.views import BLOCK_KIND, ViewRow
from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Remark, Sheet
from jaxprof.results.communication import Collective
from jaxprof.results.profile import UNUSED_ROW, Case, Kernel, Row

FLOOR_MARK, NOISY_MARK, ESTIMATE_MARK = "*", "~", "^"
_IN_MODEL, _TIME, _SHARE = "In model", "Time", "Share"
_TITLES = {"median": "Time", "mean": "Mean", "min": "Min"}

_Cell = TypeVar("_Cell")


def column(name: str, case: Case, lines: Sequence[ViewRow]) -> Column:
    def cells(cell: Callable[[ViewRow], str]) -> list[str]:
        return [
            "-" if line.row.layer == UNUSED_ROW or _is_all_fused(line.row) else cell(line)
            for line in lines
        ]

    def spread(line: ViewRow) -> str:
        timing = line.row.in_model if case.tracing else line.row.alone
        is_sum = (line.row.kind == BLOCK_KIND or len(line.members) > 1) and not timing.bursts
        is_nothing = case.time_of(line.row) == 0
        return "-" if is_sum or is_nothing else units.percent(timing.spread, 0)

    def per_call(line: ViewRow) -> str:
        row = line.row
        is_absent = (
            not row.is_layer or row.calls == 0 or (row.calls is None and row.kind == BLOCK_KIND)
        )
        return "-" if is_absent else units.duration(case.time_per_call(row))

    rows = [line.row for line in lines]
    match name:
        case "time" if case.tracing:
            times = cells(lambda line: time_cell(line.row.in_model_ms, in_model_mark(line.row)))
            return Column(
                _IN_MODEL, times, numeric=True, marks=[in_model_mark(row) for row in rows]
            )
        case "time" | "alone":
            title = _TIME if case.method.keeps_fusion and not case.tracing else "Alone"
            return _alone_column(rows, _TITLES[case.statistic] if case.tool else title)
        case "per_call":
            mark_of = in_model_mark if case.tracing else alone_mark
            marks = [mark_of(row) if row.calls and row.is_layer else "" for row in rows]
            return Column("Per call", cells(per_call), numeric=True, hide_rank=7, marks=marks)
        case "spread":
            return Column("Spread", cells(spread), numeric=True, hide_rank=6)
        case "share":
            return Column(_SHARE, cells(lambda line: units.percent(line.share)), numeric=True)
        case "cumulative_share":
            return Column(
                "Cum.", cells(lambda line: units.percent(line.cumulative_share)), numeric=True
            )
    return _statistic_column(name, case, rows)


def _statistic_column(name: str, case: Case, rows: Sequence[Row]) -> Column:
    """A statistic of the times alone, or if the case has none, of the times in the model."""
    has_alone = case.has_alone

    def cell(row: Row) -> str:
        timing = row.alone if has_alone else row.in_model
        if timing.median_ms is None and (row.fused_into or not row.is_layer):
            return "-"
        if name == "samples":
            return units.count(timing.samples)
        return units.duration(getattr(timing, f"{name}_ms"))

    title = name if name[1].isdecimal() else name.replace("_", " ").capitalize()
    return Column(title, list(map(cell, rows)), numeric=True)


def _alone_column(rows: Sequence[Row], title: str) -> Column:
    times = [
        time_cell(row.alone.typical_ms, alone_mark(row))
        if (row.is_layer and not row.is_merged) or row.alone_ms is not None
        else "-"
        for row in rows
    ]
    return Column(title, times, numeric=True, marks=[alone_mark(row) for row in rows])


def time_cell(milliseconds: float | None, mark: str) -> str:
    """A noisy time shows one digit fewer."""
    return units.duration(milliseconds, 2 if mark == NOISY_MARK else 3)


def _is_all_fused(row: Row) -> bool:
    return row.in_model_ms is None and row.fused_into is not None


def in_model_mark(row: Row) -> str:
    if row.in_model_estimated:
        return ESTIMATE_MARK
    return NOISY_MARK if is_rough(row.in_model) else ""


def alone_mark(row: Row) -> str:
    if row.on_floor:
        return FLOOR_MARK
    return NOISY_MARK if is_rough(row.alone) else ""


def fusion_remarks(rows: Sequence[Row], all_rows: Sequence[Row]) -> list[Remark | None] | None:
    by_name = {row.layer: row for row in reversed(all_rows)}
    by_key = {row.key: row for row in all_rows}

    def remark(row: Row) -> Remark | None:
        if row.fused_into is None or row.host_key is None:
            return None
        host = by_key.get(row.host_key, by_name.get(row.fused_into))
        text = row.fused_into
        if row.fused_into_direction and not (host and host.is_update):
            text += f" ({row.fused_into_direction})"
        return Remark(text, text if host is None else f"#{host.index}")

    remarks = [remark(row) for row in rows]
    return remarks if any(remarks) else None


def with_kernels(sheet: Sheet, case: Case, lines: Sequence[ViewRow]) -> Sheet:
    """Adds a line for each kernel beneath its row."""
    whole = case.rows_ms
    cells: dict[str, Callable[[Kernel], str]] = {
        "Layer": lambda kernel: _describe_kernel(kernel, is_slice=case.method.per_kernel),
        "Kind": lambda kernel: "" if case.method.per_kernel else kernel.operation,
        _IN_MODEL: lambda kernel: units.duration(kernel.time_ms),
        _TIME: lambda kernel: units.duration(kernel.time_ms),
        _SHARE: lambda kernel: units.percent(kernel.time_ms / whole if whole else None),
        "Comm": lambda kernel: units.duration(x.time_ms) if (x := kernel.collective) else "",
        "Exposed": lambda kernel: units.duration(kernel.time_ms) if kernel.collective else "",
        "Sent": lambda k: units.byte_count(x.bytes * k.launches) if (x := k.collective) else "",
        "Wait": lambda kernel: units.duration(x.wait_ms) if (x := kernel.collective) else "",
    }

    def expand(values: Sequence[_Cell], below: Callable[[Kernel], _Cell]) -> list[_Cell]:
        pairs = zip(values, lines, strict=True)
        return [item for value, line in pairs for item in (value, *map(below, line.row.kernels))]

    columns = [
        replace(
            column,
            cells=expand(column.cells, cells.get(column.title, lambda _: "")),
            links=column.links and expand(column.links, lambda _: None),
            marks=column.marks and expand(column.marks, partial(_kernel_mark, column.title)),
        )
        for column in sheet.columns
    ]
    return replace(
        sheet,
        columns=columns,
        bars=sheet.bars and expand(sheet.bars, lambda _: None),
        remarks=sheet.remarks and expand(sheet.remarks, lambda _: None),
    )


def _kernel_mark(title: str, kernel: Kernel) -> str:
    return ESTIMATE_MARK if title == _IN_MODEL and kernel.is_estimate else ""


def _describe_kernel(kernel: Kernel, is_slice: bool) -> str:
    shorten = str if is_slice else _function_name
    functions = ", ".join(dict.fromkeys(map(shorten, kernel.device_kernels)))
    if collective := kernel.collective:
        return f"  > {_describe_collective(collective, kernel)}"
    light = [layer for layer in kernel.also_holds if layer not in kernel.shares]
    facts = [
        kernel.operation if is_slice else "",
        f"x{kernel.launches}" if kernel.launches > 1 else "",
        f"[{functions}]" if functions else "",
        f"shared by {', '.join(kernel.shares)}" if kernel.shares else "",
        f"with {', '.join(light)}" if light else "",
        f"for {kernel.serves}" if kernel.serves else "",
    ]
    return " ".join(["  >", shorten(kernel.name), *filter(None, facts)])


def _describe_collective(collective: Collective, kernel: Kernel) -> str:
    group = plural(collective.devices, "device") if collective.devices else "all devices"
    over = f"{', '.join(collective.axes)} ({group})" if collective.axes else group
    size = units.byte_count(collective.bytes)
    if kernel.launches > 1:
        size += f" x{kernel.launches}"
    bandwidth = units.giga(collective.bus_bytes_per_s(kernel.launches))
    shared = f", shared by {len(kernel.shares)} rows" if kernel.shares else ""
    # A kernel's name nearly always says its kind, but may be that of a fusion or a primitive.
    kind = "" if kernel.name.startswith(collective.kind) else f" ({collective.kind})"
    return f"{kernel.name}{kind} over {over}, {size}, bus {bandwidth} GB/s{shared}"


def _function_name(kernel: str) -> str:
    """A C++ kernel's name without its template and parameters, which can be very long."""
    bare = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"(?<=.)[<(]", bare, maxsplit=1)[0]
