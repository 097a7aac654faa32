"""The FLOPs of several rows, where some rows' counts may be unknown."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxprof.results.profile import LAYOUT_KIND, Row


@dataclass(frozen=True)
class FlopTotal:
    known: int
    is_complete: bool  # If not, `known` is a lower limit, and so is any rate that is made from it.


def flop_total(rows: Iterable[Row]) -> FlopTotal | None:
    """None if nothing is known of them."""
    counts = [row.flops for row in rows if row.is_layer and (row.flops or row.kind != LAYOUT_KIND)]
    known, is_complete = sum(filter(None, counts)), None not in counts
    return FlopTotal(known, is_complete) if known or is_complete else None
