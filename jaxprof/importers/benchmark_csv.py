"""Puts the CSV of `benchmark_model` back as the tool wrote it, after a spreadsheet has saved it.

The tool quotes nothing. It writes a comma in a name as a tab, but leaves those in an op's type, as
in `Convolution (NHWC, QC8)`, so such a row has more cells than its header.
"""

import csv
import re
from collections.abc import Iterator, Sequence

from jaxprof.importers.text import NUMBER, TextLine

_KIND, _NAME = "node type", "name"
# In the tool's order. A table has those of the run order, or those of a summary.
_COLUMNS = (
    *(_KIND, "count", "start", "first", "avg_ms", "%", "avg %", "cdf%", "cdf %", "mem kb"),
    *("times called", _NAME),
)
_HEADING = re.compile(r"=+ .* =+|Number of nodes executed.*|Timings \(.*|Delegate internal.*")
_FIGURE = re.compile(rf"-?{NUMBER}%?")


def delimiter_of(lines: Sequence[TextLine]) -> str | None:
    """That of the first header. None if the log is no CSV."""
    for line in (line for line in lines if _KIND in line.text.lower()):
        for delimiter in ",;\t":
            if len(names := _names(_cells(line, delimiter))) > 1 and _KIND in names:
                return delimiter
    return None


def as_written(lines: Sequence[TextLine], delimiter: str) -> Iterator[TextLine]:
    """Undoes quotes, padding, decimal commas, and columns that were added or moved."""
    names: list[str] = []
    for line in lines:
        cells = _cells(line, delimiter)
        if heading := next((x for x in cells if _HEADING.fullmatch(x.strip())), None):
            cells = [heading]
        elif _KIND in _names(cells):
            names = _names(cells)
            cells = [name for name in _COLUMNS if name in names]
        elif names:
            cells = _in_tools_order(cells, names)
        cells = [x.strip().replace(",", ".") if _is_figure(x) else x for x in cells]
        if text := ",".join(cells).rstrip(",").replace("\t", ","):
            yield TextLine(line.number, text)


def _cells(line: TextLine, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.with_margins.strip(" ") or line.text], delimiter=delimiter))
    except csv.Error:
        return [line.text]


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _is_figure(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(cell.strip()))


def _in_tools_order(cells: list[str], names: list[str]) -> list[str]:
    """A line that does not fit its header becomes one cell, so that none of it is misread."""
    own = [name for name in _COLUMNS if name in names]
    if names[: len(own)] == own and not any(names[len(own) :]):
        return cells
    added = [at for at, name in enumerate(names) if name not in own or name in names[:at]]
    added = [at for at in added if any(names[at:])]  # The others are padding.
    # A spreadsheet adds a column at one place in all rows. A script goes by each row's own cells.
    in_sheet = (
        [cell for at, cell in enumerate(cells) if at not in added],
        [name for at, name in enumerate(names) if at not in added],
    )
    readings = [in_sheet, (cells, names)]
    if len(cells) != len(names):
        readings.reverse()
    for own_cells, own_names in readings:
        if row := _fitted(own_cells, own_names):
            return [row[name] for name in own]
    return [" ".join(cells).replace(",", " ").strip()]


def _fitted(cells: list[str], names: list[str]) -> dict[str, str] | None:
    first = end = names.index(_KIND)
    kind = ""
    while end < len(cells) and (end == first or kind.count("(") > kind.count(")")):
        end += 1
        kind = ",".join(cells[first:end])
    pairs = zip(names, [*cells[:first], kind, *cells[end:]], strict=False)
    row = dict(reversed(list(pairs)))  # Of two columns of one name, the first counts.
    own = [name for name in names if name in _COLUMNS]
    has_figures = all(_is_figure(row.get(x, "")) for x in own if x not in (_KIND, _NAME))
    has_words = not _is_figure(kind) and all(row.get(name) for name in own)
    return row if has_figures and has_words else None
