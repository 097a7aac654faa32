"""What `jaxprof run` costs a job, and whether it finds what is planted there."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from itertools import combinations, count, product
from pathlib import Path
from typing import Any

import jaxprof
from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.processes import HERE, Finished, command, measured, python
from jaxprof.results.job import OWN, UNPLACED
from jaxprof.results.profile import Case, Profile

SCRIPT = HERE / "job_script.py"
SMALL_STEP = 100
FAULTS = ["--wait=20", f"--small={SMALL_STEP}", "--factor=4"]
_RUNS, _TURNS_S, _STEPS_IN_A_TURN, _MINUTE_S = 5, 65, 250, 57


def profiled(*arguments: str, folder: Path) -> tuple[Profile, Finished]:
    done = command("run", "--format=table", str(SCRIPT), *arguments, folder=folder)
    return jaxprof.load(logdir=folder / "traces"), done


def own_times(folder: Path, name: str) -> list[float]:
    """By the script's own clock."""
    return list(json.loads((folder / "own.json").read_text())[name])


def step_overhead() -> Iterator[Figure]:
    """A step of about 5 ms. For a minute, turns of 250 steps under `record`, each between two
    turns without it, in one process. Each turn begins with untimed steps, for those that `run`
    would watch closely.
    """
    for name, period in (("fetches each loss", 1), ("fetches every tenth loss", 10)):
        for folder in folders(1):
            pairs = json.loads(python("-m", __name__, str(period), folder=folder).output)
        yield ratio_of(
            f"A 5 ms step outside any window / unprofiled, if the job {name}", pairs, 1.02, "ms"
        )


def own_share() -> Iterator[Figure]:
    """One `run` of a training script, and one of a while loop of tiny kernels: the row `jaxprof
    itself`, with all that the traced and held steps lost.
    """
    jobs = {
        "a training job": (SCRIPT, "--steps=1000000", f"--seconds={_MINUTE_S}"),
        "a job of tiny kernels": (HERE / "tiny_kernels_script.py", _MINUTE_S, "while", 4000),
    }
    for name, arguments in jobs.items():
        for folder in folders(1):
            command("run", "--format=table", *map(str, arguments), folder=folder)
            run = jaxprof.load(logdir=folder / "traces")
        (part,) = run.job
        if not (part.steps and run.cases):
            raise RuntimeError(f"There is no per-layer table of {name}.")
        usual_ms = known(part.steps.timing.median_ms)
        # The first group has the compile.
        slowed = [x for x in part.steps.groups[1:] if x.is_slowed]
        lost_ms = sum(x.total_ms - x.count * usual_ms for x in slowed)
        (own,) = (phase for phase in part.phases if phase.name == OWN)
        own_ms = own.time_ms - own.in_steps_ms + max(lost_ms, own.in_steps_ms)
        detail = f"{own_ms / 1000:.2f} s of {part.wall_ms / 1000:.1f} s"
        yield Figure(f"jaxprof's share of a minute of {name}", own_ms / part.wall_ms, 0.03, detail)


def job_costs() -> Iterator[Figure]:
    """Two pairs of `run`, with a narrow model."""
    peaks, sizes = [], []
    for folder in folders(2):
        profiled("--width=16", "--steps=50", folder=folder)  # Both then find the same cache.
        long, short = (profiled("--width=16", f"--steps={n}", folder=folder) for n in (10**5, 1000))
        peaks.append((long[1].peak_bytes / 1e6, short[1].peak_bytes / 1e6))
        files = (folder / "traces").glob(f"*/*/{long[0].id}/*")
        sizes.append(sum(file.stat().st_size for file in files) / 1e6)
    yield ratio_of("Peak memory of a job of 100,000 steps / 1,000", peaks, 1.2, "MB")
    yield Figure(
        "The saved run of 100,000 steps / 10 MB", max(sizes) / 10, 1, f"{max(sizes):.2f} MB"
    )


