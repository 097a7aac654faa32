"""The rows against the whole model: jaxprof's own error, and how much of it noise can explain."""

import math
from collections.abc import Iterator

from jaxprof.results import stats
from jaxprof.results.drift import rows_against_model, summed_rows
from jaxprof.results.profile import CALL_ROW, Case, Notice
from jaxprof.results.timing import Timing, paired_log_ratio

CONFIDENCE = stats.CONFIDENCE
# Nobody would act differently on rows that are off by less, however certain the difference.
NOTABLE_IN_MODEL = 0.05
# Ops that were timed alone usually add up to within a few percent of the model.
NOTABLE_ALONE = 0.10
# A call that has the machine to itself starts and ends well within this.
_LONGEST_DISPATCH_MS = 1.0

# What to do when the in-model rows do not add up to the model, by its cause.
_ADVICE = {
    "dispatch": "That is the cost of waking threads and allocating memory for the call. It "
    "matters less at a larger --batch or --size.",
    "overlap": "The first kernels run while the call is still returning. Raise --batch or --size.",
    "busy-device": "The calls probably waited for a busy device: close other programs.",
    "drift": "The machine's speed probably changed: close other programs, and raise --runs.",
    "gaps": "The layers' times are the GPU's own, so the error is in (idle) or (call).",
    "slow-kernels": "Trust the whole model's time, and use the rows only as proportions.",
    "repeated-kernels": "The GPU's profiler repeats each kernel by itself, so the gaps between "
    "them are in no row. Trust the whole model's time, and use the rows only as proportions.",
}
# Why kernels that were timed alone do not add up to the model.
_REASONS = {
    "dispatch": "No row includes the overhead of the call, which is large for a model this short.",
    "caches": "An op that runs alone can find more of its data in the caches than in the model.",
    "delegate": "An op that runs alone also pays for copying its data to the delegate and back.",
    "start": "An op that runs alone pays the runtime's overhead, and is not fused with others.",
}


def interval(case: Case) -> tuple[float, float] | None:
    """The confidence interval of `case.excess`. None if there are too few samples to give one."""
    if not (case.tracing and case.model_ms) or case.excess is None:
        return None
    if paired := rows_against_model(case):
        if paired.variance is None:
            return None
        margin = stats.rough_t_quantile(paired.dof) * math.sqrt(paired.variance)
        return (1 + case.excess) * math.exp(-margin) - 1, (1 + case.excess) * math.exp(margin) - 1
    rows = Timing.of(summed_rows(case))
    of_rows, of_model = rows.standard_error_ms, case.whole_model.standard_error_ms
    if of_rows is None or of_model is None:
        return None
    calls = [row.in_model.standard_error_ms or 0 for row in case.rows if row.layer == CALL_ROW]
    error_ms = math.hypot(of_rows, of_model, *calls, case.tracing.untraced_error_ms)
    dof = min(rows.samples or 0, case.whole_model.samples or 0) - 1
    margin = stats.rough_t_quantile(dof) * error_ms / case.model_ms
    # The rows cannot add up to less than nothing.
    return max(case.excess - margin, -1.0), case.excess + margin


def difference_warnings(case: Case) -> Iterator[Notice]:
    """Warns if the rows do not add up to the whole model."""
    yield from _in_model(case)
    yield from _of_kernels_alone(case)


def _in_model(case: Case) -> Iterator[Notice]:
    bounds, excess, model_ms = interval(case), case.excess or 0, case.model_ms or 0
    if not bounds or bounds[0] <= 0 <= bounds[1] or abs(excess) < NOTABLE_IN_MODEL:
        return
    message = (
        f"The in-model rows add up to {_more_or_less(excess)}, which is more than noise explains."
    )
    if traced_ms := _traced_ms(case):
        cause = _cause(case, traced_ms, model_ms, excess)
        message += f" Traced calls took {traced_ms / model_ms:.2f} times as long as untraced ones."
    elif case.accelerator == "gpu":
        cause = "repeated-kernels"
    else:
        return
    yield Notice("rows-differ", message, _ADVICE[cause], value=excess, cause=cause)


def _traced_ms(case: Case) -> float | None:
    """A traced call's time, at the same speed of the machine as the rows'."""
    assert case.tracing and case.model_ms
    traced = case.tracing.whole_model
    ratio = case.tracing.is_paired and paired_log_ratio(traced.bursts, case.whole_model.bursts)
    return math.exp(ratio.value) * case.model_ms if ratio else traced.median_ms


def _cause(case: Case, traced_ms: float, model_ms: float, excess: float) -> str:
    if case.is_on_gpu:
        return "gaps"
    if excess > 0:
        call_ms = sum(row.in_model_ms or 0 for row in case.rows if row.layer == CALL_ROW)
        return "overlap" if call_ms > excess * model_ms else "slow-kernels"
    # The shortfall has two parts, and the larger one is its cause.
    outside_ms = traced_ms - (1 + excess) * model_ms
    if outside_ms < model_ms - traced_ms:
        return "drift"
    return "busy-device" if outside_ms > _LONGEST_DISPATCH_MS else "dispatch"


def _of_kernels_alone(case: Case) -> Iterator[Notice]:
    excess = case.excess or 0
    if not case.method.per_kernel or case.tracing or abs(excess) < NOTABLE_ALONE:
        return
    if excess > 0:
        cause = "delegate" if case.delegate else "start"
    else:
        short_ms = -excess * (case.model_ms or 0)
        cause = "dispatch" if 2 * (case.dispatch_floor.median_ms or 0) > short_ms else "caches"
    yield Notice(
        "rows-differ",
        f"The ops add up to {_more_or_less(excess)}. {_REASONS[cause]}",
        "Trust the whole model's time, and use the rows only as proportions. If the cause is "
        "noise, raise --runs.",
        value=excess,
        cause=f"{cause}-alone",
    )


def _more_or_less(excess: float) -> str:
    return f"{abs(excess):.0%} {'less' if excess < 0 else 'more'} than the whole model"
