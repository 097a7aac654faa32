"""How right TFLite's in-model column is, and what it costs."""

import statistics
from collections.abc import Iterator

from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.in_model import planted
from benchmarks.on_tflite import RUNS, case_of, loopback_board, peak_of_agent, sample
from benchmarks.processes import command
from jaxprof.results.profile import OTHER_ROW
from jaxprof.sources.catalog import BUILT_INS

_RESNET_8 = ("mlperf_resnet8_f32", "mlperf_resnet8_int8")


def tflite_in_model() -> Iterator[Figure]:
    """Five runs of `--device tflite --no-alone` for each row."""
    unplaced = {}
    for name in (*BUILT_INS, *_RESNET_8):
        model = name if name in BUILT_INS else sample(name)
        for folder in folders(1):
            for threads, words in ((1, "one thread"), (2, "two threads")):
                options = "--no-alone", f"--threads={threads}"
                cases = [case_of(model, folder, *options) for _ in range(RUNS)]
                errors = [known(case.in_model_ms) / known(case.model_ms) - 1 for case in cases]
                yield error_of(f"In-model rows against the model, `{name}`, {words}", errors, 0.03)
                unplaced[f"`{name}`, {words}"] = max(
                    sum(known(row.in_model_ms) for row in case.rows if row.layer == OTHER_ROW)
                    / known(case.busy_ms)
                    for case in cases
                )
    worst = max(unplaced, key=unplaced.__getitem__)
    detail = f"the most of {RUNS * len(unplaced)} runs" + (f", {worst}" if unplaced[worst] else "")
    yield Figure("Time on neither a layer nor `(layout)`", unplaced[worst], 0.01, detail)


def tflite_planted() -> Iterator[Figure]:
    """As `planted`, on TFLite."""
    return planted("--device=tflite")


def tflite_second_column() -> Iterator[Figure]:
    """Five pairs of second runs, with and without --no-in-model. Memory is from three pairs,
    through a real sshd.
    """
    for name in ("squeezenet", "mobilenetv2", "resnet50"):
        for folder in folders(1):
            usual = "layers", name, "--device=tflite"
            command(*usual, folder=folder)
            seconds = [
                (
                    command(*usual, folder=folder).seconds,
                    command(*usual, "--no-in-model", folder=folder).seconds,
                )
                for _ in range(RUNS)
            ]
            with loopback_board(folder) as board:
                peak_of_agent(board, name, folder)  # It finds the peaks.
                added = [
                    peak_of_agent(board, name, folder)
                    - peak_of_agent(board, name, folder, "--no-in-model")
                    for _ in range(3)
                ]
        yield ratio_of(f"A second run with both columns / with one, `{name}`", seconds, 1.3, "s")
        more = statistics.median(added) / 1e6
        label = f"The agent's memory for the second column / 100 MB, `{name}`"
        yield Figure(label, more / 100, 1, f"{more:.0f} MB")
