import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.boards import Board, needs_program
from support.cluster import Cluster
from support.commands import COMMAND, write

from jaxprof.hosts import batch_jobs

# A site's rules, chosen by a job's comment. A number is the most jobs that may be submitted, which
# is refused in the words and with the error of a QOS, since a real QOS needs Slurm's database.
SITE_RULES = """
local accepted, ended = {}, {}
function slurm_job_submit(job, partitions, user)
    if job.comment == "no-mem" and job.min_mem_per_node then
        slurm.log_user("Memory comes with the cores here")
        return slurm.ERROR
    end
    local count = job.array_inx and string.match(job.array_inx, "%d+$") + 1 or 1
    local limit = tonumber(job.comment)
    if not limit then return slurm.SUCCESS end
    -- slurm.jobs can be a second behind, so it is used only for the jobs that have ended.
    for id, other in pairs(slurm.jobs) do
        if other.job_state >= 3 and other.comment then ended[id] = other.comment end
    end
    local queued = accepted[limit] or 0
    for _, comment in pairs(ended) do
        if comment == job.comment then queued = queued - 1 end
    end
    if queued + count > limit then
        slurm.log_user("QOSMaxSubmitJobPerUserLimit")
        return 2050
    end
    accepted[limit] = (accepted[limit] or 0) + count
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
ENDLESS_NET = """
import os, subprocess, time

def net(x):
    with open("attempts", "a") as attempts:
        attempts.write("x")
    subprocess.run(["scontrol", "update", "JobId=" + os.environ["SLURM_JOB_ID"], "EndTime=now+1"])
    time.sleep(600)
"""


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


@pytest.fixture(scope="session")
def strict_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    write(folder / "job_submit.lua", SITE_RULES)
    cluster = Cluster(
        folder,
        MaxArraySize=4,
        MaxJobCount=8,
        MinJobAge=2,
        JobSubmitPlugins="lua",
        JobAcctGatherType="jobacct_gather/linux",
        JobAcctGatherParams="OverMemoryKill",
        JobAcctGatherFrequency=1,
    )
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session")
def endless_run(strict_cluster):
    """Slurm looks for jobs that are out of time every 30 s, so this starts before other tests."""
    write(strict_cluster.folder / "net.py", ENDLESS_NET)
    with subprocess.Popen(
        [*COMMAND, "layers", "net.py:net", "--input=1x8", "--on=slurm", "--sbatch=time=5"],
        cwd=strict_cluster.folder,
        env=os.environ | strict_cluster.environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.terminate()
