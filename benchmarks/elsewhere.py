"""What measuring over SSH and on Slurm costs, on an sshd and a cluster on loopback."""

import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import command, measured, python, test_support
from jaxprof.request import parse_request
from jaxprof.results.profile import Case
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Collector
from jaxprof.runner.executors.outcomes import Outcome
from jaxprof.runner.new_run import ModelFacts
from jaxprof.runner.plan import plan

_NET = """
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (32, 64, 64):
            x = nn.relu(nn.Conv(width, (3, 3), 2)(x))
        return nn.Dense(10)(x.mean((1, 2)))
"""
# A fixed number of samples, since the default would take as long as the noise decides.
_LAYERS = ["layers", "net.py:Net", "--input", "x.npy", "--runs", "20"]


def _project(folder: Path) -> None:
    (folder / "net.py").write_text(_NET)
    np.save(folder / "x.npy", np.random.default_rng(0).random((8, 96, 96, 3), "float32"))


def second_run_on_a_host() -> Iterator[Figure]:
    """A small convolutional network with 20 samples, through a real sshd; five pairs."""
    for folder in folders(1):
        _project(folder)
        host = test_support("boards").Board(folder / "host", "host", folder / "config")
        typed = f"cd {folder} && {shlex.join([sys.executable, '-m', 'jaxprof', *_LAYERS])}"
        ssh = ["ssh", "-F", str(folder / "config"), "host", typed]
        try:
            on, heard, extra_s = host.become_server(), host.keep_input(), []
            for _ in range(6):
                remote_s, start = command(*_LAYERS, *on, folder=folder).seconds, time.perf_counter()
                subprocess.run(ssh, check=True, capture_output=True)
                extra_s.append(remote_s - (time.perf_counter() - start))
        finally:
            host.stop()
        yield Figure("--on ssh: kB sent by a second run", heard.stat().st_size // 1000, 100, "")
    later = sorted(extra_s[1:])
    name = "--on ssh: seconds more than the same command typed there"
    detail = f"{later[0]:.1f} to {later[-1]:.1f}; the first run, which sends Flax, {extra_s[0]:.0f}"
    yield Figure(name, later[len(later) // 2], 3, detail)


def two_nodes() -> Iterator[Figure]:
    """A small convolutional network on a real Slurm whose nodes have a core each; two pairs."""
    for folder in folders(1):
        _project(folder)
        cluster = test_support("cluster").Cluster(folder / "slurm")

        def seconds(partition: str, folder: Path = folder) -> float:
            arguments = *_LAYERS, "--batch=1,2,...,8", f"--on=slurm:{partition}"
            settings = {"SLURM_CONF": str(folder / "slurm" / "slurm.conf")}
            return python("-m", "jaxprof", *arguments, folder=folder, settings=settings).seconds

        try:
            seconds("main")  # It fills the caches.
            pairs = [(seconds("main"), seconds("one")) for _ in range(2)]
        finally:
            cluster.stop()
    yield ratio_of("--on slurm: eight cases on two nodes / on one", pairs, 0.65, "s")


def collecting() -> Iterator[Figure]:
    """SqueezeNet's case is handed to the collector at once, and the run is saved; five pairs."""
    for folder in folders(1):
        case = measured("squeezenet", folder=folder)
        pairs = [
            (_collecting_s(case, 200, folder), _collecting_s(case, 20, folder)) for _ in range(5)
        ]
    yield ratio_of("Collecting and saving 200 cases / 20", pairs, 12, "s")


def _collecting_s(case: Case, count: int, folder: Path) -> float:
    request = parse_request("squeezenet", batch=range(1, count + 1))
    specs, start, model = plan(request), time.perf_counter(), ModelFacts("squeezenet", {})
    outcomes = (Outcome(x, replace(case, batch=x.variant.batch), model=model) for x in specs)
    result = Collector(request, specs, RunStore(folder / "many")).collect(outcomes)
    assert len(result.profile.cases) == count
    return time.perf_counter() - start
