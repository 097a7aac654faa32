"""What a case uses beside time: memory at the compiled program's peak, and power."""

from collections import Counter

from jaxprof.results.profile import Case, Row
from jaxprof.results.resources import Held


def has_peak(case: Case) -> bool:
    return any(row.at_peak_bytes is not None for row in case.rows)


def by_kind(case: Case) -> dict[str, int]:
    """The bytes at the memory peak, by what they hold."""
    sizes: Counter[str] = sum((Counter(row.at_peak) for row in case.rows), Counter())
    return {kind.value: sizes[kind] for kind in Held if sizes[kind]}


def holders(case: Case) -> list[Row]:
    """The rows that hold memory at the peak, the largest first."""
    rows = [row for row in case.rows if row.at_peak_bytes]
    return sorted(rows, key=lambda row: -(row.at_peak_bytes or 0))
