"""How right the in-model column is, and what it costs."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.processes import HERE, cases_of, command, measured
from jaxprof.results.profile import OTHER_ROW, Case, Row
from jaxprof.sources.catalog import BUILT_INS

_UNNAMED = "Kernel time on neither a layer nor `(layout)`"


def _row(case: Case, name: str) -> Row:
    return next(row for row in case.rows if row.layer == name)


def accounting() -> Iterator[Figure]:
    """Five fresh processes for each network, with default settings. For shares, the figure is the
    median pair of consecutive runs.
    """
    shares = []
    unnamed: list[float] = []
    for network in BUILT_INS:
        cases = cases_of(5, network)
        shares.append(_shares_between_runs(network, cases))
        unnamed += map(_unnamed_share, cases)
        if network == "squeezenet":
            conv10, pool10 = _row(cases[0], "conv10"), _row(cases[0], "pool10")
            pool10_ms, conv10_ms = pool10.in_model_ms or 0.0, known(conv10.in_model_ms)
            detail = f"{pool10_ms:.3f} ms / {conv10_ms:.2f} ms; fused into `{pool10.fused_into}`"
            yield Figure("`pool10` / `conv10`, in the model", pool10_ms / conv10_ms, 0.1, detail)
    yield Figure(_UNNAMED, max(unnamed), 0.01, f"the most in {len(unnamed)} runs")
    yield from shares


def _shares_between_runs(network: str, cases: Sequence[Case]) -> Figure:
    """Each run against the next. A pair counts as its worst layer."""
    shares = [
        {row.layer: (row.in_model_ms or 0) / known(c.in_model_ms) for row in c.rows if row.is_layer}
        for c in cases
    ]
    pairs = [
        [abs(second[layer] / share - 1) for layer, share in first.items() if share > 0.02]
        for first, second in pairwise(shares)
    ]
    changes = [change for pair in pairs for change in pair]
    return Figure(
        f"Largest change in a share above 2% between two runs, `{network}`",
        statistics.median(max(pair, default=0.0) for pair in pairs),
        0.1,
        f"{sum(change <= 0.1 for change in changes)} of {len(changes)} within a tenth",
    )


def backward() -> Iterator[Figure]:
    """As `bias`, with --backward, and the median of three processes."""
    unnamed: list[float] = []
    for network in BUILT_INS:
        cases = cases_of(3, network, "--backward", "--no-alone")
        name = f"Both passes' rows against the gradient step, `{network}`"
        yield _against_model(name, cases, 0.05)
        unnamed += map(_unnamed_share, cases)
    yield Figure(f"{_UNNAMED}, backward", max(unnamed), 0.02, f"the most in {len(unnamed)} runs")


def _against_model(name: str, cases: Sequence[Case], target: float) -> Figure:
    return error_of(name, [known(c.in_model_ms) / known(c.model_ms) - 1 for c in cases], target)


def _unnamed_share(case: Case) -> float:
    return known(_row(case, OTHER_ROW).in_model_ms) / known(case.busy_ms)


def planted(*options: str) -> Iterator[Figure]:
    """A chain of six layers, and the same with four times the work in the third, in nine pairs of
    processes: the rise in that row's time against the rise in the untraced model's, each in units
    of its run's calibration kernel.
    """
    chains = (("matmuls", False, "512x512"), ("convolutions", True, "1x56x56x64"))
    for sort, convolve, shape in chains:
        model = [f"{HERE / 'chains.py'}:Planted", "--input", shape, "--arg", f"convolve={convolve}"]
        model += options
        ratios = []
        for folder in folders(1):
            for _ in range(9):
                usual, slowed = (
                    measured(*model, "--arg", f"factor={factor}", "--no-alone", folder=folder)
                    for factor in (1, 4)
                )
                ratios.append(_explained(usual, slowed))
        own_kernel = _row(usual, "layer2").fused_into is None
        yield Figure(
            f"Planted layer's slowdown against the model's, {sort}",
            abs(statistics.median(ratios) - 1),
            0.15,
            f"{statistics.median(ratios):.2f} of it; {min(ratios):.2f} to {max(ratios):.2f}"
            + ("" if own_kernel else "; it shares a kernel with other layers"),
        )


def _explained(usual: Case, slowed: Case) -> float:
    """Times are in units of each run's calibration kernel, since the two runs are seconds apart."""

    def row_and_model(case: Case) -> tuple[float, float]:
        row = _row(case, _row(case, "layer2").fused_into or "layer2")
        unit = known(case.calibration.median_ms)
        return known(row.in_model_ms) / unit, known(case.model_ms) / unit

    (row_before, model_before), (row_after, model_after) = map(row_and_model, (usual, slowed))
    return (row_after - row_before) / (model_after - model_before)


def second_column() -> Iterator[Figure]:
    """Five pairs of fresh processes, with default settings, and at a fixed number of samples so
    that the time budget hides nothing.
    """
    for settings in ([], ["--runs", "50"]):
        pairs: dict[str, list[tuple[float, float]]] = {"from cold": [], "run again": []}
        for both, one in zip(folders(5), folders(5), strict=True):
            for found in pairs.values():
                arguments = ["layers", "squeezenet", *settings]
                with_column = command(*arguments, folder=both).seconds
                found.append(
                    (with_column, command(*arguments, "--no-in-model", folder=one).seconds)
                )
            run = max((both / "traces" / "plugins" / "profile").iterdir())
            size = sum(file.stat().st_size for file in run.iterdir())
        for name, found in pairs.items():
            words = " ".join(["layers squeezenet", *settings])
            yield ratio_of(f"`{words}` {name} / with `--no-in-model`", found, 1.4, "s")
    yield Figure("A saved SqueezeNet run / 5 MB", size / 5e6, 1, f"{size / 1e6:.2f} MB, 50 samples")
