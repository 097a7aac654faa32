"""Pools the samples that several processes took of the same case."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.results.aggregation import BLANK_ROW
from jaxprof.results.profile import Case, Loop, Notice, Row, Tracing
from jaxprof.results.row_fields import PROCESSES, add_up
from jaxprof.results.timing import Timing, pool_timings

# Only the processes whose trace is complete have a say in these.
_TRACED_TIMES = ("in_model_ms", "comm_ms", "comm_exposed_ms", "comm_wait_ms")


def is_same_model(one: Case, another: Case) -> bool:
    def layers(case: Case) -> list[tuple[object, ...]]:
        return [(row.key, row.flops) for row in case.rows if row.is_layer]

    return layers(one) == layers(another)


def pool_cases(cases: Sequence[Case]) -> Case:
    """All that is not a time comes from the first case. The result needs assessing again."""
    ran = [case for case in cases if not case.out_of_memory]
    if len(ran) < 2:
        return ran[0] if ran else cases[0]
    first, by_key = ran[0], [{row.key: row for row in case.rows} for case in ran]
    is_traced = [case.in_model_ms is not None and first.in_model_ms is not None for case in ran]
    return replace(
        first,
        rows=[_pool_rows([rows.get(row.key) for rows in by_key], is_traced) for row in first.rows],
        whole_model=pool_timings([case.whole_model for case in ran]),
        dispatch_floor=pool_timings([case.dispatch_floor for case in ran]),
        calibration=pool_timings([case.calibration for case in ran]),
        tracing=_pool_tracings(ran) if any(is_traced) else first.tracing,
        location="+".join(sorted({str(case.location) for case in ran})) if first.location else None,
        loops=[_pool_loops(same) for same in zip(*(case.loops for case in ran), strict=False)],
        warnings=_distinct_warnings(ran),
    )


def _pool_tracings(cases: Sequence[Case]) -> Tracing:
    complete = [case.tracing for case in cases if case.tracing and case.tracing.is_complete]
    return replace(
        complete[0],
        calls=sum(tracing.calls or 0 for tracing in complete),
        whole_model=pool_timings([x.tracing.whole_model if x.tracing else None for x in cases]),
        is_paired=all(tracing.is_paired for tracing in complete),
    )


def _pool_loops(loops: Sequence[Loop]) -> Loop:
    return replace(loops[0], each=pool_timings([loop.each for loop in loops]))


def _distinct_warnings(cases: Sequence[Case]) -> list[Notice]:
    """One warning for each code and cause, from the earliest case that has one."""
    warnings = [warning for case in reversed(cases) for warning in case.warnings]
    return list({(warning.code, warning.cause): warning for warning in warnings}.values())


def _pool_rows(rows: Sequence[Row | None], is_traced: Sequence[bool]) -> Row:
    """A process that lacks the row, or lost events, keeps its place and adds no samples."""
    present = [row for row in rows if row]
    traced, in_order = [], []
    for row, has_trace in zip(rows, is_traced, strict=True):
        if row is None:
            in_order.append(BLANK_ROW)
        elif has_trace:
            traced.append(row)
            in_order.append(row)
        else:
            in_order.append(replace(row, in_model=Timing()))
    return add_up(
        [present[0], *in_order[1:]],
        PROCESSES,
        **{name: PROCESSES[name](traced or present[:1], name) for name in _TRACED_TIMES},
        kernels=PROCESSES["kernels"](traced or present, "kernels"),
    )
