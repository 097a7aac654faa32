"""What a case uses beside time: memory at the compiled program's peak, and power."""

from collections import Counter
from dataclasses import replace

from jaxprof.errors import RequestError
from jaxprof.results.profile import Case, Row
from jaxprof.results.resources import ASSUMED, Held, Power


def has_memory_peak(case: Case) -> bool:
    return any(row.at_peak_bytes is not None for row in case.rows)


def peak_bytes_by_kind(case: Case) -> dict[str, int]:
    """The bytes at the memory peak, by what they hold."""
    sizes: Counter[str] = sum((Counter(row.at_peak) for row in case.rows), Counter())
    return {kind.value: sizes[kind] for kind in Held if sizes[kind]}


def rows_at_peak(case: Case) -> list[Row]:
    """The rows that hold memory at the peak, the largest first."""
    rows = [row for row in case.rows if row.at_peak_bytes]
    return sorted(rows, key=lambda row: -(row.at_peak_bytes or 0))


_MOST_WATTS = 10**6


def check_watts(watts: object) -> None:
    if watts is None:
        return
    if isinstance(watts, bool) or not (
        isinstance(watts, int | float) and 1e-6 <= watts <= _MOST_WATTS
    ):
        raise RequestError(f"--power cannot be {watts!r}.", "Give watts above zero, as in 200.")


def assume_watts(case: Case, watts: float | None) -> Case:
    """Gives the case this power, in place of any sensor's readings."""
    if watts is None:
        return case
    rows = [
        replace(row, watts=float(watts), watts_estimated=True)
        if row.own_ms is not None
        else replace(row, watts=None, watts_estimated=None)
        for row in case.rows
    ]
    power = Power(ASSUMED, model_w=float(watts), is_assumed=True)
    return replace(case, rows=rows, power=power, energy_missing=None)


def gflops_per_watt(flops: int | None, millijoules: float | None) -> float | None:
    """GFLOP/s for each watt, which is GFLOP for each joule."""
    return flops / millijoules / 1e6 if flops is not None and millijoules else None
