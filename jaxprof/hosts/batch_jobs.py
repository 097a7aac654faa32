"""Runs tasks as Slurm jobs, through submitit, and gives each result as soon as it is there.

A job leaves its result in a file. Many clusters have no accounting, which submitit would ask.
"""

import logging
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from jaxprof.cache_folder import make_private_folder
from jaxprof.errors import RequestError, RunError
from jaxprof.hosts import slurm
from jaxprof.hosts.slurm import JobState, SlurmFailed
from jaxprof.whole_files import write_whole

_ATTEMPTS = 2
_LARGEST_ARRAY = 1000  # Slurm's default limit
_CPUS_FOR_A_GPU = 4
_LOOK_S, _SHORTEST_POLL_S, _LONGEST_POLL_S, _NO_ANSWER_S = 0.1, 1.0, 15.0, 600.0
_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED"}
# A network file system can show a job's result this long after the job has ended well.
_LATE_S = {"COMPLETED": 60.0, "COMPLETING": 20.0, "": 60.0}
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "ran out of time",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "FAILED": "crashed or was killed",
}
_CANNOT_START = re.compile(r"No module named|No such file|not found|Permission denied|ImportError")


@dataclass(frozen=True)
class Task:
    name: str  # letters, digits and hyphens, and the same when a run is resumed
    work: Callable[[], bytes]
    gpus: int = 0


@dataclass(frozen=True)
class Lost:
    reason: str


