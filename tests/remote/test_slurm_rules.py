"""`--on slurm` under a real cluster's rules: its variables, defaults and permissions."""

import os
import pickle
import pwd
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.boards import wait_for
from support.commands import jaxprof as command
from support.commands import write

from jaxprof.errors import RequestError
from jaxprof.hosts import slurm
from jaxprof.hosts.batch_jobs import BatchJobs, BatchTask

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.usefixtures("in_scratch_folder")]

MODEL = ["net.py:net", "--input=2x8", "--runs=1", "--warmup=0", "--no-in-model"]


@pytest.fixture
def asked_for(cluster, monkeypatch):
    """Runs `layers` until its first job is queued, and gives what Slurm knows of that job."""
    write("net.py", "def net(x): return x + 1")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    submit, found = slurm.submit, []

    def submit_and_give_up(*arguments):
        found.append(cluster.describe(submit(*arguments)))
        raise RequestError("That is enough.")

    def run(*options):
        done = command("layers", *MODEL, "--sbatch=hold", *options)
        assert "That is enough." in done.err, done.err
        return found.pop()

    monkeypatch.setattr(slurm, "submit", submit_and_give_up)
    return run


def test_a_cpu_case_gets_a_node_with_all_its_memory(asked_for):
    for options in (["--on=slurm"], ["--on=slurm:gpu", "--device=cpu"]):
        job = asked_for(*options)
        assert (job["OverSubscribe"], job["MinMemoryNode"]) == ("NO", "0")
        assert "TresPerNode" not in job


@pytest.mark.parametrize(
    ("options", "gres", "cpus", "memory"),
    [
        ([], "gres:gpu:1", "4", "22500M"),
        (["--device=gpu", "--data-parallel=2"], "gres:gpu:2", "8", "45000M"),
        (["--sbatch=gres=gpu:h100:4"], "gres:gpu:h100:4", "16", "90000M"),
        (["--sbatch=gres=scratch:1"], "gres:gpu:1,gres:scratch:1", "4", "22500M"),
        (["--sbatch=mem=3G", "--sbatch=cpus-per-task=2"], "gres:gpu:1", "2", "3G"),
    ],
)
def test_a_gpu_case_gets_its_gpus_and_their_share_of_the_node(
    asked_for, options, gres, cpus, memory
):
    job = asked_for("--on=slurm:gpu", *options)
    assert job["TresPerNode"].replace("gres/", "gres:") == gres and job["OverSubscribe"] == "OK"
    assert (job["CPUs/Task"], job["MinMemoryNode"]) == (cpus, memory)


def test_a_partition_that_has_rules_on_memory_is_asked_for_no_more(asked_for):
    assert asked_for("--on=slurm:capped")["MinMemoryNode"] == "2000M"
    assert asked_for("--on=slurm:capped", "--device=cpu")["MinMemoryNode"] == "2000M"
    assert asked_for("--on=slurm:by-cpu")["MinMemoryNode"] == "16000M"
    assert asked_for("--on=slurm:by-gpu")["MinMemoryNode"] == "1000M"  # until it is placed


