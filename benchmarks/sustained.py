"""A sustained run's p99 against a plain paced loop's, and the size of an hour's run."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jaxprof
from benchmarks.figure import Figure, folders, known
from benchmarks.processes import HERE, command, measured, python, test_support
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save

_NETWORK, _PAIRS, _SECONDS = "squeezenet", 3, 5
# A setting's title, rate and TFLite's threads. Flat out on two, a machine of two cores has none
# left for the sensors' reader.
_SETTINGS = {
    "paced": ("TFLite at 30 a second", 30, 1),
    "flat": ("TFLite flat out on 2 threads", 0, 2),
    "xla": ("XLA at 40 a second", 40, None),
}


def sustained(*settings: str) -> Iterator[Figure]:
    """SqueezeNet; the median p99 of three alternating pairs of 5 s. The hour is of synthetic
    calls, through the real loop and saving code.
    """
    for folder in folders(1):
        command("convert", _NETWORK, "-o", "model.tflite", folder=folder)
        for name in settings or _SETTINGS:
            yield _against_plain_loop(folder, *_SETTINGS[name])
        yield _size_of_an_hour(folder, jaxprof.load(logdir=folder / "traces"))


def _against_plain_loop(folder: Path, title: str, rate: int, threads: int | None) -> Figure:
    model = "model.tflite" if threads else _NETWORK
    options = [f"--duration={_SECONDS}s", "--runs=1", "--no-alone"]
    options += [f"--threads={threads}"] if threads else []
    options += [f"--rate={rate}"] if rate else []
    ours, plain = [], []
    for _ in range(_PAIRS):
        run = measured(model, *options, folder=folder).sustained
        assert run
        ours.append((known(run.calls.median_ms), known(run.calls.p99_ms)))
        arguments = map(str, (model, rate, _SECONDS, threads or 0))
        said = python(HERE / "plain_paced_loop.py", *arguments, folder=folder).output.split()
        plain.append((float(said[0]), float(said[1])))
    medians = [statistics.median(median for median, _ in side) for side in (ours, plain)]
    tails = [sorted(p99 for _, p99 in side) for side in (ours, plain)]
    listed = [", ".join(f"{ms:.3g}" for ms in side) for side in tails]
    detail = f"p99 {listed[0]} ms / {listed[1]} ms; medians {medians[0]:.3g} / {medians[1]:.3g} ms"
    error = statistics.median(tails[0]) / statistics.median(tails[1]) - 1
    return Figure(f"A sustained run's p99 against a plain loop, {title}", abs(error), 0.1, detail)


def _size_of_an_hour(folder: Path, real: Profile) -> Figure:
    """A real run's table, with an hour of made-up calls and readings, saved by the real code."""
    made_up = test_support("sustained")
    log = made_up.log_of(
        lambda at_s: 0.004 * math.exp(math.sin(at_s**2)), 100, 3600, made_up.heating(600)
    )
    case, store = log.added_to(real.cases[0]), RunStore(folder / "hour")
    saved = save(store, replace(real, id=None, cases=[case]))
    size = sum(file.stat().st_size for file in store.folder(str(saved.id)).iterdir())
    detail = f"{size / 1e6:.2f} MB for {case.sustained.calls.samples:,} made-up calls"
    return Figure("An hour's saved run / 5 MB", size / 5e6, 1, detail)
