"""Whether more pairs of processes could still change the gate's verdict."""

from collections.abc import Iterator

from jaxprof.comparing.changes import ComparedRow
from jaxprof.comparing.comparison import Comparison

# A change right at the limit would never be settled. So a pass rules out twice the limit, and at
# least so much for the model, and for a layer, whose time differs more between processes.
_LEAST_FOR_THE_MODEL, _LEAST_FOR_A_LAYER = 0.02, 0.20


def unsettled(comparison: Comparison) -> Iterator[tuple[ComparedRow, float]]:
    """The rows that could be well past --fail-above, each with the highest ratio it could have.

    There are none once the gate fails. Any one row can raise a false alarm, so rows share that
    chance. A pass needs every row to be ruled out, so there each layer has its own 95% interval.
    """
    limit = comparison.gate.fail_above
    if limit is None or comparison.breaches:
        return
    for table in comparison.tables:
        for row in (table.model, *table.rows):
            (change,) = row.changes
            high, least = change.single_high or change.high, _LEAST_FOR_A_LAYER
            if row is table.model:
                high, least = change.high, _LEAST_FOR_THE_MODEL
            if change.matters and high and high > 1 + max(2 * limit, least):
                yield row, high
