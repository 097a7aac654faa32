"""How often `layers --against` is right, beside pytest-benchmark on the same changes."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import command, environment_in

_TRIES, _LIMIT = 20, "2%"
_MODEL = """
import jax, numpy as np
from benchmarks.chains import Blocks

def make():
    return Blocks({}), np.ones((256, 384), "float32")

def test_model(benchmark):
    model, x = make()
    weights, apply = jax.jit(model.init)(jax.random.key(0), x), jax.jit(model.apply)
    apply(weights, x).block_until_ready()
    benchmark(lambda: apply(weights, x).block_until_ready())
"""
_UNCHANGED, _SLOWER, _WIDER = "widened=1", "widened=1, overall=1.05", "widened=1.3"
_HALF_BUSY = """
import time
while True:
    end = time.monotonic() + 0.7
    while time.monotonic() < end:
        pass
    time.sleep(0.7)
"""


def against_slower() -> Iterator[Figure]:
    """Eight equal layers in a git repository, with --no-alone. Before each try, pytest-benchmark
    times the old model and then the new one.
    """
    yield _caught("A model with 5% more work", _SLOWER, "(model)")


def against_busy() -> Iterator[Figure]:
    """As `against_slower`, beside a process that keeps one core busy half of the time."""
    with subprocess.Popen([sys.executable, "-c", _HALF_BUSY]) as other:
        try:
            yield _caught("The same, with a core busy half of the time", _SLOWER, "(model)")
        finally:
            other.kill()


def against_layer() -> Iterator[Figure]:
    """As `against_slower`, with one layer widened."""
    yield _caught("A layer with 30% more work", _WIDER, "block3")


def against_unchanged() -> Iterator[Figure]:
    """As `against_slower`, with no change and twice the tries."""
    tries = list(_tries(_UNCHANGED, 2 * _TRIES))
    verdicts, peer = [found["passed"] for found, _ in tries], sum(fails for _, fails in tries)
    detail = f"of {len(tries)}; pytest-benchmark {peer}"
    yield Figure("An unchanged model: false alarms", verdicts.count(False), 1, detail)
    yield Figure("An unchanged model: cannot judge", verdicts.count(None), 2, f"of {len(tries)}")


def against_time() -> Iterator[Figure]:
    """Three pairs, from cold."""
    pairs = []
    for apart in folders(3):
        with _repository() as folder:
            gated = command(
                "layers", "squeezenet", "--against=HEAD", "--fail-above=10%", folder=folder
            )
        both_s = sum(command("layers", "squeezenet", folder=apart).seconds for _ in range(2))
        pairs.append((gated.seconds, both_s))
    yield ratio_of("`--against` on SqueezeNet / two runs of `layers`", pairs, 2, "s")


def _caught(name: str, change: str, layer: str) -> Figure:
    """More FLOPs fail a noisy row too, so the detail says how often the times were enough."""
    tries, subject = list(_tries(change, _TRIES)), "The model" if layer == "(model)" else layer
    caught = sum(any(x.startswith(subject) for x in found["failures"]) for found, _ in tries)
    rows = [row for found, _ in tries for row in found["rows"] if row["layer"] == layer]
    detail = (
        f"of {_TRIES}; {statistics.median(row['net_ratio'] for row in rows) - 1:+.1%} in time; "
        f"{sum(row['verdict'] == 'slower' for row in rows)} by times alone; "
        f"pytest-benchmark fails {sum(fails for _, fails in tries)}"
    )
    return Figure(f"{name}: named", caught, _TRIES - 1, detail, is_minimum=True)


def _tries(change: str, count: int) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each try's comparison, and whether pytest-benchmark failed."""
    gate = "--against=HEAD", f"--fail-above={_LIMIT}", "--no-alone", "--format=json"
    with _repository() as folder:
        for number in range(count):
            (folder / "model.py").write_text(_MODEL.format(_UNCHANGED))
            storage = f"--benchmark-storage=peer{number}"
            _run(folder, "pytest", "model.py", storage, "--benchmark-autosave").check_returncode()
            (folder / "model.py").write_text(_MODEL.format(change))
            limits = "--benchmark-compare", f"--benchmark-compare-fail=median:{_LIMIT}"
            peer = _run(folder, "pytest", "model.py", storage, *limits)
            done = _run(folder, "jaxprof", "layers", "model.py:make", *gate)
            yield json.loads(done.stdout), "has regressed" in peer.stdout + peer.stderr


def _run(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env=environment_in(folder),
        capture_output=True,
        text=True,
    )


@contextmanager
def _repository() -> Iterator[Path]:
    who = "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"
    for folder in folders(1):
        (folder / "model.py").write_text(_MODEL.format(_UNCHANGED))
        for words in (["init"], ["add", "model.py"], ["commit", "-m", "A model"]):
            subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True)
        yield folder
