"""How far the rows of single runs of `jaxprof run` are from the job's untraced calls."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import jaxprof
from benchmarks.figure import Figure, error_of, folders, known
from benchmarks.processes import HERE, command

_RUNS, _STEPS, _TARGET = 5, 200, 0.05
# By name: what the job is, its kind of model, and how often it fetches the loss.
_JOBS = {
    "mlp": ("an MLP that is dispatched ahead", "mlp", _STEPS),
    "conv": ("a conv net", "conv", 1),
    "rnn": ("a scanned GRU of short kernels", "rnn", 1),
}


def job_sums(*names: str) -> Iterator[Figure]:
    """200 steps of three kinds of job under `run`."""
    for title, kind, period in (_JOBS[name] for name in names or _JOBS):
        script = [str(HERE / "job_kinds_script.py"), kind, str(_STEPS), str(period)]
        shown, as_traced = [], []
        for folder in folders(1):
            for _ in range(_RUNS):
                command("run", "--format=table", *script, folder=folder)
                case = jaxprof.load(logdir=folder / "traces").cases[0]
                slowdown = case.tracing.slowdown if case.tracing else None
                shown.append(known(case.excess))
                as_traced.append((1 + shown[-1]) * (slowdown or 1) - 1)
        figure = error_of(f"`run`'s rows against the model, for {title}", shown, _TARGET)
        before = f"as traced {statistics.median(as_traced):+.0%}"
        yield replace(figure, detail=f"{figure.detail}; {before}")
