"""How near the rows of a single run come to the whole model's time, on both runtimes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec

from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.processes import command, measured
from jaxprof import load
from jaxprof.analysis.difference import interval
from jaxprof.results.profile import Case
from jaxprof.sources.catalog import BUILT_INS

_RUNS, _WITHIN, _SHARE = 3, 0.02, 0.9
_RUNTIMES = {
    "XLA": ("--device=cpu",),
    "TFLite, one thread": ("--device=tflite", "--threads=1"),
    "TFLite, two threads": ("--device=tflite", "--threads=2"),
}
_RESNEST = "jax_resnet:ResNeSt50Fast", "--arg=n_classes=1000", "--input=1x64x64x3"


def row_sums(*networks: str) -> Iterator[Figure]:
    cases: dict[str, dict[str, list[Case]]] = {runtime: {} for runtime in _RUNTIMES}
    for name in networks or BUILT_INS:
        for folder in folders(1):
            for runtime, options in _RUNTIMES.items():
                runs = [measured(name, "--no-alone", *options, folder=folder) for _ in range(_RUNS)]
                cases[runtime][name] = runs
                print(name, runtime, *map(_difference, runs), sep="; ", file=sys.stderr)
    for runtime, own in cases.items():
        near = {name: [abs(known(x.excess)) <= _WITHIN for x in runs] for name, runs in own.items()}
        holding = {name: list(map(_holds_zero, runs)) for name, runs in own.items()}
        yield _share(f"Runs whose rows are within 2% of the model, on {runtime}", near)
        yield _share(f"Runs whose interval holds 0, on {runtime}", holding)


def _difference(case: Case) -> str:
    bounds = " to ".join(f"{bound:+.1%}" for bound in interval(case) or ())
    return f"{known(case.excess):+.1%} ({bounds})"


def _holds_zero(case: Case) -> bool:
    bounds = interval(case)
    return bool(bounds and bounds[0] <= 0 <= bounds[1])


def _share(name: str, outcomes: Mapping[str, Sequence[bool]]) -> Figure:
    every = [outcome for own in outcomes.values() for outcome in own]
    misses = [f"`{net}` {own.count(False)}" for net, own in outcomes.items() if not all(own)]
    detail = f"{sum(every)} of {len(every)}" + (f"; misses: {', '.join(misses)}" if misses else "")
    return Figure(name, sum(every) / len(every), _SHARE, detail, is_minimum=True)


def tflite_alone() -> Iterator[Figure]:
    """ResNeSt-50 at 64 pixels on one thread; three pairs of second runs. It needs jax-resnet."""
    if not find_spec("jax_resnet"):
        print("tflite_alone is left out: it needs `pip install jax-resnet`.", file=sys.stderr)
        return
    usual, errors, seconds = ("layers", *_RESNEST, "--device=tflite"), [], []
    for folder in folders(1):
        command(*usual, "--no-alone", folder=folder)  # It converts the model, and finds the peaks.
        for _ in range(3):
            without_s = command(*usual, "--no-alone", folder=folder).seconds
            seconds.append((command(*usual, folder=folder).seconds, without_s))
            (case,) = load(logdir=folder / "traces").cases
            errors.append(known(case.layers_ms) / known(case.model_ms) - 1)
    yield error_of("ResNeSt-50 on TFLite: the times alone against the model", errors, 0.15)
    yield ratio_of("ResNeSt-50 on TFLite: a run with times alone / without", seconds, 2, "s")
