"""How right TFLite's rows are, and what a run on a board costs."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jaxprof
from benchmarks.figure import Figure, error_of, folders, known, ratio_of
from benchmarks.processes import HERE, command, measured, python, test_support
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS
from jaxprof.results.profile import Case
from jaxprof.sources.catalog import BUILT_INS

_CONVOLUTIONAL = [name for name in BUILT_INS if name not in ("vit", "gpt")]
_MLPERF = ("mlperf_resnet8_f32", "mlperf_resnet8_int8", "mlperf_kws_hybrid")
RUNS = 5


def sample(name: str) -> str:
    return str(test_support("samples").sample(f"tflite/{name}.tflite"))


def case_of(model: str, folder: Path, *options: str) -> Case:
    return measured(model, "--device", "tflite", *options, folder=folder)


def tflite_sums() -> Iterator[Figure]:
    """Five runs with --no-in-model, on one thread."""
    for name in (*_CONVOLUTIONAL, *_MLPERF):
        for folder in folders(1):
            model = sample(name) if name in _MLPERF else name
            cases = [case_of(model, folder, "--no-in-model") for _ in range(RUNS)]
        errors = [known(case.rows_ms) / known(case.model_ms) - 1 for case in cases]
        yield error_of(f"TFLite ops alone against the whole model, `{name}`", errors, 0.05)


def tflite_conversions() -> Iterator[Figure]:
    """One run of each conversion, on one thread."""
    errors, heavy, misplaced = {}, 0, []
    for name in BUILT_INS:
        for folder in folders(1):
            case = case_of(name, folder, "--runs", "1")
        assert case.deployment and case.deployment.conversion_error is not None
        errors[name] = case.deployment.conversion_error
        for row in (row for row in case.rows if row.kind in ("conv", "dense")):
            ops = [op for kernel in row.kernels for op in kernel.operation.split("+")]
            heavy += 1
            if not row.alone_ms or sum(op in CONTRACTIONS for op in ops) != 1:
                misplaced.append(f"{name} {row.layer}")
    worst = max(errors, key=errors.__getitem__)
    detail = f"{errors[worst]:.1e} for `{worst}`, the most of {len(errors)} networks"
    yield Figure("A float32 conversion's error / 1e-4", errors[worst] / 1e-4, 1, detail)
    yield Figure(
        "Convolutions and dense layers without their own op and time",
        len(misplaced) / heavy,
        0,
        " ".join([f"{len(misplaced)} of {heavy}", *misplaced]),
    )


@contextmanager
def loopback_board(folder: Path) -> Iterator[Any]:
    """This machine's Python behind a real sshd. An emulated board's times would mean nothing."""
    board = test_support("boards").Board(folder / "board", "board", folder / "ssh_config")
    try:
        yield board
    finally:
        board.stop()


def second_run() -> Iterator[Figure]:
    """Five runs through a real sshd on loopback, to this machine's Python. Start-up is the time of
    `jaxprof summary`. Most of a second run's time is its samples, so it is not much faster than the
    first.
    """
    for name in ("squeezenet", "resnet50"):
        seconds, sent = [], []
        for folder in folders(1):
            with loopback_board(folder) as board:
                heard = board.keep_input()
                command("layers", name, *board.options, folder=folder)
                for _ in range(RUNS):
                    start_up = command("summary", name, folder=folder).seconds
                    whole = command("layers", name, *board.options, folder=folder).seconds
                    found = jaxprof.load(logdir=folder / "traces").cases[0].deployment
                    assert found and found.measuring_ms
                    seconds.append(whole - start_up - found.measuring_ms / 1000)
                    sent.append(heard.stat().st_size)
        detail = f"{max(sent) / 1000:.1f} kB, counted on the board"
        yield Figure(f"Sent by a second run of `{name}` / 100 kB", max(sent) / 1e5, 1, detail)
        label = f"Time outside measuring and start-up, `{name}` / 2 s"
        yield ratio_of(label, [(each, 2.0) for each in seconds], 1, "s")


def agent_memory() -> Iterator[Figure]:
    """The sum of the agent's two processes' peaks, against a script that runs the model once; three
    pairs. The first run also finds the peaks, and is the top of the range.
    """
    once = HERE / "run_tflite_once.py"
    for name in ("mlperf_resnet8_f32", "squeezenet", "vgg16"):
        for folder in folders(1):
            file = sample(name) if name in _MLPERF else str(folder / "model.tflite")
            if name in BUILT_INS:
                command("convert", name, "-o", file, folder=folder)
            model = name if name in BUILT_INS else file
            with loopback_board(folder) as board:
                pairs = [
                    (
                        peak_of_agent(board, model, folder, "--no-in-model") / 1e6,
                        _peak_in(python(once, file, folder=folder).output) / 1e6,
                    )
                    for _ in range(3)
                ]
        yield ratio_of(
            f"The agent's peak memory with one column / running `{name}` once", pairs, 1.5, "MB"
        )


def peak_of_agent(board: Any, model: str, folder: Path, *options: str) -> int:
    """The sum of its two processes' peaks, which counts the pages that they share twice."""
    peaks: dict[int, int] = {}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(command, "layers", model, *board.options, *options, folder=folder)
        while wait([run], timeout=0.05).not_done:
            for pid in board.agents():
                with suppress(OSError):
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks[pid] = max(peaks.get(pid, 0), _peak_in(status))
        run.result()
    return sum(peaks.values())


def _peak_in(status: str) -> int:
    found = re.search(r"VmHWM:\s+(\d+) kB", status)
    return 1024 * int(found[1]) if found else 0
