"""The table of a job that serves requests: its time to the first result, and for each iteration."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.results.job import JobPart
from jaxprof.results.serving import Form, Serving
from jaxprof.results.timing import FEWEST_FOR_P90, FEWEST_FOR_P99, Timing


class _Figure(NamedTuple):
    name: str
    of: str
    timing: Timing
    is_traced: bool = False
    is_estimate: bool = False


def serving_sheet(serving: Serving | None) -> Sheet | None:
    if serving is None:
        return None
    figures = list(_figures(serving))
    timings = [each.timing for each in figures]

    def times(title: str, values: list[float | None], hide_rank: int = 0) -> Column:
        pairs = list(zip(figures, values, strict=True))
        marks = ["~" if figure.is_estimate and ms is not None else "" for figure, ms in pairs]
        cells = [units.duration(ms) if ms is not None else _absent(x.timing) for x, ms in pairs]
        return Column(title, cells, numeric=True, marks=marks, hide_rank=hide_rank)

    columns = [
        Column("Serving", [each.name for each in figures], is_key=True),
        Column("Of", [each.of for each in figures], wraps=True, hide_rank=2),
        Column("Samples", [f"{x.samples:,}" if x.samples else "-" for x in timings], numeric=True),
        times("Mean", [each.mean_ms for each in timings]),
        times("Median", [each.median_ms for each in timings]),
        times("p90", [_tail(each, each.p90_ms, FEWEST_FOR_P90) for each in timings]),
        times("p99", [_tail(each, each.p99_ms, FEWEST_FOR_P99) for each in timings]),
    ]
    requests = f"{serving.requests:,}" if serving.requests else "none began in the window"
    if serving.iterations:
        requests += f", with {serving.iterations:,g} iterations"
        requests += " each on average" if serving.requests > 1 else ""
    return Sheet(
        columns, totals=[("Requests", requests)], notes=list(map(Note, _notes(serving, figures)))
    )


def serving_cards(serving: Serving) -> Iterator[tuple[str, str, str]]:
    for title, timing, is_estimate in (
        ("First result", serving.first_result, serving.first_result_is_estimate),
        ("Iteration", serving.iteration, False),
    ):
        if timing.statistic:
            count = f" of {timing.samples:,}" if timing.samples else ""
            what = f"{'estimated ' if is_estimate else ''}{timing.statistic}{count}"
            yield title, units.duration(timing.typical_ms), what


def steps_are_requests(part: JobPart) -> bool:
    """If so, the time between steps may be only the wait for a request, which is no fault."""
    return bool(part.serving and part.serving.form is not Form.STEPS)


def eager_prefill_advice(serving: Serving) -> tuple[float, str] | None:
    """The time that eager prefills took in all, and what to do about it."""
    timings = (serving.first_result, serving.first_result_with_compiling)
    total_ms = sum((each.mean_ms or 0.0) * (each.samples or 0) for each in timings)
    if serving.form is not Form.EAGER_PREFILL or not total_ms:
        return None
    return total_ms, (
        f"The prefill before {serving.decode} runs one operation at a time. Put the whole "
        "request, such as the call of generate, under one jax.jit, created outside the loop."
    )


def _absent(timing: Timing) -> str:
    return "-" if timing.statistic else units.UNKNOWN


def _tail(timing: Timing, time_ms: float | None, fewest: int) -> float | None:
    return time_ms if (timing.samples or 0) >= fewest else None


def _figures(serving: Serving) -> Iterator[_Figure]:
    is_eager, is_one = serving.form is Form.EAGER_PREFILL, serving.form is Form.ONE_PROGRAM
    prefill = "eager operations" if is_eager else ", ".join(serving.prefills)
    yield _Figure(
        "First result",
        f"{serving.decode}, before its loop" if is_one else prefill,
        serving.first_result,
        serving.first_result_is_traced,
        serving.first_result_is_estimate,
    )
    if (compiling := serving.first_result_with_compiling).samples:
        yield _Figure("First result, with compiling", prefill, compiling, is_estimate=True)
    decode = f"{serving.decode}, in its loop" if is_one else serving.decode
    yield _Figure("Each iteration", decode, serving.iteration, serving.iteration_is_traced)
    if serving.form is not Form.STEPS:
        name = "Whole request" if is_one else "Whole loop"
        yield _Figure(name, serving.decode, serving.call, serving.call_is_traced)


def _notes(serving: Serving, figures: list[_Figure]) -> Iterator[str]:
    if serving.form is Form.STEPS:
        yield (
            "An iteration lasts from one result to the next, with the Python between them. The "
            "steps are these iterations. Neither time includes compilation."
        )
    else:
        yield (
            "The iterations of a compiled loop have only a mean. A step is a whole request, with "
            "its compiles and the wait before it."
        )
    if serving.form is Form.EAGER_PREFILL:
        yield (
            "~ marks an estimate: the end of an eager prefill is found by sampling. It has no "
            "per-layer table."
        )
    if serving.form is Form.ONE_PROGRAM and serving.first_result.statistic:
        yield (
            "~ marks an estimate: the sum of the layers before the loop, which --depth 1 shows as "
            "the block prefill. The script gets no result until the loop ends."
        )
    if serving.prefill_calls > serving.requests + 1:
        yield (
            f"The prefill ran {serving.prefill_calls:,} times for "
            f"{plural(serving.requests, 'request')}, and First result is the time of one such call."
        )
    yield from _unknowns(serving)
    if traced := [each.name.lower() for each in figures if each.is_traced]:
        yield f"Tracing can slow a call, and these rows have traced calls: {', '.join(traced)}."
    if any(each.timing.samples and each.timing.samples < FEWEST_FOR_P99 for each in figures):
        yield f"p90 needs {FEWEST_FOR_P90} samples, and p99 needs {FEWEST_FOR_P99}."


def _unknowns(serving: Serving) -> Iterator[str]:
    if not serving.first_result.statistic:
        reason = {
            Form.EAGER_PREFILL: "it needs a later request, whose prefill compiles nothing",
            Form.ONE_PROGRAM: f"it needs the per-layer table of {serving.decode}",
        }.get(serving.form, "the prefill ended as it was called, or its results were donated")
        if not serving.requests:
            reason = "no request began in the window"
        yield f"The time to the first result is unknown: {reason}."
    if not serving.iteration.statistic:
        reason = "no trace has counted the loop's iterations"
        if serving.form is Form.STEPS:
            reason = "no two consecutive calls were seen to finish"
        yield f"The time for each iteration is unknown: {reason}."
