"""`make gpu-check`: all that needs a GPU, in under ten minutes, with its results in one folder.

It imports nothing of jaxprof's, which need not be installed. To add a part, list it in `steps`.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
LIMIT_S = 580
_TEST_FILES = ("xla/test_gpu.py", "job/test_command_buffers.py", "against/test_on_gpu.py")
# A machine with a GPU may lack these, and nothing can be installed there.
_NOT_NEEDED = ("chardet", "msgspec", "platformdirs")
# A CPU is given longer, since it stands in for the GPU only to find faults.
_STAND_IN_SLOWDOWN = 4


class Step(NamedTuple):
    name: str
    arguments: Sequence[str | Path]  # for Python
    ends_by_s: float  # since the start, so a step may use what those before it left over


def steps(folder: Path, stand_in: bool) -> list[Step]:
    flags = ["--stand-in"] if stand_in else []
    tests: list[str | Path] = ["-m", "pytest", *(ROOT / "tests" / file for file in _TEST_FILES)]
    tests += ["-v", "-p", "no:cacheprovider", "--tb=short", "--failures-at-once", *flags]
    # Their time is mostly compiling.
    workers = min(max((os.cpu_count() or 1) // 2, 1), 6)
    parallel = ["-p", "xdist.plugin", "-n", str(workers)] if find_spec("xdist") else []
    return [
        Step("traces", ["-m", "benchmarks.gpu_traces", folder], 70),
        Step("figures", ["-m", "benchmarks.on_gpu", folder, *flags], 270),
        Step("tests", [*tests, *parallel, "-m", "gpu and not needs_idle_gpu"], 420),
        Step("idle power", [*tests, "-m", "needs_idle_gpu"], 445),
        Step("accelerator", ["-m", "benchmarks.on_accelerator", folder], 470),
        Step("tune", ["-m", "benchmarks.tune_on_gpu", folder, *flags], LIMIT_S),
    ]


def run(to_run: Sequence[Step], folder: Path, stand_in: bool = False) -> bool:
    """Goes on after a step that fails or takes too long. Returns whether all passed."""
    start, outcomes = time.monotonic(), []
    with tempfile.TemporaryDirectory() as work, (folder / "log.txt").open("a") as log:
        site = _as_installed(Path(work))
        for name in _NOT_NEEDED if stand_in else ():
            Path(site, f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([site, os.getenv("PYTHONPATH", "")]),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A plugin may need a package that is missing.
            "JAXPROF_CACHE_DIR": f"{work}/cache",
        }
        for step in to_run:
            print(f"\n==== {step.name}", file=log, flush=True)
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=work,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                ends_by_s = step.ends_by_s * (_STAND_IN_SLOWDOWN if stand_in else 1)
                code = process.wait(ends_by_s - (time.monotonic() - start))
                outcomes.append("FAILED" if code else "passed")
            except subprocess.TimeoutExpired:
                outcomes.append("RAN OUT OF TIME")
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            for stream in (sys.stdout, log):
                line = f"{step.name}: {outcomes[-1]}, at {time.monotonic() - start:.0f} s"
                print(line, file=stream, flush=True)
    return set(outcomes) == {"passed"}


def _as_installed(work: Path) -> str:
    """A folder in which the checkout's packages lie as pip would put them."""
    package = work / "site" / "jaxprof"
    package.mkdir(parents=True)
    for part in (*(ROOT / "jaxprof").iterdir(), ROOT / "edge", ROOT / "models"):
        (package / part.name).symlink_to(part)
    (package.parent / "benchmarks").symlink_to(ROOT / "benchmarks")
    return str(package.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--stand-in", action="store_true", help="let a CPU stand in for the GPU")
    given = parser.parse_args()
    needed = ("jax", "flax", "google.protobuf", "pytest", "rich", "typer")
    if missing := [name for name in needed if not find_spec(name.partition(".")[0])]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another: make PYTHON=...")
    probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
    if not given.stand_in and subprocess.run(probe, capture_output=True, timeout=60).returncode:
        sys.exit("JAX finds no GPU. `jaxprof doctor gpu` says why, and STAND_IN=1 tries a CPU.")
    given.folder.mkdir(parents=True, exist_ok=True)
    (given.folder / "log.txt").write_text("")
    passed = run(steps(given.folder, given.stand_in), given.folder, given.stand_in)
    print(f"The log, the figures and the traces are in {given.folder}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
