"""What a reader of one text format returns, and the parts that all of them build it from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxprof.importers.text import TextLine
from jaxprof.results.profile import FORWARD, Case, Notice, Row, format_shape
from jaxprof.results.timing import Timing
from jaxprof.results.warning_codes import WarningCode


@dataclass(frozen=True)
class Reading:
    cases: list[Case]
    unread: list[TextLine] = field(default_factory=list)  # the lines of a table that are no rows
    model: str | None = None
    machine: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    is_partial: bool = False  # whether the source says that its run was cut short


def layer(name: str, kind: str | None, timing: Timing, direction: str = FORWARD) -> Row:
    """A layer's row. `kind` is the source's own word, which is only put in snake case."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|\W+", "_", kind or "unknown").strip("_").lower()
    return Row(
        index=0, layer=name, kind=words, path=path_of(name), direction=direction, alone=timing
    )


def path_of(name: str) -> list[str]:
    """A name's parts between slashes. ONNX's names begin with a slash."""
    return [part for part in name.split("/") if part] or [name]


def number_rows(rows: Sequence[Row]) -> list[Row]:
    """Gives each row its index, and adds #2, #3 and so on to a name that repeats."""
    counts: Counter[tuple[str, str]] = Counter()
    taken, result = {row.key for row in rows}, []
    for index, row in enumerate(rows):
        counts[row.key] += 1
        while counts[row.key] > 1 and (row.direction, f"{row.layer}#{counts[row.key]}") in taken:
            counts[row.key] += 1
        count = counts[row.key]
        name = row.layer if count == 1 else f"{row.layer}#{count}"
        result.append(replace(row, index=index, layer=name, occurrence=count))
    return result


def with_input(case: Case, shape: Sequence[int] | None) -> Case:
    """Sets the case's batch and size from the input's shape, which has the channels first."""
    if not shape:
        return case
    size = format_shape(shape[2:]) if len(shape) == 4 else None
    return replace(case, batch=shape[0], size=size, inputs=[format_shape(shape)])


def doubt(code: WarningCode, message: str, advice: str = "") -> Notice:
    return Notice(code, message, advice or "The figures are kept as the source gives them.")
