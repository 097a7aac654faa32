"""Numbers as people read them."""

import math
from collections.abc import Sequence

from jaxprof.results.profile import format_shape

UNKNOWN = "?"


def _significant(value: float, digits: int) -> str:
    decimals = digits - 1 - math.floor(math.log10(value)) if value else 0
    return f"{value:.{max(decimals, 0)}f}"


def _scaled(value: float, units: Sequence[str], digits: int) -> str:
    value = float(f"{value:.{digits}g}")  # First, so that 999.7 moves up to the next unit.
    step = 0
    while value >= 1000 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return _significant(value, digits) + units[step]


def duration(milliseconds: float | None, digits: int = 3) -> str:
    if milliseconds is None:
        return UNKNOWN
    return _scaled(milliseconds * 1000, (" µs", " ms", " s"), digits)


def signed_duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return UNKNOWN
    size = duration(abs(milliseconds))
    if milliseconds < 0:
        return f"-{size}"
    return f"+{size}" if milliseconds > 0 else size


def energy(millijoules: float | None) -> str:
    return UNKNOWN if millijoules is None else _scaled(millijoules * 1000, (" µJ", " mJ", " J"), 3)


def power(watts: float | None) -> str:
    return UNKNOWN if watts is None else f"{_significant(watts, 3)} W"


def error(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return UNKNOWN
    if 0.001 <= fraction < 100:
        return f"{_significant(100 * fraction, 2)}%"
    return f"{fraction:.0e}".replace("e-0", "e-") if fraction else "0"


def count(number: float | None) -> str:
    if number is None:
        return UNKNOWN
    return f"{number:.0f}" if number < 1000 else _scaled(number, ("", "k", "M", "G", "T", "P"), 3)


def number(value: float | None) -> str:
    if not value:
        return UNKNOWN if value is None else "0"
    return f"{value:,.0f}" if value >= 100 else _significant(value, 3)


def ratio(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if 0.1 <= value < 10 or not value else number(value)


def giga(per_second: float | None) -> str:
    return number(None if per_second is None else per_second / 1e9)


def byte_count(number: int | None, digits: int = 3) -> str:
    if number is None:
        return UNKNOWN
    return (
        f"{number} B"
        if number < 1000
        else _scaled(number, (" B", " kB", " MB", " GB", " TB"), digits)
    )


def percent(fraction: float | None, decimals: int = 1) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.{decimals}%}"


def shapes(all_shapes: Sequence[Sequence[int]]) -> str:
    """The largest shape, and how many others there are."""
    if not all_shapes:
        return "-"
    others = len(all_shapes) - 1
    return format_shape(max(all_shapes, key=math.prod)) + (f" +{others}" if others else "")


def share_of_peak(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"


def at_least(figure: str, is_complete: bool) -> str:
    """A sum that lacks some of its parts is a lower limit."""
    return figure if is_complete else f"at least {figure}"
