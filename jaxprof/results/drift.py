"""Takes the machine's drift out of the rows, by pairing each traced call with an untraced one.

The medians of the two kinds of call can fall into different spells of the machine. The ratio within
a pair does not depend on the spell, and still shows any time that the rows have lost or gained.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.results import stats
from jaxprof.results.profile import CALL_ROW, Case, Row
from jaxprof.results.timing import Burst, paired_log_ratio, sum_bursts


def summed_rows(case: Case) -> list[Burst]:
    """The time of the rows in each traced call. `(call)` is timed apart, and is not in it."""
    traced = [row.in_model.bursts for row in case.rows if row.layer != CALL_ROW]
    return sum_bursts([bursts for bursts in traced if bursts], by_rank=False)


def rows_against_model(case: Case) -> stats.Estimate | None:
    """The logarithm of the rows' time over the model's, if the case's calls were paired."""
    if not (case.tracing and case.tracing.is_paired and case.in_model_ms):
        return None
    call_ms = _call_ms(case.rows)
    calls = [
        replace(burst, samples_ms=[each + call_ms for each in burst.samples_ms])
        for burst in summed_rows(case)
    ]
    return paired_log_ratio(calls, case.whole_model.bursts)


def without_drift(case: Case) -> Case:
    """Gives the rows their times at the speed that the machine had in the median untraced call.

    The samples stay as they were measured, so doing this twice changes nothing.
    """
    if not ((ratio := rows_against_model(case)) and case.model_ms and case.in_model_ms):
        return case
    call_ms = _call_ms(case.rows)
    traced_ms, wanted_ms = case.in_model_ms, math.exp(ratio.value) * case.model_ms
    if min(traced_ms, wanted_ms) <= call_ms:
        return case
    factor = (wanted_ms - call_ms) / (traced_ms - call_ms)
    return replace(case, rows=[_scaled(row, factor) for row in case.rows])


def _call_ms(rows: Sequence[Row]) -> float:
    return sum(row.in_model_ms or 0.0 for row in rows if row.layer == CALL_ROW)


def _scaled(row: Row, factor: float) -> Row:
    if row.layer == CALL_ROW or not row.in_model_ms:
        return row
    kernels = [replace(each, time_ms=round(factor * each.time_ms, 6)) for each in row.kernels]
    return replace(row, in_model_ms=round(factor * row.in_model_ms, 6), kernels=kernels)
