"""What a table says of a case on several devices: its columns, totals and notes."""

from collections.abc import Collection, Iterator, Sequence

from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.communication import MeshDevice
from jaxprof.results.profile import UNUSED_ROW, WAITING_ROWS, Case, Row, total

# By their names in --columns: the title, the row's field, and the rank for a narrow terminal.
COLUMNS = {
    "compute": ("Compute", "compute_ms", 8),
    "comm": ("Comm", "comm_ms", 9),
    "exposed": ("Exposed", "comm_exposed_ms", None),
    "wait": ("Wait", "comm_wait_ms", 6),
    "comm_bytes": ("Sent", "comm_bytes", 7),
}
_MOST_LISTED = 4


def column(name: str, case: Case, rows: Sequence[Row]) -> Column:
    title, field, rank = COLUMNS[name]

    def cell(row: Row) -> str:
        value = getattr(row, field)
        is_silent = case.devices == 1 or (row.comm_bytes == 0 and not row.comm_ms)
        is_absent = (row.fused_into and not value) if name == "compute" else is_silent
        if is_absent or row.layer in (*WAITING_ROWS, UNUSED_ROW):
            return "-"
        return units.byte_count(value) if name == "comm_bytes" else units.duration(value)

    def is_estimate(row: Row) -> bool | None:
        return row.compute_estimated if name == "compute" else row.comm_estimated

    cells = list(map(cell, rows))
    marks = [
        ESTIMATE_MARK if is_estimate(row) and text != "-" and name != "comm_bytes" else ""
        for row, text in zip(rows, cells, strict=True)
    ]
    return Column(title, cells, numeric=True, hide_rank=rank, marks=marks)


def exposed_ms(case: Case) -> float:
    return sum(row.comm_exposed_ms or 0 for row in case.rows)


def summary(case: Case) -> str:
    time_ms = sum(row.comm_ms or 0 for row in case.rows)
    share = f" ({exposed_ms(case) / case.rows_ms:.0%} of all rows)" if case.rows_ms else ""
    return f"{units.duration(time_ms)}, of which {units.duration(exposed_ms(case))} exposed{share}"


def totals(case: Case) -> Iterator[tuple[str, str]]:
    if case.communicates:
        sent = units.byte_count(sum(row.comm_bytes or 0 for row in case.rows))
        yield "Communication", f"{summary(case)}; {sent} in messages"
        time_ms = sum(row.comm_ms or 0 for row in case.rows)
        if (wait_ms := total(row.comm_wait_ms for row in case.rows if row.comm_ms)) is not None:
            transfer = units.duration(max(time_ms - wait_ms, 0))
            yield (
                "Transfer",
                f"{transfer}; the other {units.duration(wait_ms)} is a wait for the slowest device",
            )
    elif case.mesh and any(row.comm_ms is not None for row in case.rows):
        yield "Communication", "none"
    members = case.mesh.members if case.mesh else []
    if len(members) > _MOST_LISTED:
        ordered = sorted(members, key=lambda each: each.compute_ms)
        yield "Compute", f"from {_compute_time(ordered[0])} to {_compute_time(ordered[-1])}"
    elif len(members) > 1:
        yield "Compute", ", ".join(map(_compute_time, members))


def _compute_time(device: MeshDevice) -> str:
    return f"{units.duration(device.compute_ms)} on {device.name}"


def notes(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[Note]:
    if not case.mesh:
        if case.devices == 1 and not COLUMNS.keys().isdisjoint(names):
            yield Note("One device ran it, so there is no communication.")
        return
    if case.mesh.shares_cores:
        yield Note(
            "These CPU devices share this machine's cores, so times show where communication is, "
            "and not how fast real devices would be.",
            is_legend=True,
        )
    if not case.is_imported_trace:
        yield Note(
            "Times are averages over the devices, and memory is per device. Parameters and FLOPs "
            "are totals over all devices; the roofline estimates one device's part.",
            is_legend=True,
        )
    elif not case.is_one_of_several:
        flops = ", and FLOPs are per device" if any(row.flops for row in case.rows) else ""
        yield Note(f"Times are averages over the devices{flops}.", is_legend=True)
    if case.communicates and case.has_alone and "flop_rate" in names:
        yield Note(
            "For a row that communicates, rates use its compute time in the model instead of "
            "Alone.",
            is_legend=True,
        )
    if "exposed" in names and case.communicates:
        yield Note(
            "Comm is the time in collectives, and Exposed is the part of it that no compute "
            "overlaps. In model is Compute plus Exposed. Sent is the size of the messages.",
            is_legend=True,
        )
    combined = [k for row in case.rows for k in row.kernels if k.collective and k.shares]
    if combined and any(row.comm_estimated for row in rows):
        yield Note(
            f"{ESTIMATE_MARK} An estimate: XLA combined several layers' collectives in one, and "
            "its time is split in proportion to their bytes.",
            is_legend=True,
        )
