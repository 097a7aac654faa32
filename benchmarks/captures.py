"""How long `jaxprof capture` takes, beyond the steps that it traces and one compile."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jaxprof
from benchmarks.figure import Figure, folders, known
from benchmarks.jobs import SCRIPT
from benchmarks.processes import HERE, command
from jaxprof.results.store import RunStore

_JOBS, _ALLOWED_S, _LONGEST_START_S = 3, 10.0, 120.0


@contextmanager
def _running_job(folder: Path) -> Iterator[RunStore]:
    store, end = RunStore(folder / "traces"), time.monotonic() + _LONGEST_START_S
    with subprocess.Popen(
        [sys.executable, "-m", "jaxprof", "run", str(SCRIPT), f"--steps={10**7}", "--wait=5"],
        cwd=folder,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(HERE.parent)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as job:
        try:
            while not (store.mailboxes() and store.load("latest").job[0].steps):
                if job.poll() is not None or time.monotonic() > end:
                    raise RuntimeError("The job to capture did not start.")
                time.sleep(0.5)
            yield store
        finally:
            job.terminate()


def _extra_s(folder: Path, compile_s: float) -> float:
    """The untraced steps that come first are counted as the capture's own time."""
    seconds = command("capture", folder=folder).seconds
    capture = jaxprof.load(logdir=folder / "traces")
    (part,) = capture.job
    if not (capture.cases and part.capture and part.steps):
        raise RuntimeError("The capture has no per-layer table.")
    steps_s = part.capture.traced_steps * known(part.steps.timing.median_ms) / 1000
    return seconds - steps_s - compile_s


def capture_time() -> Iterator[Figure]:
    """Three running jobs, each captured twice. The 2 s of untraced steps count as the capture's
    own time.
    """
    first, second = [], []
    for folder in folders(_JOBS):
        with _running_job(folder) as store:
            (part,) = store.load("latest").job
            compile_ms = max(x.time_ms for x in part.compiles if x.function == "train_step")
            first.append(_extra_s(folder, compile_ms / 1000))
            second.append(_extra_s(folder, 0.0))
    for name, times in (
        ("A capture, from the command to its tables, less its steps and one compile", first),
        ("A second capture, less its steps", second),
    ):
        median_s = statistics.median(times)
        detail = f"{median_s:.1f} s; {min(times):.1f} to {max(times):.1f} s"
        yield Figure(f"{name} / {_ALLOWED_S:g} s", median_s / _ALLOWED_S, 1, detail)
