"""How right the in-model column is, and what it costs."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import jaxprof
from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command
from jaxprof.results.profile import IDLE_ROW, OTHER_ROW, Case, Row
from jaxprof.sources.catalog import BUILT_INS


def _case(*arguments: str, folder: Path) -> Case:
    command("layers", *arguments, folder=folder)
    return jaxprof.load(logdir=folder / "traces").cases[0]


def _row(case: Case, name: str) -> Row:
    return next(row for row in case.rows if row.layer == name)


def _known(milliseconds: float | None) -> float:
    if milliseconds is None:
        raise RuntimeError("A time that this benchmark needs was not measured.")
    return milliseconds


def accounting() -> Iterator[Figure]:
    """Five runs of each network, with default settings."""
    unnamed = {}
    for network in BUILT_INS:
        for folder in folders(1):
            cases = [_case(network, folder=folder) for _ in range(5)]
        errors = sorted(_known(case.in_model_ms) / _known(case.model_ms) - 1 for case in cases)
        yield Figure(
            f"In-model rows against the untraced model, `{network}`",
            statistics.median(map(abs, errors)),
            0.05,
            ", ".join(f"{error:+.1%}" for error in errors),
        )
        unnamed[network] = max(
            _known(_row(case, OTHER_ROW).in_model_ms)
            / (_known(case.in_model_ms) - _known(_row(case, IDLE_ROW).in_model_ms))
            for case in cases
        )
        if network == "squeezenet":
            conv10, pool10 = _row(cases[0], "conv10"), _row(cases[0], "pool10")
            pool10_ms, conv10_ms = pool10.in_model_ms or 0.0, _known(conv10.in_model_ms)
            detail = f"{pool10_ms:.3f} ms / {conv10_ms:.2f} ms; fused into `{pool10.fused_into}`"
            yield Figure("`pool10` / `conv10`, in the model", pool10_ms / conv10_ms, 0.1, detail)
    name = "Kernel time on neither a layer nor `(layout)`"
    yield Figure(
        name, max(unnamed.values()), 0.01, f"the most in any run of {len(unnamed)} networks"
    )


def planted() -> Iterator[Figure]:
    """The slowdown of the row that holds the layer, against that of the untraced model."""
    chains = (("matmuls", False, "512x512"), ("convolutions", True, "1x56x56x64"))
    for sort, convolve, shape in chains:
        model = [f"{HERE / 'chains.py'}:Planted", "--input", shape, "--arg", f"convolve={convolve}"]
        ratios = []
        for folder in folders(1):
            for _ in range(9):
                usual, slowed = (
                    _case(*model, "--arg", f"factor={factor}", "--no-alone", folder=folder)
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
        unit = _known(case.calibration.median_ms)
        return _known(row.in_model_ms) / unit, _known(case.model_ms) / unit

    (row_before, model_before), (row_after, model_after) = map(row_and_model, (usual, slowed))
    return (row_after - row_before) / (model_after - model_before)


def second_column() -> Iterator[Figure]:
    """At a fixed number of samples too, so that the time budget hides nothing."""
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
