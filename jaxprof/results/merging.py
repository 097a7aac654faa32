"""Makes one case of the same case from several processes."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.results.profile import Case, Kernel, Row
from jaxprof.results.timing import Timing


def is_same_model(one: Case, another: Case) -> bool:
    def layers(case: Case) -> list[tuple[object, ...]]:
        return [(row.key, row.flops) for row in case.rows if row.is_layer]

    return layers(one) == layers(another)


def merged(cases: Sequence[Case]) -> Case:
    """All that is not a time is the first's. Its marks and warnings need assessing again."""
    ran = [case for case in cases if not case.out_of_memory]
    if len(ran) < 2:
        return (ran or cases)[0]
    first, traced = ran[0], [case for case in ran if case.in_model_ms is not None]
    by_key = [{row.key: row for row in case.rows} for case in ran]
    is_traced = [case.in_model_ms is not None and first.in_model_ms is not None for case in ran]
    tracing = first.tracing
    if tracing and any(is_traced):
        tracings = [case.tracing for case in traced if case.tracing]
        calls = sum(each.calls or 0 for each in tracings)
        tracing = replace(
            tracing, calls=calls, whole_model=_pooled([t.whole_model for t in tracings])
        )
    return replace(
        first,
        rows=[_row([rows.get(row.key) for rows in by_key], is_traced) for row in first.rows],
        whole_model=_pooled([case.whole_model for case in ran]),
        dispatch_floor=_pooled([case.dispatch_floor for case in ran]),
        calibration=_pooled([case.calibration for case in ran]),
        tracing=tracing,
        warnings=list({w.code: w for case in ran[::-1] for w in case.warnings}.values()),
    )


def _pooled(timings: Sequence[Timing | None]) -> Timing:
    """One-off costs are those of the first process, as the later ones find a warm cache."""
    first = timings[0] or Timing()
    bursts = [
        replace(burst, process=process)
        for process, timing in enumerate(timings)
        for burst in (timing.bursts if timing else ())
    ]
    once = {
        name: getattr(first, name) for name in ("compile_ms", "compile_cached", "first_call_ms")
    }
    return replace(Timing.of(bursts), **once) if bursts else first


def _row(rows: Sequence[Row | None], is_traced: Sequence[bool]) -> Row:
    first = rows[0]
    assert first
    row = replace(
        first,
        alone=_pooled([each.alone if each else None for each in rows]),
        alone_on_host=first.alone_on_host
        and _pooled([r.alone_on_host if r else None for r in rows]),
    )
    traced = [each for each, is_so in zip(rows, is_traced, strict=True) if each and is_so]
    if not any(is_traced):
        return replace(row, kernels=_kernels([each for each in rows if each]))
    if all(each.in_model_ms is None for each in traced):
        return row
    # A mean, so that the rows still add up.
    time_ms = round(statistics.fmean(each.in_model_ms or 0 for each in traced), 6)
    in_model = _pooled(
        [r.in_model if r and is_so else None for r, is_so in zip(rows, is_traced, strict=True)]
    )
    return replace(row, in_model_ms=time_ms, in_model=in_model, kernels=_kernels(traced))


def _kernels(rows: Sequence[Row]) -> list[Kernel]:
    times: Counter[str] = Counter()
    kernels: dict[str, Kernel] = {}
    for kernel in (kernel for row in rows for kernel in row.kernels):
        times.update({kernel.name: kernel.time_ms})
        kernels.setdefault(kernel.name, kernel)
    return [replace(k, time_ms=round(times[name] / len(rows), 6)) for name, k in kernels.items()]
