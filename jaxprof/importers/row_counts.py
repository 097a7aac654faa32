"""Counts a file's rows a line at a time, since parsing them takes a hundred times as long.

A count may fall short for an unusual layout. The rows are counted again once they are parsed.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxprof.importers.text import LONGEST_ROW, TextLine

MOST_LINES_OF_A_ROW = 20


class TableMarks(NamedTuple):
    start: str  # text in the line above the rows
    row: str  # a pattern that is found in each row
    end: str | None = None  # text in the line below them, if lines like rows may follow
    is_json: bool = False  # Then `start` is in each row, and a line may hold many.


def in_tables(lines: Iterable[str], kinds: Sequence[TableMarks]) -> Iterator[int]:
    """The number of rows in each line of a table."""
    table = None
    for line in lines:
        started = next((kind for kind in kinds if kind.start in line), None)
        table = started or table
        if table and table.is_json:
            yield len(re.findall(table.row, line))
        elif table and not started:
            if table.end and table.end in line:
                table = None
            elif re.search(table.row, line[:LONGEST_ROW]):
                yield 1


def in_csv(lines: Iterable[str], header: TextLine, delimiter: str) -> Iterator[int]:
    """1 for each row. Titles, empty rows and the later lines of a quoted cell do not count."""
    left = 0  # how many more lines an open quote may cover, since it may be a stray one
    for line in lines:
        is_odd = line.count('"') % 2
        if left:
            left = 0 if is_odd else left - 1
            continue
        left = MOST_LINES_OF_A_ROW - 1 if is_odd else 0
        if (is_odd or delimiter in line.strip(f"{delimiter} \n")) and header.text not in line:
            yield 1
