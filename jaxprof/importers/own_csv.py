"""jaxprof's own CSV, also after a spreadsheet has saved it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxprof.errors import RequestError, first_few
from jaxprof.importers.reading import Reading, doubt, number_rows, path_of
from jaxprof.importers.row_counts import MOST_LINES_OF_A_ROW
from jaxprof.importers.text import TextLine
from jaxprof.results.communication import Mesh, MeshDevice
from jaxprof.results.csv_columns import (
    CASE_COLUMNS,
    Cell,
    Values,
    cells_of,
    read_fields,
    unescape_formula,
)
from jaxprof.results.profile import BACKWARD, FORWARD, WAITING_ROWS, Case, Notice, Row
from jaxprof.results.row_fields import ROW_COLUMNS

# The columns that are read. The others are worked out again, or need what a CSV lacks.
_CELLS = {
    **cells_of(ROW_COLUMNS),
    **cells_of(CASE_COLUMNS),
    "case": Cell.WHOLE,
    "share": Cell.NUMBER,
    "partial": Cell.FLAG,
}
_TIMES = {"alone_ms", "in_model_ms"}
# A header with three of these names is jaxprof's, whatever it lacks.
_TELLING = {*_TIMES, *("layer", "case", "kind", "direction", "flops", "fused_into", "model_ms")}
_DELIMITERS = ",;\t"
# How people write that a value is unknown, and a spreadsheet's errors, such as #DIV/0!.
_UNKNOWN = re.compile(r"n/a|na|nan|null|none|-|\?|#[a-z][a-z/0]*[!?]?", re.IGNORECASE)
_TRUE = {"true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "1"}
# Text below the table has fewer cells than this.
_FEWEST_CELLS_OF_A_ROW = 5


class _Header(NamedTuple):
    position: int  # among the file's lines
    delimiter: str
    names: list[str]


@dataclass(frozen=True)
class _Record:
    """One line of the table."""

    line_number: int
    values: Values
    unread_columns: list[str]  # Their cells hold no number, so their values are unknown.


def read(lines: Sequence[TextLine]) -> Reading | None:
    header = _find_header(lines)
    if header is None:
        return None
    body = [(line, cells) for line, cells in _split_rows(lines, header) if any(cells)]
    has_decimal_commas = _has_decimal_commas(body, header)

    by_case: dict[tuple[int, int | None], list[_Record]] = {}
    unread, last_read, table = [], 0, 0
    for line, cells in body:
        if _as_names(cells) == header.names:  # Another file was pasted below.
            table += 1
            continue
        try:
            record = _parse_record(line, _by_name(cells, header), has_decimal_commas)
        except ValueError:
            unread.append((line, len(cells)))
        else:
            by_case.setdefault((table, record.values["case"]), []).append(record)
            last_read = line.number

    cases = [_make_case(records) for records in by_case.values()]
    is_partial = any(records[0].values["partial"] for records in by_case.values())
    fewest_cells = min(len(header.names), _FEWEST_CELLS_OF_A_ROW)
    inside = [line for line, count in unread if line.number < last_read or count >= fewest_cells]
    return Reading(cases, inside, is_partial=is_partial)


def explain_absence(lines: Sequence[TextLine]) -> None:
    """Raises RequestError for jaxprof's own header without a column that is needed."""
    for line in lines[:50]:
        for delimiter in _DELIMITERS:
            names = set(_as_names(_split_cells(line.text, delimiter)))
            if len(names & _TELLING) >= 3 or (names & _TIMES and len(names) > 1):
                raise _lacking_columns(names)


def _lacking_columns(names: set[str]) -> RequestError:
    lacking = []
    if "layer" not in names:
        lacking.append("`layer`")
    if names.isdisjoint(_TIMES):
        lacking.append("`in_model_ms` or `alone_ms`")
    return RequestError(
        f"This looks like jaxprof's CSV, but it has no column {', and no '.join(lacking)}.",
        "Put that column back, under that name.",
    )


# From lines to cells


def csv_header(lines: Sequence[TextLine]) -> tuple[TextLine, str] | None:
    """The header's line and the delimiter."""
    header = _find_header(lines)
    return (lines[header.position], header.delimiter) if header else None


def _find_header(lines: Sequence[TextLine]) -> _Header | None:
    for position, line in enumerate(lines):
        if "layer" not in line.text.lower():
            continue
        for delimiter in _DELIMITERS:
            names = _as_names(_split_cells(line.text, delimiter))
            if "layer" in names and not _TIMES.isdisjoint(names):
                return _Header(position, delimiter, names)
    return None


def _as_names(cells: Sequence[str]) -> list[str]:
    """`Alone ms` is the column `alone_ms`."""
    return ["_".join(cell.lower().split()) for cell in cells]


def _split_cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [text]


def _split_rows(lines: Sequence[TextLine], header: _Header) -> Iterator[tuple[TextLine, list[str]]]:
    """The first line of each row below the header, with the row's cells."""
    start = header.position + 1
    while start < len(lines):
        count = _count_lines_of_row(lines[start : start + MOST_LINES_OF_A_ROW], header)
        text = " ".join(line.text for line in lines[start : start + count])
        yield TextLine(lines[start].number, text), _split_cells(text, header.delimiter)
        start += count