class BatchJobs:
    """The jobs of one run, named after their folder. That is private: it holds the arguments."""

    def __init__(
        self,
        folder: Path,
        partition: str | None = None,
        settings: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> None:
        self._folder, self._name = folder.absolute(), f"jaxprof-{folder.name}"
        self._partition, self._python = partition, python
        self._settings = slurm.checked_settings(settings or {})
        self._stopped, self._submitting = threading.Event(), threading.Lock()
        self._jobs: dict[str, str] = {}  # by the task's name

    def check(self) -> None:
        slurm.check_cluster(self._partition, self._folder)

    def result_of(self, name: str) -> bytes | None:
        with suppress(OSError):
            return (self._folder / f"{name}.result").read_bytes()
        return None

    def stop(self, cancels: bool = True) -> None:
        """May be called from any thread. `run` then gives what has finished, and ends."""
        self._stopped.set()
        with self._submitting, suppress(SlurmFailed):
            if cancels and self._folder.exists():
                slurm.cancel(self._name)
                # The folder may be kept for a failed job's log. These hold the model's arguments.
                for file in self._folder.glob("*.pkl"):
                    file.unlink(missing_ok=True)

    def forget(self, name: str) -> None:
        (self._folder / f"{name}.result").unlink(missing_ok=True)

    def run(
        self, tasks: Sequence[Task], progress: Callable[[str, float], None]
    ) -> Iterator[tuple[Task, bytes | Lost]]:
        """It takes over the jobs of these tasks that an earlier command left in the queue."""
        waiting, attempts = {task.name: task for task in tasks}, Counter[str]()
        states = self._states() if self._folder.exists() else {}
        self._make_folder()
        self._take_over(waiting, states or {})
        started = polled = answered = time.monotonic()
        ended: dict[str, float] = {}  # when each job was first seen to be over
        while waiting:
            is_last_look = self._stopped.is_set()
            for name in self._finished().intersection(waiting):
                yield waiting.pop(name), self.result_of(name) or Lost("its result cannot be read")
            if is_last_look:
                return
            self._submit([task for name, task in waiting.items() if name not in self._jobs])
            now = time.monotonic()
            if now - polled >= min(max((now - started) / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S):
                polled, finished = now, None
                if (found := self._states()) is not None:
                    states, answered, finished = found, now, self._finished()
                elif now - answered > _NO_ANSWER_S:
                    raise RunError(
                        "Slurm has stopped answering.", "Resume the run when Slurm answers again."
                    )
                for name in [x for x in waiting if finished is not None and x not in finished]:
                    if lost := self._loss(name, (found or {}).get(self._jobs.get(name, "")), ended):
                        attempts[name] += 1
                        self._jobs.pop(name)
                        if attempts[name] == _ATTEMPTS:
                            yield waiting.pop(name), lost
            progress(self._stage(waiting, states or {}, len(tasks)), 1 - len(waiting) / len(tasks))
            self._stopped.wait(_LOOK_S * bool(waiting))

    def _make_folder(self) -> None:
        try:
            make_private_folder(self._folder)
        except OSError as error:
            cause = f"Cannot make {self._folder} a private folder: {error.strerror}."
            raise RequestError(cause, "Choose another folder with --logdir.") from error

    def _states(self) -> dict[str, JobState] | None:
        with suppress(SlurmFailed):
            return slurm.states_of(self._name)
        return None

    def _finished(self) -> set[str]:
        return {file.stem for file in self._folder.glob("*.result")}

    def _take_over(self, waiting: Mapping[str, Task], states: Mapping[str, JobState]) -> None:
        for file in self._folder.glob("*.job"):
            job = file.read_text()
            if (
                file.stem in waiting
                and job in states
                and states[job].state in (*_QUEUED, "RUNNING")
            ):
                self._jobs[file.stem] = job

    def _stage(
        self, waiting: Mapping[str, Task], states: Mapping[str, JobState], count: int
    ) -> str:
        own = [states[job] for name in waiting if (job := self._jobs.get(name, "")) in states]
        running = sum(each.state not in _QUEUED for each in own)
        stage = f"{len(waiting) - running} queued, {running} running, {count - len(waiting)} done"
        return stage + (
            f" ({own[0].reason})" if own and not running and own[0].reason != "None" else ""
        )

    def _loss(self, name: str, found: JobState | None, ended: dict[str, float]) -> Lost | None:
        """Raises RequestError if no job could fare better."""
        state, job = found.state if found else "", self._jobs.get(name)
        if not job or state in (*_QUEUED, "RUNNING"):
            return None
        if time.monotonic() - ended.setdefault(job, time.monotonic()) < _LATE_S.get(state, 0):
            return None
        log, where = (
            self._folder / f"{job}_0_log.out",
            f" on {found.node}" if found and found.node else "",
        )
        if state in ("FAILED", "COMPLETED") and not (self._folder / f"{name}.started").exists():
            self._check_start(log, where)
        ending = _ENDINGS.get(state, "ended without a result")
        return Lost(f"job {job}{where} {ending}" + f", and its log is {log}" * log.exists())

    def _check_start(self, log: Path, where: str) -> None:
        if not log.exists():
            logdir = self._folder.parents[1]
            raise RequestError(
                f"A job{where} left no log, so the nodes cannot write to {logdir}.",
                "Give --logdir a folder that this machine and the nodes share.",
            )
        said = log.read_text(errors="replace").strip().rpartition("\n")[2]
        if _CANNOT_START.search(said):
            raise RequestError(
                f"A job{where} could not start jaxprof: {said:.300}",
                "The nodes need a Python with jaxprof[slurm] and JAX. Run jaxprof from one that "
                "they can see, or name it with --remote-python.",
            )

    def _submit(self, tasks: Sequence[Task]) -> None:
        for gpus, group in groupby(sorted(tasks, key=lambda x: x.gpus), key=lambda x: x.gpus):
            alike = list(group)
            for start in range(0, len(alike), _LARGEST_ARRAY):
                with self._submitting:
                    if not self._stopped.is_set():
                        self._submit_array(alike[start : start + _LARGEST_ARRAY], gpus)

    def _submit_array(self, tasks: Sequence[Task], gpus: int) -> None:
        # Or importing it would configure logging anew, which closes the program's own handlers.
        os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        logging.getLogger("submitit").setLevel(logging.ERROR)
        python = shlex.quote(os.path.expanduser(self._python or sys.executable))  # noqa: PTH111
        executor = submitit.SlurmExecutor(self._folder, python=python)
        executor.update_parameters(
            job_name=self._name,
            partition=self._partition,
            time=None,
            wckey=None,
            use_srun=False,  # The batch step has all that was allocated, whatever srun would get.
            stderr_to_stdout=True,
            additional_parameters={"no_requeue": True, **self._needs(gpus), **self._settings},
        )
        try:
            jobs = executor.map_array(partial(_in_job, str(self._folder)), tasks)
        except (FailedJobError, FailedSubmissionError) as error:
            said = [line for line in str(error).splitlines() if line.startswith("sbatch:")]
            raise RequestError(
                f"Slurm refused the jobs. {' '.join(said[:2]) or error!s:.400}",
                "Check the partition, --sbatch, and that it has the GPUs that --device asks for.",
            ) from None
        for task, job in zip(tasks, jobs, strict=True):
            self._jobs[task.name] = job.job_id
            (self._folder / f"{task.name}.job").write_text(job.job_id)

    def _needs(self, gpus: int) -> dict[str, Any]:
        """Slurm gives a GPU to one job at a time. A CPU's caches are shared by the whole node."""
        has_gpus = any(x.startswith("gpus") or x == "gres" for x in self._settings)
        if not (gpus or has_gpus):
            return {"exclusive": True}
        cpus = {} if "cpus_per_gpu" in self._settings else {"cpus_per_task": _CPUS_FOR_A_GPU}
        return cpus | ({} if has_gpus else {"gres": f"gpu:{gpus}"})


def _in_job(folder: str, task: Task) -> None:
    # submitit would outlast a cancellation, and end the job before its time is up.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    Path(folder, f"{task.name}.started").touch()
    write_whole(Path(folder, f"{task.name}.result"), task.work())
    sys.stdout.flush()
    os._exit(0)  # Taking JAX apart would keep the node for another second.
