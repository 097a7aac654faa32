"""Whether a sharded program's communication lands on the right rows, and what more devices cost."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.processes import HERE, cases_of, command, python
from jaxprof.analysis.trust import STEADY_ALLOCATOR

_MODELS = HERE / "sharded_transformer.py"
_STRATEGIES = {"data": "data parallelism", "fsdp": "FSDP", "tensor": "tensor parallelism"}
_RUNS, _TURNS = 5, 9


def sharded_steps() -> Iterator[Figure]:
    """A transformer's training step with --no-alone, in five processes on two devices and five on
    four.
    """
    for strategy, name in _STRATEGIES.items():
        arguments = [f"{_MODELS}:step", "--arg", f"strategy={strategy}", "--no-alone"]
        two, four = (cases_of(_RUNS, *arguments, "--cpu-devices", count) for count in "24")
        lost = [
            sum(known(row.comm_ms) for row in case.rows if not row.is_layer)
            / sum(known(row.comm_ms) for row in case.rows)
            for case in (*two, *four)
        ]
        detail = f"the most of {len(lost)} runs, on 2 and 4 devices"
        yield Figure(f"Collectives' time on no layer, {name}", max(lost), 0.01, detail)
        errors = [known(case.excess) for case in two]
        yield error_of(f"Rows against the untraced step, {name} on 2 devices", errors, 0.05)


def planted_resharding() -> Iterator[Figure]:
    """A model on two devices, and the same with one layer forced to reshard, for nine turns in one
    process: that row's exposed communication against the rise in the untraced model's time. The
    gathered array makes glibc ask for fresh memory in each call, which slows every layer.
    """
    for name, settings in (("a steady allocator", STEADY_ALLOCATOR), ("glibc's defaults", {})):
        for folder in folders(1):
            done = python("-m", __name__, "planted", folder=folder, settings=settings)
        errors = [exposed / slowdown - 1 for exposed, slowdown in json.loads(done.output)]
        yield error_of(f"A resharded row's communication against the slowdown, {name}", errors, 0.2)


def more_devices() -> Iterator[Figure]:
    """Five pairs of runs of a transformer's step. The trace is of 20 steps of eight narrow blocks,
    and its analysis is what `import` does.
    """
    runs, imports, analyses = [], [], []
    for folder in folders(_RUNS):
        layers = ["layers", f"{_MODELS}:step", "--runs=5", "--cpu-devices"]
        runs.append([command(*layers, count, folder=folder) for count in "84"])
        for count in "84":
            python("-m", __name__, "record", count, folder=folder)
        imports.append([command("import", count, folder=folder) for count in "84"])
        timed = (python("-m", __name__, "analyse", count, folder=folder) for count in "84")
        analyses.append([float(each.output) for each in timed])
    for name, pairs in (("layers", runs), ("import", imports)):
        peaks = [(eight.peak_bytes / 1e6, four.peak_bytes / 1e6) for eight, four in pairs]
        yield ratio_of(f"Peak memory of `{name}`, 8 devices / 4", peaks, 2.5, "MB")
    seconds = [(eight.seconds, four.seconds) for eight, four in runs]
    yield ratio_of("Time of `layers`, 8 devices / 4", seconds, 2.5, "s")
    yield ratio_of(
        "Time to analyse a trace, 8 devices / 4", [(a, b) for a, b in analyses], 2.5, "s"
    )


def _planted_turns() -> Iterator[tuple[float, float]]:
    """The plain model comes before and after each planted one, since the machine's speed drifts."""
    import jaxprof
    from benchmarks.sharded_transformer import resharding
    from jaxprof.results.profile import Case

    def measured(is_planted: bool) -> Case:
        options = {"is_planted": is_planted}
        run = jaxprof.profile(resharding, args=options, cpu_devices=2, alone=False, save=False)
        return run.cases[0]

    plain = [measured(False)]
    for _ in range(_TURNS):
        planted = measured(True)
        plain.append(measured(False))
        (gate,) = (row for row in planted.rows if row.layer == "gate")
        plain_ms = statistics.fmean(known(case.model_ms) for case in plain[-2:])
        yield known(gate.comm_exposed_ms), known(planted.model_ms) - plain_ms


def _record(count: str) -> None:
    import jax

    from benchmarks.sharded_transformer import step

    jax.config.update("jax_num_cpu_devices", int(count))
    train_step, shapes, tokens = step(width=64, depth=8, length=8)
    params, _ = train_step(jax.tree.map(lambda x: jax.numpy.ones(x.shape), shapes), tokens)
    with jax.profiler.trace(count):
        for _ in range(20):
            params, _ = jax.block_until_ready(train_step(params, tokens))


def _analysis_seconds(folder: str) -> float:
    from jaxprof.importers.xplane import import_xplane

    start = time.perf_counter()
    import_xplane(Path(folder)).render()
    return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1] == "planted":
        print(json.dumps(list(_planted_turns())))
    elif sys.argv[1] == "record":
        _record(sys.argv[2])
    else:
        print(_analysis_seconds(sys.argv[2]))
