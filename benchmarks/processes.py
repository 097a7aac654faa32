"""Runs a command in a fresh process, and reports its time and peak memory."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jaxprof
from jaxprof.results.profile import Case

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    output: str


def python(
    *arguments: str | Path, folder: Path, settings: dict[str, str] | None = None, error: str = ""
) -> Finished:
    """`folder` holds the compilation cache and the runs, so a new one gives a cold start.

    With `error`, the command must fail with those words.
    """
    environment = os.environ | {
        "JAXPROF_CACHE_DIR": str(folder / "cache"),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(HERE.parent),
        **(settings or {}),
    }
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        said = errors.read()
        if bool(process.returncode) != bool(error) or error not in said:
            raise RuntimeError(f"{arguments} ended with code {process.returncode}:\n{said}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Finished(seconds, usage.ru_maxrss * unit, output.read())


def command(*arguments: str, folder: Path) -> Finished:
    return python("-m", "jaxprof", *arguments, folder=folder)


def measured(*arguments: str, folder: Path) -> Case:
    """The first case of a run of `jaxprof layers`."""
    command("layers", *arguments, folder=folder)
    return jaxprof.load(logdir=folder / "traces").cases[0]


def cases_of(count: int, *arguments: str) -> list[Case]:
    """Of so many runs, which share a compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        return [measured(*arguments, folder=Path(folder)) for _ in range(count)]


def test_support(name: str) -> Any:
    sys.path.append(str(HERE.resolve().parent / "tests"))
    return importlib.import_module(f"support.{name}")
