"""What stands below the table of a case: its totals."""

from collections.abc import Collection, Iterator, Sequence

from jaxprof.analysis.difference import NOTABLE_IN_MODEL, interval
from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.tables import (
    bound_facts,
    communication,
    deployment_facts,
    memory_facts,
    quality_facts,
    resource_facts,
)
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.profile import (
    BACKWARD,
    DEPARTURE,
    FORWARD,
    Case,
    Row,
    Tracing,
    total,
)
from jaxprof.results.stats import CONFIDENCE
from jaxprof.results.timing import FEWEST_FOR_P99, Timing


def totals(case: Case, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """`names` are the columns shown."""
    if case.out_of_memory:
        yield "Out of memory", case.out_of_memory
    elif case.tool:
        yield from _sums_of_source(case)
    elif "time" in names or case.runtime is None:
        yield from (*_passes(case), *_sums(case), *deployment_facts.totals(case))
    else:
        yield "Whole model", units.duration(case.model_ms)
        yield from (*departures(case), *deployment_facts.totals(case))
    yield from quality_facts.totals(case.quality)
    yield from communication.totals(case)
    yield from bound_facts.totals(case)
    yield from memory_facts.totals(case, names)
    yield from resource_facts.totals(case, names)


def _sums_of_source(case: Case) -> Iterator[tuple[str, str]]:
    def sum_of(rows: Sequence[Row]) -> str:
        text = units.duration(total(map(case.time_of, rows)), 4)
        if case.statistic != "median":
            return f"{text} by their {'means' if case.statistic == 'mean' else 'minima'}"
        means = total(row.alone.mean_ms for row in rows)
        return f"{text}; {units.duration(means, 4)} by their means" if means else text

    if case.has_backward:
        for direction in (FORWARD, BACKWARD):
            yield direction.capitalize(), sum_of([r for r in case.rows if r.direction == direction])
    yield f"Sum of {plural(len({row.layer for row in case.rows}), 'layer')}", sum_of(case.rows)
    yield "Whole model", whole_model_time(case)


def whole_model_time(case: Case) -> str:
    statistic = case.whole_model.statistic
    if statistic is None:
        return "not in the source" if case.tool else units.UNKNOWN
    time = units.duration(case.whole_model.typical_ms, 4 if case.tool else 3)
    return time if statistic == "median" else f"{time}, a {statistic}"


def _passes(case: Case) -> Iterator[tuple[str, str]]:
    if not case.has_backward:
        return
    for direction in (FORWARD, BACKWARD):
        rows = [r for r in case.rows if r.is_layer and r.direction == direction and not r.is_update]
        facts = []
        if case.in_model_ms is not None:
            facts.append(f"{units.duration(sum(r.in_model_ms or 0 for r in rows))} in the model")
        if alone_ms := total(row.alone_ms for row in rows):
            facts.append(f"{units.duration(alone_ms)} alone")
        if (flops := resource_facts.flops_text(rows)) != units.UNKNOWN:
            facts.append(f"{flops} FLOPs")
        if facts:
            yield direction.capitalize(), "; ".join(facts)


def _sums(case: Case) -> Iterator[tuple[str, str]]:
    layers = [row for row in case.rows if row.is_layer]
    label = f"Sum of {plural(len({row.layer for row in layers}), 'layer')}"
    if case.runtime is None:
        moved = units.byte_count(total(row.bytes for row in case.rows))
        yield label, f"{resource_facts.flops_text(case.rows)} FLOPs, {moved}"
        return

    if case.method.per_kernel and not case.tracing:
        ops = plural(sum(len(row.kernels) for row in case.rows), "slice")
        if case.rows_ms is None:
            yield "Sum of all rows", "unknown: not all were timed"
        else:
            yield "Sum of all rows", f"{units.duration(case.rows_ms)} in {ops}, each timed alone"
        yield from _whole_model(case)
        return

    sums = []
    if case.tracing:
        inside = units.duration(sum(row.in_model_ms or 0 for row in layers))
        sums.append(f"{'' if case.tracing.is_complete else 'at least '}{inside} in the model")
    if not case.tracing or any(row.alone_ms is not None for row in layers):
        sums.append(_sum_alone(case))
    yield label, "; ".join(sums)
    if case.tracing:
        yield "Sum of all rows", _sum_of_rows(case, case.tracing)
    yield from _whole_model(case)


def _sum_alone(case: Case) -> str:
    if case.layers_ms is None:
        return "unknown alone: not all were timed"
    text = f"{units.duration(case.layers_ms)} alone"
    if case.model_ms:
        text += f", {case.layers_ms / case.model_ms:.2f} times the whole model"
    return text


def _sum_of_rows(case: Case, tracing: Tracing) -> str:
    if case.in_model_ms is None:
        return f"unknown: {_why_unknown(case) or 'events were lost'}"
    if tracing.excerpt:
        is_so_far = tracing.excerpt.stopped_after_ms and not all(x.iterations for x in case.loops)
        extent = "in the call so far" if is_so_far else "in a whole call"
        return f"{units.duration(case.in_model_ms)}{ESTIMATE_MARK} {extent}"
    basis = f"in a call, from {tracing.calls} traced" if tracing.calls else "over the whole trace"
    return f"{units.duration(case.in_model_ms)} {basis}"


def _why_unknown(case: Case) -> str | None:
    if any(each.code == "unknown-branches" for each in case.warnings):
        return "later iterations may take other branches"
    return None


def _whole_model(case: Case) -> Iterator[tuple[str, str]]:
    model, excerpt = case.whole_model, case.tracing.excerpt if case.tracing else None
    if excerpt and excerpt.stopped_after_ms:
        yield "Whole model", f"had not ended after {units.duration(excerpt.stopped_after_ms)}"
        yield from _loops(case)
        return
    if reason := _why_unknown(case):
        yield "Whole model", f"unknown: {reason}"
        yield from _loops(case)
        return
    if not model.median_ms:
        yield "Whole model", "not timed without tracing" if case.tracing else units.UNKNOWN
        return
    text = units.duration(model.median_ms)
    if excerpt:
        text += " for the job's call" if excerpt.windows else f"{ESTIMATE_MARK} untraced"
    elif case.tracing:
        text += " untraced"
    if model.samples:
        text += f", spread {units.percent(model.spread, 0)}, {plural(model.samples, 'sample')}"
        if model.processes > 1:
            text += f" from {model.processes} processes"
    yield "Whole model", text
    yield from departures(case)
    if not case.sustained and case.tail.max_ms and (model.samples or 0) > 1:
        yield "Slowest calls", tail(case.tail)
    # Rows that were brought down to a call's time say nothing by adding up to it.
    is_fitted = excerpt and excerpt.windows and (case.excess or 0) > -NOTABLE_IN_MODEL
    if case.rows_ms is not None and (case.tracing or case.method.per_kernel) and not is_fitted:
        excess = case.rows_ms - model.median_ms
        size = f"{'-' if excess < 0 else '+'}{units.duration(abs(excess), 2)}"
        share = difference(case, excess / model.median_ms)
        yield "Difference", f"{size} ({share}), rows against the model"
    yield from _loops(case)
    if case.busy_ms and case.is_on_gpu:
        share = units.percent(case.busy_ms / model.median_ms, 0)
        yield (
            "GPU busy",
            f"{units.duration(case.busy_ms)} in kernels, {share} of the untraced model",
        )
    yield "Throughput", throughput(case)


def tail(calls: Timing) -> str:
    longest = f"longest {units.duration(calls.max_ms)}"
    if calls.supported_p99_ms is None:
        return f"{longest}; p99 needs {FEWEST_FOR_P99} samples"
    return f"p99 {units.duration(calls.p99_ms)}, {longest}"


def _loops(case: Case) -> Iterator[tuple[str, str]]:
    excerpt = case.tracing.excerpt if case.tracing else None
    for loop in case.loops:
        text = f"an unknown number of iterations of {loop.layer}"
        if loop.iterations is not None:
            text = f"{plural(loop.iterations, 'iteration')} of {loop.layer}"
        if loop.each.median_ms is not None:
            mark = ESTIMATE_MARK if loop.is_estimate else ""
            text += f", {units.duration(loop.each.median_ms)}{mark} each"
            if loop.iterations is None and excerpt and excerpt.windows:
                text += " while traced"
        yield "Loop", text


def difference(case: Case, excess: float) -> str:
    bounds = interval(case)
    noise = f"; {CONFIDENCE:.0%} interval {bounds[0]:+.1%} to {bounds[1]:+.1%}" if bounds else ""
    return f"{excess:+.1%}{noise}"


def departures(case: Case) -> list[tuple[str, str]]:
    return [("Not as written", each.message) for each in case.warnings if each.code == DEPARTURE]


def throughput(case: Case) -> str:
    return f"{units.number(case.throughput)} {throughput_unit(case)}"


def throughput_unit(case: Case) -> str:
    return "examples/s" if case.batch else "calls/s"
