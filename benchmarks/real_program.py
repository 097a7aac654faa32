"""Whether jaxprof measures the program that its user runs, and does so without bias."""

import io
import statistics
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr

import jaxprof
from benchmarks import programs
from benchmarks.figure import Figure, error_of, known
from benchmarks.processes import HERE, cases_of
from jaxprof.analysis.difference import interval
from jaxprof.results.profile import Case
from jaxprof.sources.catalog import BUILT_INS

_CHAINS = HERE / "chains.py"


def own_loop() -> Iterator[Figure]:
    """In turn, in one process. The allowance is 10% or 20 µs, whichever is more."""
    for name, program in (
        ("a donated decoding step", programs.decoding_step()),
        ("a donated training step", programs.training_step()),
        ("a `while_loop` sampler", programs.sampler()),
    ):
        pairs = []
        for _ in range(9):
            with redirect_stderr(io.StringIO()):  # its warnings
                (case,) = jaxprof.profile(program.function, *program.arguments, save=False).cases
            pairs.append((known(case.model_ms), program.own_loop_ms(case.whole_model.samples or 0)))
        errors = [(ours - theirs) / max(0.1 * theirs, 0.02) for ours, theirs in pairs]
        ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
        within = sum(abs(error) <= 1 for error in errors)
        yield Figure(
            f"Whole model against the user's own loop / the allowance, {name}",
            statistics.median(map(abs, errors)),
            1,
            f"{ours:.3g} ms / {theirs:.3g} ms; {within} of 9 pairs within",
        )


def bias() -> Iterator[Figure]:
    """Twenty fresh processes for each network, with --no-alone: the in-model column with its
    bracketed rows, against the untraced calls that alternated with the traced ones.
    """
    cases: list[Case] = []
    for arguments in (*([network] for network in BUILT_INS), ["squeezenet", "--threads", "1"]):
        own = cases_of(20, *arguments, "--no-alone")
        errors = [known(case.excess) for case in own]
        mean, spread = statistics.fmean(errors), statistics.stdev(errors) / len(own) ** 0.5
        yield Figure(
            f"Mean signed error of the rows, `{' '.join(arguments)}`",
            abs(mean),
            0.01,
            f"{mean:+.2%}, standard error {spread:.2%}; {min(errors):+.1%} to {max(errors):+.1%}; "
            f"{sum(map(_holds_zero, own))} of 20 intervals hold 0",
        )
        cases += own
    widths = [high - low for low, high in filter(None, map(interval, cases))]
    held = sum(map(_holds_zero, cases))
    detail = f"{held} of {len(cases)} hold it; the median is ±{statistics.median(widths) / 2:.1%}"
    yield Figure("Runs whose interval does not hold 0", 1 - held / len(cases), 0.1, detail)


def _holds_zero(case: Case) -> bool:
    bounds = interval(case)
    return bounds is not None and bounds[0] <= 0 <= bounds[1]


def shared_kernel() -> Iterator[Figure]:
    """Five convolutions in one kernel, in five processes: the 5×5 one against its two neighbours,
    in the model and alone.
    """
    cases = cases_of(5, f"{_CHAINS}:OneKernel", "--input", "1x56x56x64")
    errors = []
    for case in cases:
        rows = [row for row in case.rows if row.kind == "conv"]
        if not all(row.in_model_estimated for row in rows):
            raise RuntimeError("This XLA does not make one kernel of the convolutions.")
        inside = _against_neighbours([known(row.in_model_ms) for row in rows])
        errors.append(inside / _against_neighbours([known(row.alone_ms) for row in rows]) - 1)
    yield error_of(
        "A layer with 25/9 of the work in one kernel, against its ratio alone", errors, 0.15
    )


def _against_neighbours(times: Sequence[float]) -> float:
    return times[2] / statistics.fmean([times[1], times[3]])


def short_kernels() -> Iterator[Figure]:
    """Nine processes for each model, with default settings."""
    for name, arguments in (
        ("a scan of 10,000 steps", [f"{_CHAINS}:Recurrent", "--input=1x16", "--arg=steps=10000"]),
        ("a short model", [f"{HERE / 'programs.py'}:short_model_and_inputs"]),
    ):
        cases = cases_of(9, *arguments)
        model_ms = statistics.median(known(case.model_ms) for case in cases)
        title = f"Rows against the model, {name} ({1000 * model_ms:,.0f} µs)"
        yield error_of(title, [known(case.excess) for case in cases], 0.1)
