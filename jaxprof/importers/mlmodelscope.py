"""MLModelScope's table of layers, copied from its page or downloaded as CSV."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.importers import doubts
from jaxprof.importers.reading import Reading, layer, number_rows, with_input
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import NUMBER, TextLine, integer_fact, number, table
from jaxprof.results.profile import Case, parse_shape
from jaxprof.results.timing import Timing

_GAP = r'"? ?[ ,;] ?"?'
_HEADER = rf'"?layer_index{_GAP}layer_name{_GAP}layer_type{_GAP}layer_shape{_GAP}layer_duration.*'
_START = rf'"?(\d+){_GAP}(.+?){_GAP}(\w+){_GAP}(\[[\d,; ]*\])'
_ROWS = (
    # Between commas, only a quoted number can have a decimal comma.
    rf'{_START}"?,(\d{{1,15}}(?:\.\d+)?|"{NUMBER}")(?:(?:,[^,]*){{8}})?',
    rf'{_START}"? ?[ ;] ?("?{NUMBER}"?)(?:(?:[ ;][^ ;]*){{7,8}})?',
)
MARKS = TableMarks("layer_duration", r"\d\]\W{1,20}\d")


def read(lines: Sequence[TextLine]) -> Reading | None:
    first = next((at for at, line in enumerate(lines) if line.match(_HEADER)), None)
    if first is None:
        return None
    body = [line for line in lines[first:] if not line.match(_HEADER)]
    row = "|".join(_ROWS)
    if any(re.search(r"\]\W+\d+\.\d", line.text) for line in body):  # Then a comma is no decimal.
        row = row.replace("[.,]", r"\.")
    found = table(body, row, resembles=r'^"?\d+\W.*\[|^\d+\s+\w+_')
    to_ms = 1 if "(ms)" in lines[first].text else 1e-3
    rows = {}
    for place, each in enumerate(found.rows):
        index, name, kind, shape, time = (text for text in each.groups() if text is not None)
        timing = Timing(mean_ms=round(to_ms * number(time.strip('"')), 6))
        shaped = replace(layer(name, kind, timing), input_shapes=[parse_shape(shape)])
        rows[int(index[:12]), place] = shaped
    ordered = number_rows(
        [rows[key] for key in sorted(rows)]
    )  # The page can be sorted by any column.
    case = Case(
        ordered,
        runtime="mlmodelscope",
        tool="MLModelScope",
        notes=["Shapes are each layer's input, with the channels first."],
        warnings=doubts.of_count(
            integer_fact(lines, r"Showing .* of (\d{1,9}) entries.*"), len(rows)
        ),
    )
    is_whole = any(index == 0 for index, _ in rows)
    return Reading(
        [with_input(case, ordered[0].input_shapes[0] if is_whole else None)], found.unread
    )
