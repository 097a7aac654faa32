"""`--on slurm`, on a real cluster of two nodes."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from support.boards import wait_for
from support.commands import COMMAND, write
from support.commands import jaxprof as command

import jaxprof
from jaxprof.errors import RunError
from jaxprof.hosts import slurm
from jaxprof.hosts.batch_jobs import BatchJobs, BatchTask, Ending
from jaxprof.workers.places.ssh import SshAddress

# test_slurm_limits.py reads the end of `endless_run`, which waits for Slurm while these tests run.
pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.usefixtures("endless_run")]

NET = """
import os, time
import jax

with open("history.txt", "a") as history:
    history.write("The model is being built.")
open("config.json").close()

def net(x):
    while len(x) == 9 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.1)
    return jax.numpy.tanh(x)
"""
MODEL = ["net.py:net", "--input=1x8", "--runs=1", "--warmup=0", "--no-in-model"]


@pytest.fixture(autouse=True)
def net(in_scratch_folder):
    write("net.py", NET)
    write("history.txt", "")
    write("config.json", "{}")


def test_cases_and_repeats_are_spread_over_the_nodes_and_make_one_run(cluster):
    logdir = "my logs; $(touch x)"
    options = "--on=slurm:main", "--sbatch", "comment=a; `touch x`", "--logdir", logdir
    done = command("layers", *MODEL, "--batch=2,1", "--repeat=2", *options)
    assert done.code == 0 and "0 queued, 0 running, 4 done" in done.err, done.err
    run = jaxprof.load(logdir=logdir)
    assert [(case.batch, case.whole_model.processes) for case in run.cases] == [(2, 2), (1, 2)]
    assert {x for case in run.cases for x in case.location.split("+")} == {"node1", "node2"}
    assert not (run.partial or Path("x").exists() or Path(logdir, "slurm").exists())
    assert "different kinds" not in done.out and len(list(Path(logdir).rglob("*.xplane.pb"))) == 2


def test_ctrl_c_cancels_the_jobs_and_keeps_what_was_finished(cluster):
    Path("hold").touch()
    process = subprocess.Popen([*COMMAND, "layers", *MODEL, "--batch=1,9", "--on=slurm"])
    wait_for(lambda: Path("held").exists() and jaxprof.load().cases)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    wait_for(lambda: not cluster.jobs(), within_s=10)
    assert [case.batch for case in jaxprof.load().cases] == [1] and jaxprof.load().partial


def test_resuming_collects_the_jobs_that_finished_meanwhile(cluster):
    Path("hold").touch()
    process = subprocess.Popen([*COMMAND, "layers", *MODEL, "--batch=9", "--on=slurm"])
    wait_for(Path("held").exists)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 129 and cluster.jobs("running")
    assert [folder.stat().st_mode & 0o077 for folder in Path("traces/slurm").iterdir()] == [0]
    assert "No case has been measured yet" in command("show").out and command("runs").code == 0
    Path("hold").unlink()
    wait_for(lambda: not cluster.jobs())
    assert command("layers", "--resume=latest", "--on=local").code == 0
    run = jaxprof.load()
    assert run.cases[0].location.startswith("node") and not run.partial
    assert "--resume=latest" not in run.command


def hang_up_once_queued(cluster, *options):
    """As a script's background job, which ignores SIGINT. Returns the jobs that were queued."""
    words = [*COMMAND, "layers", *MODEL, *options]
    process = subprocess.Popen(["sh", "-c", 'trap "" INT; exec "$@"', "sh", *words])
    wait_for(lambda: list(Path("traces").rglob("*.job")))
    jobs = cluster.jobs()
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 129
    return jobs


def test_a_run_that_is_not_saved_leaves_no_job_and_no_file_when_the_terminal_closes(cluster):
    assert hang_up_once_queued(cluster, "--on=slurm", "--sbatch=hold", "--no-save")
    assert not cluster.jobs() and not Path("traces/slurm").exists()


def test_resuming_adds_to_the_settings_and_replaces_a_job_that_waits_with_the_old_ones(cluster):
    settings = "--sbatch=begin=now+3600", "--sbatch=comment=mine"
    ((first, *_),) = hang_up_once_queued(cluster, "--on=slurm", *settings)
    assert cluster.describe(first)["JobState"] == "PENDING"
    submit, jobs = slurm.submit, []
    with mock.patch.object(slurm, "submit", lambda *x: jobs.append(submit(*x)) or jobs[-1]):
        done = command("layers", "--resume=latest", "--sbatch=begin=now")
    assert done.code == 0 and cluster.describe(jobs[0])["Comment"] == "mine", done.err
    assert cluster.describe(first)["JobState"] == "CANCELLED"


def test_a_jobs_result_is_not_taken_for_another_places_on_resuming(cluster):
    places = "--on=slurm", "--on=ssh://box"
    unreachable = RunError("It is off.")
    with mock.patch.object(SshAddress, "open", side_effect=unreachable):
        assert command("layers", *MODEL, *places).code == 3
        assert list(Path("traces/slurm").rglob("*.result"))
        done = command("layers", "--resume=latest")
    assert done.code == 3 and "It is off." in done.err and len(jaxprof.load().cases) == 1


