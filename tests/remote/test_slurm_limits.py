"""`--on slurm` on a real cluster that limits arrays, jobs, memory and time."""

import os
import time
from functools import partial
from pathlib import Path

import pytest

from jaxprof.errors import RequestError
from jaxprof.hosts.batch_jobs import BatchJobs, BatchTask, Ending

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.usefixtures("in_scratch_folder")]


@pytest.fixture(autouse=True)
def on_strict_cluster(strict_cluster, endless_run, monkeypatch, quick_polls):
    monkeypatch.setenv("SLURM_CONF", strict_cluster.environment["SLURM_CONF"])


def run(tasks, **settings):
    """Returns the results by the tasks' names, and all that was shown as progress."""
    stages = []
    jobs = BatchJobs(Path("jobs"), settings=settings)
    found = jobs.run(tasks, lambda stage, _: stages.append(stage))
    return {task.name: result for task, result in found}, " ".join(stages)


def echoes(count):
    return [BatchTask(str(number), partial(str.encode, str(number))) for number in range(count)]


def test_a_job_that_runs_out_of_memory_is_not_tried_again_and_its_fix_names_mem():
    def hog():
        with Path("attempts").open("a") as attempts:
            attempts.write("x")
        held = b"x" * 300_000_000
        time.sleep(600)
        return held

    lost = run([BatchTask("hog", hog)], mem="200M")[0]["hog"]
    assert (lost.ending, lost.attempts) == (Ending.OUT_OF_MEMORY, 1) and "--sbatch mem=" in lost.fix
    assert Path("attempts").read_text() == "x"


def test_a_cluster_that_lets_no_job_choose_its_memory_gives_its_default():
    task = BatchTask("memory", lambda: os.environ["SLURM_MEM_PER_NODE"].encode())
    assert run([task], comment="no-mem")[0] == {"memory": b"1000"}


def test_a_user_who_may_submit_one_job_at_a_time_gets_every_result():
    results, stages = run(echoes(3), comment="1")
    assert results == {"0": b"0", "1": b"1", "2": b"2"} and "no more jobs" in stages


def test_a_sweep_goes_in_waves_if_it_is_larger_than_an_array_and_than_the_clusters_queue():
    results, stages = run(echoes(8))
    assert results == {str(number): str(number).encode() for number in range(8)}
    assert "no more jobs" in stages
    assert any("_" in file.read_text() for file in Path("jobs").glob("*.job"))  # Some are arrays.


def test_a_job_that_runs_out_of_time_is_not_tried_again_and_the_error_names_time(
    endless_run, strict_cluster
):
    said = endless_run.communicate()[1]
    assert endless_run.returncode == 3 and "1 case failed. For" in said, said
    assert "ran out of time" in said and "--sbatch time=" in said
    assert (strict_cluster.folder / "attempts").read_text() == "x"


def test_a_user_who_may_submit_no_job_is_refused_and_not_kept_waiting(endless_run):
    endless_run.wait()  # A user with a job in the queue does wait, since that job will end.
    with pytest.raises(RequestError, match=r"(?s)MaxSubmitJob.*--sbatch account="):
        run(echoes(2), comment="0")
