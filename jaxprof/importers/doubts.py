"""What is doubtful in another tool's figures. The figures are reported, and never mended."""

from collections.abc import Iterator, Sequence

from jaxprof.analysis.difference import NOTABLE_ALONE
from jaxprof.errors import first_few, plural
from jaxprof.importers.reading import doubt
from jaxprof.importers.text import TextLine
from jaxprof.results.profile import Case, Notice
from jaxprof.results.timing import Timing

_MOST_QUOTED = 20
# In each pair, the first statistic is at most the second.
_ORDER = (
    ("p50", "p90"),
    ("p50", "p99"),
    ("p90", "p99"),
    ("min", "max"),
    ("min", "median"),
    ("min", "mean"),
    ("median", "max"),
    ("mean", "max"),
)
# Rounding to three digits moves a sum by less than this.
_ROUNDING = 0.005


def of_case(case: Case) -> Iterator[Notice]:
    disordered = [f"{row.label} ({how})" for row in case.rows if (how := _disorder(row.alone))]
    if disordered:
        yield doubt(
            "statistics-disordered",
            f"The statistics of {plural(len(disordered), 'row')} cannot all be right: "
            f"{first_few(disordered)}.",
        )
    whole_ms, rows_ms = case.whole_model.typical_ms, case.rows_ms
    if case.tool and whole_ms and rows_ms and abs(whole_ms / rows_ms - 1) > NOTABLE_ALONE:
        yield doubt(
            "total-differs",
            f"The source's total, {whole_ms:.4g} ms, is {whole_ms / rows_ms:.3g} times the sum of "
            f"its rows, {rows_ms:.4g} ms.",
            "Both are kept as the source gives them. Shares are of the rows' sum.",
        )


def _disorder(timing: Timing) -> str | None:
    for lower, upper in _ORDER:
        low, high = getattr(timing, f"{lower}_ms"), getattr(timing, f"{upper}_ms")
        if low is not None and high is not None and high < low:
            return f"{upper} {high:g} is below {lower} {low:g}"
    return None


def of_sum(name: str, stated: float | None, parts: Sequence[float], step: float) -> list[Notice]:
    """`step` is the smallest difference that the source can print."""
    if stated is None or abs(sum(parts) - stated) <= _ROUNDING * stated + step * len(parts) / 2:
        return []
    message = f"The source's {name} is {stated:g}, but those rows add up to {sum(parts):.6g}."
    return [doubt("sum-differs", message, "Rows may be missing. Those that are there are kept.")]


def of_count(stated: int | None, found: int) -> list[Notice]:
    if stated is None or stated == found:
        return []
    message = f"The source says that it has {stated} rows, and {found} were read."
    return [doubt("rows-missing", message, "Check that the whole table was copied.")]


def of_percentages(percentages: Sequence[float]) -> list[Notice]:
    if not percentages or abs(sum(percentages) - 100) < 1 + len(percentages) / 200:
        return []
    message = f"The source's percentages add up to {sum(percentages):.3g}, not to 100."
    return [doubt("percentages-differ", message, "Shares here are worked out from the times.")]


def of_unread(lines: Sequence[TextLine]) -> Iterator[Notice]:
    advice = "It is left out of the rows, the sums and the shares. Fix the line, and import again."
    ordered = sorted(set(lines), key=lambda line: line.number)
    for line in ordered[:_MOST_QUOTED]:
        yield Notice("unread-line", f"Cannot read line {line.number}: {line.text:.100}", advice)
    if others := [str(line.number) for line in ordered[_MOST_QUOTED:]]:
        yield Notice("unread-line", f"Cannot read lines {', '.join(others)} either.", advice)
