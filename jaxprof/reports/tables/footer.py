"""What stands below the table of a case: its totals, and notes on how to read it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from jaxprof.analysis.trust import NOISY_SPREAD
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.tables import deployment_facts as edge_facts
from jaxprof.reports.tables import resource_facts
from jaxprof.reports.tables.time_columns import (
    FLOOR_MARK,
    NOISY_MARK,
    SHARED_MARK,
    alone_mark,
    in_model_mark,
)
from jaxprof.results.profile import (
    BACKWARD,
    FORWARD,
    IDLE_ROW,
    LAYOUT_ROW,
    UNUSED_ROW,
    Case,
    Row,
    Tracing,
    total,
)


def totals(case: Case, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """`names` are the columns shown."""
    if case.out_of_memory:
        yield "Out of memory", case.out_of_memory
    elif case.tool:
        yield from _sums_of_source(case)
    elif "time" in names or case.runtime is None:
        yield from (*_passes(case), *_sums(case))
    else:
        yield "Whole model", units.duration(case.model_ms)
        yield from edge_facts.totals(case) if case.deployment else ()
    yield from resource_facts.totals(case, names)


def _sums_of_source(case: Case) -> Iterator[tuple[str, str]]:
    def sum_of(rows: Sequence[Row]) -> str:
        text = units.duration(total(map(case.time_of, rows)), 4)
        if case.statistic != "median":
            return f"{text} by their {'means' if case.statistic == 'mean' else 'minima'}"
        means = total(row.alone.mean_ms for row in rows)
        return f"{text}; {units.duration(means, 4)} by their means" if means else text

    for direction in (FORWARD, BACKWARD) if case.has_backward else ():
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
    for direction in (FORWARD, BACKWARD) if case.has_backward else ():
        rows = [r for r in case.rows if r.is_layer and r.direction == direction and not r.is_update]
        facts = []
        if case.in_model_ms is not None:
            facts.append(f"{units.duration(sum(r.in_model_ms or 0 for r in rows))} in the model")
        if alone_ms := total(row.alone_ms for row in rows):
            facts.append(f"{units.duration(alone_ms)} alone")
        if (flops := total(row.flops for row in rows)) is not None:
            facts.append(f"{units.count(flops)} FLOPs")
        if facts:
            yield direction.capitalize(), "; ".join(facts)


def _sums(case: Case) -> Iterator[tuple[str, str]]:
    layers = [row for row in case.rows if row.is_layer]
    label = f"Sum of {plural(len({row.layer for row in layers}), 'layer')}"
    if case.runtime is None:
        known = sum(row.flops or 0 for row in case.rows)
        at_least = "at least " if any(row.flops is None for row in case.rows) else ""
        moved = units.byte_count(total(row.bytes for row in case.rows))
        yield label, f"{at_least}{units.count(known)} FLOPs, {moved}"
        return

    if case.deployment:
        ops = plural(sum(len(row.kernels) for row in case.rows), "slice")
        known = case.rows_ms is not None
        yield (
            "Sum of all rows",
            f"{units.duration(case.rows_ms)} in {ops}, each timed alone"
            if known
            else "unknown: not all were timed",
        )
        yield from (*_whole_model(case), *edge_facts.totals(case))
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
    times = case.model_ms and f", {case.layers_ms / case.model_ms:.2f} times the whole model"
    return f"{units.duration(case.layers_ms)} alone{times or ''}"


def _sum_of_rows(case: Case, tracing: Tracing) -> str:
    if case.in_model_ms is None:
        return "unknown: events were lost"
    basis = f"a call, from {tracing.calls} traced" if tracing.calls else "over the whole trace"
    return f"{units.duration(case.in_model_ms)} {'in ' * bool(tracing.calls)}{basis}"


def _whole_model(case: Case) -> Iterator[tuple[str, str]]:
    model = case.whole_model
    if not model.median_ms:
        yield "Whole model", "not timed without tracing" if case.tracing else units.UNKNOWN
        return
    time = units.duration(model.median_ms) + " untraced" * bool(case.tracing)
    samples = plural(model.samples or 0, "sample")
    samples += f" from {model.processes} processes" * (model.processes > 1)
    spread = f", spread {units.percent(model.spread, 0)}, {samples}"
    yield "Whole model", time + spread * bool(model.samples)
    if case.rows_ms is not None and (case.tracing or case.deployment):
        excess = case.rows_ms - model.median_ms
        size = f"{'-' if excess < 0 else '+'}{units.duration(abs(excess), 2)}"
        yield "Difference", f"{size} ({excess / model.median_ms:+.1%}), rows against the model"
    if case.busy_ms and case.is_on_gpu:
        share = units.percent(case.busy_ms / model.median_ms, 0)
        yield (
            "GPU busy",
            f"{units.duration(case.busy_ms)} in kernels, {share} of the untraced model",
        )
    yield "Throughput", throughput(case)


def throughput(case: Case) -> str:
    return f"{units.number(case.throughput)} {'examples' if case.batch else 'calls'}/s"


def shown_of(shown: int, available: int) -> Iterator[str]:
    if shown < available:
        yield f"Showing {shown} of {available} rows."


def is_legend(note: str) -> bool:
    """Whether it explains a mark or a column, and so is the same for every device."""
    legends = (*edge_facts.LEGENDS, *resource_facts.LEGENDS)
    return note.startswith(("→ ", f"{NOISY_MARK} ", f"{SHARED_MARK} ", *legends))


def topic_of(note: str) -> str:
    """The same for notes that differ from case to case only in their figures."""
    starts = (
        f"{FLOOR_MARK} ",
        f"{LAYOUT_ROW} has",
        "No kernel bears",
        "Error is the RMS difference from the",
    )
    return next((start for start in starts if note.startswith(start)), note)


def notes(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[str]:
    """`names` are the columns shown."""
    yield from case.notes
    if "time" in names or "alone" in names:
        yield from _time_notes(case, rows, names)
    if not {"min", "mean", "p50", "p90", "p99", "max"}.isdisjoint(names) and case.tracing:
        has_alone = any(row.alone_ms is not None for row in case.rows)
        yield f"Min to Max are of the times {'alone' if has_alone else 'in the model'}."
    if case.deployment:
        yield from edge_facts.notes(case, rows)
    yield from resource_facts.notes(case, rows, names)
    if any(row.layer == UNUSED_ROW for row in rows):
        yield f"{UNUSED_ROW} holds the parameters that the output does not depend on."


def _time_notes(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[str]:
    if "time" in names and any(row.fused_into for row in rows):
        yield "→ Fused: one kernel does several layers' work, and the row named holds its time."
    marks = {alone_mark(row) for row in rows}
    marks |= {in_model_mark(row) for row in rows if "time" in names}
    if SHARED_MARK in marks:
        yield f"{SHARED_MARK} Includes the matmuls or convolutions of layers fused into it."
    if FLOOR_MARK in marks and not case.dispatch_floor.median_ms:
        yield f"{FLOOR_MARK} Too short to tell from the cost of an empty call."
    elif FLOOR_MARK in marks:
        floor = units.duration(case.dispatch_floor.median_ms, 2)
        yield (
            f"{FLOOR_MARK} Rough: it is less than the {floor} of an empty call, which is taken off."
            if case.deployment
            else f"{FLOOR_MARK} On the dispatch floor: any call takes {floor}."
        )
    if NOISY_MARK in marks:
        noisy = units.percent(NOISY_SPREAD, 0)
        yield f"{NOISY_MARK} Noisy: the spread (interquartile range / median) is {noisy} or more."
    if case.tracing and "time" in names:
        yield from _in_model_notes(case, case.tracing)
    if any(row.alone_on_host for row in case.rows):
        yield "Alone is the time that the device was busy, without the launch and the wait."
    is_repeated = any((row.calls or 1) > 1 and row.alone_ms is not None for row in case.rows)
    if is_repeated and case.runtime == "xla":  # TFLite's loops are unrolled.
        yield "In a scan, a time alone is an estimate: one call's time, times the number of calls."


def _in_model_notes(case: Case, tracing: Tracing) -> Iterator[str]:
    served: Counter[str] = Counter()
    for kernel in (k for row in case.rows if row.layer == LAYOUT_ROW for k in row.kernels):
        if kernel.serves:
            served.update({kernel.serves: kernel.time_ms})
    if served:
        largest = [
            f"{layer} ({units.duration(ms, 2)})".replace(") (", ", ")
            for layer, ms in served.most_common()
        ]
        yield f"{LAYOUT_ROW} has copies made for {first_few(largest)}. --kernels lists them."
    unknown = [
        row.label
        for row in case.rows
        if row.is_layer and row.in_model_ms is None and not row.fused_into
    ]
    if unknown and tracing.is_complete:
        yield (
            f"No kernel bears the name of {first_few(unknown)}: the compiler removed that work, "
            "or merged it into another row's."
        )
    if tracing.changed_settings:
        settings = ", ".join(
            f'{name}="{value}"' for name, value in tracing.changed_settings.items()
        )
        yield f"Traced with {settings}; the whole model ran with JAX's own settings."
    if case.is_on_gpu and any(row.layer == IDLE_ROW for row in case.rows):
        yield f"Tracing slows each launch, so {IDLE_ROW} is an upper limit."
