import tempfile
from pathlib import Path

import pytest
from support.boards import Board, needs_program
from support.cluster import Cluster

from jaxprof.hosts import batch_jobs


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    """One for all tests, since its first run takes the longest."""
    needs_program("ssh")
    folder = tmp_path_factory.mktemp("server")
    server = Board(folder / "gpubox", "gpubox", folder / "ssh_config")
    yield server
    server.stop()


@pytest.fixture
def server(running_server):
    running_server.on = running_server.become_server()
    yield running_server
    running_server.assert_left_nothing_running()


@pytest.fixture(scope="session")
def running_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        Path(folder).chmod(0o755)  # One test is a user who cannot enter pytest's own folders.
        cluster = Cluster(Path(folder))
        yield cluster
        cluster.stop()


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(batch_jobs, "_SHORTEST_POLL_S", 0.2)


@pytest.fixture
def cluster(running_cluster, monkeypatch, quick_polls):
    monkeypatch.setenv("SLURM_CONF", running_cluster.environment["SLURM_CONF"])
    yield running_cluster
    running_cluster.wait_until_idle()
    assert running_cluster.jobs() == []