def _count_lines_of_row(lines: Sequence[TextLine], header: _Header) -> int:
    """A quoted cell may go on over several lines. A stray quote spoils only its own line."""
    for count in range(1, len(lines) + 1):
        text = " ".join(line.text for line in lines[:count])
        if text.count('"') % 2 == 0:
            fits = count == 1 or len(_split_cells(text, header.delimiter)) <= len(header.names)
            return count if fits else 1
    return 1


def _by_name(cells: Sequence[str], header: _Header) -> dict[str, str]:
    """Raises ValueError if there are too many cells, or too few."""
    has_extra = any(cells[len(header.names) :])
    # Tabs at a line's end are often lost.
    is_short = any(header.names[len(cells) :]) and header.delimiter != "\t"
    if has_extra or is_short:
        raise ValueError("the cells do not fit the header")
    return dict(zip(header.names, cells, strict=False))


# From cells to values


def _has_decimal_commas(body: Sequence[tuple[TextLine, list[str]]], header: _Header) -> bool:
    for _, cells in body:
        for name, cell in zip(header.names, cells, strict=False):
            # Three digits after a comma could be thousands.
            if name.endswith("_ms") and re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", cell):
                return True
    if header.delimiter != ";":
        return False
    return not any(re.search(r";\d+\.\d+;", line.text) for line, _ in body)


def _parse_record(line: TextLine, cells: Mapping[str, str], has_decimal_commas: bool) -> _Record:
    """Raises ValueError for a garbled time, name or direction. Other such cells are unknown."""
    values: dict[str, object] = dict.fromkeys(_CELLS)
    unread_columns = []
    for name, cell in cells.items():
        text = unescape_formula(cell.strip()).strip()
        if not text or name not in _CELLS:
            continue
        if name.endswith("_ms"):
            text = text.removesuffix("ms")
        try:
            values[name] = _parse_cell(text, _CELLS[name], has_decimal_commas)
        except ValueError:
            if name in _TIMES and not _UNKNOWN.fullmatch(text):
                raise
            unread_columns.append(name)
    if values["layer"] is None or values["direction"] not in (None, FORWARD, BACKWARD):
        raise ValueError("the line names no layer of either pass")
    return _Record(line.number, values, sorted(unread_columns))


def _parse_cell(text: str, cell: Cell, has_decimal_commas: bool) -> object:
    if cell is Cell.TEXT:
        return text
    if cell is Cell.FLAG:
        return None if _UNKNOWN.fullmatch(text) else text.lower() in _TRUE
    if cell is not Cell.WHOLE:
        return _parse_number(text, has_decimal_commas, is_whole=False)
    if re.fullmatch(r"\d{1,25}", text):  # A float would round it.
        return int(text)
    return round(_parse_number(text, has_decimal_commas, is_whole=True))


def _parse_number(text: str, has_decimal_commas: bool, is_whole: bool) -> float:
    point, group = (",", ".") if has_decimal_commas else (".", ",")
    text = text.replace(" ", "")
    if re.fullmatch(rf"[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}\d+)?", text):
        if not (is_whole or point in text):
            raise ValueError("the separator could be of either kind")
        text = text.replace(group, "")
    if not re.fullmatch(r"\d{1,25}([.,]\d+)?([eE][-+]?\d{1,3})?", text):
        raise ValueError("not a number")
    value = float(text.replace(",", "."))
    if value >= 1e29:
        raise ValueError("too large to be saved")
    return value


# From values to a case


def _make_case(records: Sequence[_Record]) -> Case:
    rows = [
        Row(path=path_of(record.values["layer"]), **read_fields(record.values, ROW_COLUMNS))
        for record in records
    ]
    case = Case(
        rows=number_rows(sorted(rows, key=lambda row: row.index)),
        notes=["A CSV has no samples, kernels or peaks. --format json keeps the whole run."],
        warnings=list(_warnings(records)),
        **read_fields(records[0].values, CASE_COLUMNS),
    )
    if case.runtime is None and any(row.own_ms for row in rows):
        case = replace(case, runtime="unknown")
    if all(row.in_model_ms is None for row in rows):
        case = replace(case, tracing=None)
    if case.mesh:
        case = replace(case, mesh=_complete_mesh(case.mesh, case))
    return case


def _complete_mesh(mesh: Mesh, case: Case) -> Mesh:
    """A case without a whole model's time is one device of an imported trace."""
    if case.model_ms:
        return replace(mesh, shares_cores=case.platform == "cpu")
    if case.out_of_memory:
        return mesh
    compute_ms = sum(row.compute_ms or 0 for row in case.rows if row.layer not in WAITING_ROWS)
    return replace(mesh, members=[MeshDevice(case.device or "", compute_ms)])


def _warnings(records: Sequence[_Record]) -> Iterator[Notice]:
    share = sum(record.values["share"] or 0 for record in records)
    if share and abs(share - 1) > 0.01:
        message = f"The rows of this CSV hold {share:.0%} of their run's time."
        yield doubt("rows-missing", message, "Shares here are of those rows only.")
    cells = [
        f"{column} in line {record.line_number}"
        for record in records
        for column in record.unread_columns
    ]
    if cells:
        message = f"Some cells hold no number: {first_few(cells)}."
        yield doubt("unread-cell", message, "Those figures are unknown.")