def test_options_beat_sbatchs_variables_which_fill_in_the_rest(asked_for, monkeypatch):
    variables = {"PARTITION": "one", "TIMELIMIT": "3", "JOB_NAME": "other", "ACCOUNT": "vision"}
    variables |= {"GPUS": "3", "GRES": "gpu:4", "EXCLUSIVE": "exclusive", "MEM_PER_CPU": "100"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    job = asked_for("--on=slurm:gpu", "--sbatch=time=30", "--sbatch=mem=2G")
    assert (job["Partition"], job["TimeLimit"], job["MinMemoryNode"]) == ("gpu", "00:30:00", "2G")
    assert job["JobName"].startswith("jaxprof-") and job["Account"] == "vision"
    assert job["TresPerNode"].endswith("gpu:1") and "TresPerJob" not in job
    assert job["OverSubscribe"] == "OK"
    job = asked_for("--on=slurm")
    assert (job["Partition"], job["TimeLimit"], job["MinMemoryCPU"]) == ("one", "00:03:00", "100M")


def test_no_variable_hides_a_job_or_keeps_it_from_running_or_being_cancelled(cluster, monkeypatch):
    variables = {"SQUEUE_PARTITION": "one", "SQUEUE_ACCOUNT": "other", "SINFO_PARTITION": "one"}
    variables |= {"SCANCEL_PARTITION": "one", "SCANCEL_STATE": "PENDING", "LOGNAME": "nobody"}
    variables |= {"SBATCH_ARRAY_INX": "0-3", "SBATCH_WAIT": "1", "SBATCH_EXPORT": "NONE"}
    variables |= {"SBATCH_OUTPUT": "/dev/null", "SLURM_ARRAY_JOB_ID": "9", "CHOSEN": "here"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def work():
        Path(os.environ["CHOSEN"]).touch()
        time.sleep(600)

    def stop_once_running(stage, _):
        if "1 running" in stage and Path("here").exists():
            jobs.stop()

    jobs = BatchJobs(Path("jobs"), "main")
    jobs.check()
    assert list(jobs.run([BatchTask("only", work)], stop_once_running)) == []
    wait_for(lambda: not cluster.jobs(), within_s=20)
    assert len(list(Path("jobs").glob("*_log.out"))) == 1


def test_a_job_waits_for_a_node_that_is_out_of_service(cluster):
    def stop_once_slurm_says_why(stage, _):
        if "(" in stage:
            jobs.stop()

    jobs = BatchJobs(Path("jobs"), "gpu")
    assert list(jobs.run([BatchTask("only", bytes, gpus=2)], stop_once_slurm_says_why)) == []


def test_a_job_that_a_limit_on_memory_holds_back_goes_again_with_the_default(cluster, monkeypatch):
    # As for the limit of a QOS, which jaxprof learns of only from the job's reason for waiting.
    unlimited = replace(slurm.describe_partition("small"), most_memory_mb=None)
    monkeypatch.setattr(slurm, "describe_partition", lambda _: unlimited)
    tasks = [
        BatchTask("memory", lambda: os.environ["SLURM_MEM_PER_NODE"].encode()),
        BatchTask("empty", bytes),
    ]
    found = BatchJobs(Path("jobs"), "small").run(tasks, lambda *_: None)
    assert {task.name: result for task, result in found} == {"memory": b"1000", "empty": b""}


AS_NOBODY = """
import os, pickle, pwd, sys, time
from pathlib import Path
import submitit.core.utils
from jaxprof.hosts.batch_jobs import BatchJobs, BatchTask

nobody = pwd.getpwnam("nobody")
os.setgroups([]), os.setgid(nobody.pw_gid), os.setuid(nobody.pw_uid)
jobs, stages = BatchJobs(Path("jobs"), "unlisted", python="./python"), []

def stop_once_running(stage, _):
    stages.append(stage)
    if "1 running" in stage or len(stages) > 300:
        sys.stdout.buffer.write(pickle.dumps((stage, os.popen("squeue --noheader").read())))
        jobs.stop()

jobs.check()
assert list(jobs.run([BatchTask("only", bytes)], stop_once_running)) == []
"""


def test_a_user_who_is_not_root_follows_and_cancels_a_job_in_a_hidden_partition(cluster):
    with tempfile.TemporaryDirectory() as folder:  # That user cannot enter pytest's folders.
        shutil.chown(folder, pwd.getpwnam("nobody").pw_uid)
        write(f"{folder}/python", "#!/bin/sh\nexec sleep 600")  # Nor may it run this Python.
        Path(folder, "python").chmod(0o755)
        said = subprocess.check_output([sys.executable, "-c", AS_NOBODY], cwd=folder)
        assert pickle.loads(said) == ("0 queued, 1 running, 0 done", "")
        wait_for(lambda: not cluster.jobs(), within_s=20)