@pytest.mark.parametrize(("action", "edited"), [("layers", "net.py"), ("tune", "config.json")])
def test_a_job_stops_if_a_file_was_edited_while_it_was_queued(
    cluster, only_experiments, action, edited
):
    def edit_and_release():
        jobs = wait_for(cluster.jobs)
        write(edited, Path(edited).read_text() + "\n")
        cluster.ask("scontrol", "release", jobs[0][0])

    only_experiments("xla", "donation")
    with ThreadPoolExecutor() as pool:
        pool.submit(edit_and_release)
        done = command(action, *MODEL, "--on=slurm", "--sbatch=hold")
    assert done.code == 2 and f"since the job was submitted: {edited}." in done.err, done.err


def test_a_job_that_is_killed_cancelled_or_pre_empted_or_loses_its_node_is_tried_once_more(cluster):
    def work(name):
        with Path(name).open("a") as attempts:
            attempts.write("x")
        is_first, job = Path(name).read_text() == "x", os.environ["SLURM_JOB_ID"]
        if name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        elif name == "cancelled" and is_first:
            subprocess.run(["scancel", f"{os.environ['SLURM_ARRAY_JOB_ID']}_1"])
        elif name == "node" and is_first:
            node = f"NodeName={os.environ['SLURMD_NODENAME']}"
            subprocess.run(["scontrol", "update", node, "State=DOWN", "Reason=test"])
        elif name == "pre-empted" and is_first:
            urgent = "--partition=urgent", f"--nodelist={os.environ['SLURMD_NODENAME']}"
            subprocess.run(["sbatch", *urgent, "--exclusive", "--output=/dev/null", "--wrap=true"])
        time.sleep(30 * is_first)
        return job.encode()

    names = "killed", "cancelled", "pre-empted", "node"
    tasks = [BatchTask(name, partial(work, name)) for name in names]
    jobs = BatchJobs(Path("jobs"))
    results = {task.name: result for task, result in jobs.run(tasks, lambda *_: None)}
    jobs.stop()
    assert list(Path("jobs").glob("*_log.out")) and not list(Path("jobs").glob("*.pkl"))
    cluster.ask("scontrol", "update", "NodeName=node1,node2", "State=RESUME")
    assert [Path(task.name).read_text() for task in tasks] == ["xx"] * 4
    killed = results["killed"]
    assert (killed.ending, killed.attempts, killed.fix) == (Ending.CRASHED, 2, None)
    assert "was killed, and its log is" in killed.reason
    assert all(results[name].isdigit() for name in names[1:])


def test_what_no_job_could_get_past_ends_the_run_with_its_cause(cluster, monkeypatch):
    def refusal(*options):
        done = command("layers", *MODEL, *options)
        assert done.code == 2, done.err
        return done.err

    assert "Did you mean 'main'" in refusal("--on=slurm:mian")
    assert "cannot set wrap" in refusal("--on=slurm", "--sbatch=wrap=id")
    assert "Cannot read --sbatch" in refusal("--on=slurm", "--sbatch=mem=1\nid")
    assert "SLURM_CLUSTERS" in refusal("--on=slurm", "--sbatch=clusters=other")
    for variable, clusters in (("SBATCH_CLUSTERS", "other"), ("SLURM_CLUSTERS", "tests,other")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, clusters)
            assert variable in refusal("--on=slurm")
    no_gpus = refusal("--on=slurm", "--device=gpu", "--data-parallel=2")
    assert "that it has the GPUs" in no_gpus
    assert "Slurm refused the jobs" in refusal("--on=slurm", "--sbatch=gres=fpga:1")
    assert "would never start" in refusal("--on=slurm:one", "--sbatch=time=61")
    assert "--on cannot be" in refusal("--on=slurm:a;id")
    assert "cannot write logs" in refusal("--on=slurm", "--logdir=a\nid")
    assert "nodes cannot write to" in refusal("--on=slurm", f"--logdir={cluster.hidden}/traces")
    assert "could not start jaxprof" in refusal("--on=slurm", "--remote-python=/no/python")
    write("net.py", "import no_such_package")
    assert "Install 'no_such_package' in the Python on the nodes" in refusal("--on=slurm")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        assert "There is no sbatch here" in refusal("--on=slurm")
    assert command("runs", "--format=csv").rows == []


def test_the_experiments_of_tune_are_jobs_of_their_own(cluster, only_experiments):
    only_experiments("xla", "donation", "scans")
    write("net.py", "def net(state): return state + 1")
    done = command("tune", *MODEL, "--on=slurm", "--format=json")
    assert done.code == 0 and "2 done" in done.err, done.err
    result = json.loads(done.out)
    assert [each["change"] for each in result["candidates"]] == ["donate state"]
    assert result["not_tried"][0].startswith("scans") and not result["partial"]
    assert jaxprof.load(result["original"]["run"]).cases[0].location.startswith("node")
