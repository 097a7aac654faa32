"""The tables that `benchmark_model` prints, with spaces or with commas."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprof.importers.benchmark_csv import as_written, delimiter_of
from jaxprof.importers.text import (
    NUMBER,
    TextLine,
    fact,
    integer_fact,
    number,
    table,
    until,
)

_RUN_ORDER, _BY_TYPE = r"=+ Run Order =+", r"=+ Summary by node type =+"
_CSV_HEADER = "node type,.*"
_HEADER = rf"\[[Nn]ode type\].*|{_CSV_HEADER}"
_END = rf"{_HEADER}|=+ .* =+|Number of nodes executed.*|Timings \(.*|Delegate internal.*"
_RESEMBLES = r"\d%[\s,]+\S+%|^[A-Z][A-Z_0-9]+[\s,]+\d"
# The table of these set-up steps has the same header as the table of ops.
_SETTING_UP = ("AllocateTensors", "ModifyGraphWithDelegate")


@dataclass(frozen=True)
class OpTiming:
    """One line of a table. In a summary by type, a line stands for all the nodes of one type."""

    kind: str
    name: str
    first_ms: float | None
    mean_ms: float
    percent: float
    calls: int
    nodes: int


@dataclass(frozen=True)
class OpTable:
    ops: list[OpTiming]
    unread: list[TextLine]
    is_by_type: bool
    is_delegates: bool  # whether the table has the ops inside a delegate
    stated_count: int | None
    runs: int | None
    last_ms: float | None  # `curr` in the line of timings


def op_tables(log: Sequence[TextLine]) -> list[OpTable] | None:
    """The tables in run order, or else the summaries. None if the log has neither title."""
    if delimiter := delimiter_of(log):
        log = list(as_written(log, delimiter))
    found = None
    for title in (_RUN_ORDER, _BY_TYPE):
        if starts := [at for at, line in enumerate(log) if line.match(title)]:
            ends = [*starts[1:], len(log)]
            tables = (_table(log, *span, title) for span in zip(starts, ends, strict=True))
            if found := [x for x in tables if any(op.kind not in _SETTING_UP for op in x.ops)]:
                break
    return found


def _table(log: Sequence[TextLine], start: int, end: int, title: str) -> OpTable:
    section = log[start:end]
    has_header = len(section) > 1 and bool(section[1].match(_HEADER))
    is_csv = has_header and bool(section[1].match(_CSV_HEADER))
    # The next table has the same header, and the same ops again.
    body = until(section[2:] if has_header else section[1:], _END)
    found = table(body, _row_pattern(title == _BY_TYPE, is_csv), _RESEMBLES)
    last_us = fact(section, rf"Timings \(microseconds\): count=\d+ curr=({NUMBER})")
    return OpTable(
        ops=[_op(each.groupdict()) for each in found.rows],
        unread=found.unread,
        is_by_type=title == _BY_TYPE,
        is_delegates=bool(start and log[start - 1].match("Delegate internal.*")),
        stated_count=integer_fact(section, r"Number of nodes executed: (\d{1,9})"),
        runs=integer_fact(section, r"Timings \(microseconds\): count=(\d{1,9}).*"),
        last_ms=number(last_us) / 1000 if last_us else None,
    )


def _row_pattern(is_by_type: bool, is_csv: bool) -> str:
    """Later versions have no start column, and the memory that an op takes can be negative."""
    gap, value = (",", NUMBER.replace("[.,]", r"\.")) if is_csv else (" ", NUMBER)
    first = r"(?P<nodes>\d{1,9})" if is_by_type else rf"(?:-?{value}{gap})?(?P<first>{value})"
    cells = ["(?P<kind>.+?)", first, f"(?P<mean>{value})", f"(?P<percent>{value})%", f"{value}%"]
    cells += [f"-?{value}", r"(?P<calls>\d{1,9})"]
    if not is_by_type:
        cells.append("(?P<name>.+)")
    return gap.join(cells)


def _op(cells: dict[str, str]) -> OpTiming:
    return OpTiming(
        kind=cells["kind"],
        name=cells.get("name", cells["kind"]).strip(),
        first_ms=number(cells["first"]) if "first" in cells else None,
        mean_ms=number(cells["mean"]),
        percent=number(cells["percent"]),
        calls=int(cells["calls"]),
        nodes=int(cells.get("nodes", 1)),
    )
