"""Takes tracing's slowdown out of a finished table, by the untraced calls around its trace.

A job's table can be made before the calls that follow its trace.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from jaxprof.analysis.difference import NOTABLE_IN_MODEL, interval
from jaxprof.attribution.slowdown import Factors, fit_gaps, fit_gaps_and_kernels, scale_times
from jaxprof.attribution.tally import KernelSource, Stray, Tally
from jaxprof.results.profile import IDLE_ROW, Case, Kernel, Row
from jaxprof.results.timing import Timing

# What a CPU's profiler may add to each kernel: usually, and on a slow machine.
_USUAL_LAUNCH_MS, _MOST_LAUNCH_MS = 0.003, 0.01
# A trace also takes memory and caches from the job, which slows long kernels by at most this share.
_MOST_IN_PROPORTION = 0.5
_STANDARD_ERRORS = 2


def without_slowdown(case: Case, traced: Timing, nearby: Timing, has_branches: bool) -> Case:
    """`traced` and `nearby` are the times of whole calls: in the trace, and untraced around it.

    The rows lose what those two differ by. They are not fitted to the whole model's time, so a
    trace that misses work, or is of unusual steps, still shows in the case's `excess`.
    """
    if not (case.tracing and case.in_model_ms and traced.median_ms and nearby.median_ms):
        return case
    if case.tracing.excerpt or not _is_slower(traced, nearby):
        return case
    call = _tally_of(case)
    if case.is_on_gpu:
        # A GPU times its kernels itself. Tracing slows their launches, which only widens the gaps.
        added_ms = traced.median_ms - nearby.median_ms
        factors = fit_gaps(call, [None, *call.times], call.total - added_ms)
    elif case.platform == "cpu":
        untraced_ms = call.total * nearby.median_ms / traced.median_ms
        if not _can_be_tracing(call, untraced_ms, has_branches):
            return case
        factors = _factors_on_cpu(call, untraced_ms, case.communicates)
    else:  # A TPU runs a whole program from one launch.
        return case
    return _corrected(case, call, factors, nearby)


def without_cost_of_events(case: Case, most_ms: float) -> Case:
    """For a profiler that adds up to `most_ms` to each event. A larger error stays in the rows."""
    bounds, excess = interval(case), case.excess or 0
    if not (bounds and bounds[0] > 0 and excess > NOTABLE_IN_MODEL and case.model_ms):
        return case
    added_ms, call = excess * case.model_ms, _tally_of(case)
    if added_ms >= min(most_ms * call.launches.total(), call.total):
        return case
    factors = fit_gaps_and_kernels(call, [None, *call.times], call.total - added_ms)
    return _corrected(case, call, factors, case.whole_model)


def _corrected(case: Case, call: Tally, factors: Factors, untraced: Timing) -> Case:
    assert case.tracing
    fitted = scale_times(call, factors)
    if not 0 < fitted.total < call.total:
        return case
    tracing = replace(
        case.tracing,
        slowdown=call.total / fitted.total,
        untraced_error_ms=untraced.standard_error_ms or 0.0,
    )
    of_kernels = fitted.busy / call.busy if call.busy else 1.0
    return replace(_scale_case(case, factors, of_kernels), tracing=tracing)


def _is_slower(traced: Timing, nearby: Timing) -> bool:
    """Whether the traced calls took notably longer, and by more than noise explains."""
    added_ms = (traced.median_ms or 0) - (nearby.median_ms or 0)
    if nearby.standard_error_ms is None or added_ms <= NOTABLE_IN_MODEL * (nearby.median_ms or 0):
        return False
    if traced.standard_error_ms is None:  # A program of very many kernels is traced in few calls.
        return (traced.min_ms or 0) > (nearby.p90_ms or 0)
    error_ms = math.hypot(traced.standard_error_ms, nearby.standard_error_ms)
    return added_ms > _STANDARD_ERRORS * error_ms


def _can_be_tracing(call: Tally, untraced_ms: float, has_branches: bool) -> bool:
    """Otherwise the traced calls did more work than the others, as a while loop or a cond may."""
    in_proportion_ms = 0.0 if has_branches else _MOST_IN_PROPORTION * untraced_ms
    return call.total - untraced_ms <= _MOST_LAUNCH_MS * call.launches.total() + in_proportion_ms


def _factors_on_cpu(call: Tally, untraced_ms: float, communicates: bool) -> Factors:
    """Launches lose what tracing may have added to each, and then all times lose in proportion."""
    sources = [None, *call.times]
    if communicates:  # A collective also waits for what tracing adds on other devices.
        return dict.fromkeys(sources, untraced_ms / call.total)
    halfway_ms = max(call.total - _USUAL_LAUNCH_MS * call.launches.total(), untraced_ms)
    factors = fit_gaps_and_kernels(call, sources, halfway_ms)
    if halfway_ms == untraced_ms:
        return factors
    return {each: factors.get(each, 1.0) * untraced_ms / halfway_ms for each in sources}


def _source(row: Row, number: int) -> KernelSource:
    return Stray(f"{row.index}/{number}")


def _tally_of(case: Case) -> Tally:
    kernels = {_source(row, at): x for row in case.rows for at, x in enumerate(row.kernels)}
    return Tally(
        times={source: each.time_ms for source, each in kernels.items()},
        launches=Counter({source: x.launches for source, x in kernels.items() if x.launches}),
        idle=sum(row.in_model_ms or 0.0 for row in case.rows if row.layer == IDLE_ROW),
        names={},
    )


def _scale_case(case: Case, factors: Factors, of_kernels: float) -> Case:
    """`of_kernels` is the factor of all kernels together, which collectives and devices follow."""
    lost_ms: dict[str, float] = defaultdict(float)  # by the label of each row that is an estimate
    for row in case.rows:
        if row.layer == IDLE_ROW and None in factors:
            lost_ms[row.label] += (row.in_model_ms or 0.0) * (1 - factors[None])
        for at, kernel in enumerate(row.kernels):
            if (factor := factors.get(_source(row, at))) is not None:
                for label, share in (kernel.shares or {row.label: 1.0}).items():
                    lost_ms[label] += share * kernel.time_ms * (1 - factor)
    rows = []
    for row in case.rows:
        kernels = [
            _scale_kernel(kernel, factors.get(_source(row, at)))
            for at, kernel in enumerate(row.kernels)
        ]
        scaled = replace(row, kernels=kernels)
        if row.in_model_ms and row.label in lost_ms:
            factor = max(1 - lost_ms[row.label] / row.in_model_ms, 0.0)
            scaled = _scale_row(scaled, factor, of_kernels)
        rows.append(scaled)
    if mesh := case.mesh:
        members = [
            replace(
                each,
                compute_ms=round(of_kernels * each.compute_ms, 6),
                wait_ms=_scale(each.wait_ms, of_kernels),
            )
            for each in mesh.members
        ]
        mesh = replace(mesh, members=members)
    return replace(case, rows=rows, mesh=mesh)


def _scale_row(row: Row, factor: float, of_collectives: float) -> Row:
    bursts = [
        replace(burst, samples_ms=[round(factor * each, 6) for each in burst.samples_ms])
        for burst in row.in_model.bursts
    ]
    row = replace(
        row,
        in_model_ms=_scale(row.in_model_ms, factor),
        in_model=Timing.of(bursts),
        in_model_estimated=True,
        compute_estimated=None if row.compute_estimated is None else True,
    )
    if row.comm_ms is None or of_collectives == 1:
        return row
    return replace(
        row,
        comm_ms=_scale(row.comm_ms, of_collectives),
        comm_exposed_ms=_scale(row.comm_exposed_ms, of_collectives),
        comm_wait_ms=_scale(row.comm_wait_ms, of_collectives),
        comm_estimated=True,
    )


def _scale_kernel(kernel: Kernel, factor: float | None) -> Kernel:
    if factor is None:
        return kernel
    if sent := kernel.collective:
        time_ms = round(factor * sent.time_ms, 6)
        sent = replace(sent, time_ms=time_ms, wait_ms=_scale(sent.wait_ms, factor))
    time_ms = round(factor * kernel.time_ms, 6)
    return replace(kernel, time_ms=time_ms, is_estimate=True, collective=sent)


def _scale(time_ms: float | None, factor: float) -> float | None:
    return None if time_ms is None else round(factor * time_ms, 6)