def planted_job() -> Iterator[Figure]:
    """A job with a 20 ms sleep, one smaller batch and a layer four times as wide: five pairs of
    runs, and for the layer nine pairs of `record` in one process. Its rows include the optimizer's.
    Each size is held against the script's own clock.
    """
    loader, recompile, unplaced = [], [], []
    for folder in folders(_RUNS):
        usual, _ = profiled("--wait=20", folder=folder)
        faulty, _ = profiled(*FAULTS, folder=folder)
        (part,), steps = faulty.job, own_times(folder, "step_ms")
        idle_ms = sum(x.idle_in_steps_ms for x in part.lines if x.place.function == "load_batch")
        waited_ms = statistics.fmean(own_times(folder, "load_ms"))
        loader.append(known(part.per_step(idle_ms)) / waited_ms - 1)
        (again,) = (x for x in part.compiles if x.is_again and x.step == SMALL_STEP)
        recompile.append(again.time_ms / (steps[SMALL_STEP] - statistics.median(steps)) - 1)
        unplaced += [run.job[0].time_in(UNPLACED) / run.job[0].wall_ms for run in (usual, faulty)]
    yield Figure(
        "Wall time that is not placed", max(unplaced), 0.05, f"the most of {len(unplaced)} runs"
    )
    yield error_of("A 20 ms wait in the loader: its line against the wait", loader, 0.15)
    yield error_of("A recompile: its time against its step's delay", recompile, 0.15)
    for folder in folders(1):
        layer = json.loads(python("-m", __name__, "wider", folder=folder).output)
    yield error_of("A wider layer: its rows' rise against the step's", layer, 0.15)


def _wider_layer() -> Iterator[float]:
    """In one process, since a step's time differs between two by much of what is planted."""
    from benchmarks.job_script import make

    def rows_and_step_ms(step: Any, state: Any, x: Any, y: Any) -> tuple[float, float]:
        seconds = []
        with redirect_stdout(sys.stderr), jaxprof.record(skip=10, save=False) as job:
            for _ in range(50):
                start = time.perf_counter()
                state, loss = step(state, x, y)
                float(loss)
                seconds.append(time.perf_counter() - start)
        return _time_of(job.cases[0], "planted"), 1000 * statistics.median(seconds)

    jobs = make(), make(factor=4)
    for _ in range(9):
        usual, wider = (rows_and_step_ms(*each) for each in jobs)
        yield (wider[0] - usual[0]) / (wider[1] - usual[1]) - 1


def _time_of(case: Case, block: str) -> float:
    """With the optimiser's, since a wider layer has more weights to update."""
    rows = [row for row in case.rows if row.path[:1] == [block] or row.is_update]
    return sum(row.in_model_ms or 0.0 for row in rows)


def job_shares() -> Iterator[Figure]:
    """Seven runs each of `run` and of `layers --no-alone`, in turn. The distance between two tables
    is half the sum of the differences in their layers' shares, and each side is the median over its
    pairs.
    """
    of_run, of_layers = [], []
    for folder in folders(1):
        for _ in range(_RUNS + 2):
            of_run.append(profiled("--factor=4", "--steps=60", folder=folder)[0].cases[0])
            of_layers.append(
                measured(f"{SCRIPT}:make", "--arg=factor=4", "--no-alone", folder=folder)
            )
    across = statistics.median(_distance(*pair) for pair in product(of_run, of_layers))
    within = statistics.median(_distance(*pair) for pair in combinations(of_layers, 2))
    name = "Distance between the shares of `run` and `layers` / of two runs of `layers`"
    yield Figure(name, across / within, 1, f"{across:.1%} / {within:.1%}")


def _distance(*cases: Case) -> float:
    one, other = (
        {x.label: x.in_model_ms or 0.0 for x in case.rows if x.is_layer} for case in cases
    )
    if one.keys() != other.keys():
        raise RuntimeError("The two tables have other layers.")
    wholes = sum(one.values()), sum(other.values())
    return sum(abs(one[name] / wholes[0] - other[name] / wholes[1]) for name in one) / 2


def _turns(period: int) -> Iterator[tuple[float, float]]:
    """Recorded steps between unrecorded ones, in one process, since the machine's speed drifts."""
    from benchmarks.job_script import make

    state: Any

    def mean_ms(is_recorded: bool) -> float:
        nonlocal state
        block = jaxprof.record(skip=10**9, save=False) if is_recorded else nullcontext()
        with redirect_stdout(sys.stderr), block:
            # `run` traces a job's first steps and watches them closely, so they do not count.
            for steps in (130 if is_recorded else 30, _STEPS_IN_A_TURN):
                start = time.perf_counter()
                for number in range(1, steps + 1):
                    state, loss = step(state, x, y)
                    if number % period == 0:
                        float(loss)
                seconds = time.perf_counter() - start
        return 1000 * seconds / _STEPS_IN_A_TURN

    for width in count(192, 32):
        step, state, x, y = make(width=width)
        if (before := mean_ms(False)) > 4.5:
            break
    end = time.monotonic() + _TURNS_S
    while time.monotonic() < end:
        recorded, after = mean_ms(True), mean_ms(False)
        yield recorded, (before + after) / 2
        before = after


if __name__ == "__main__":
    print(json.dumps(list(_wider_layer() if sys.argv[1] == "wider" else _turns(int(sys.argv[1])))))
