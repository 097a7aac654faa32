"""Runs tasks as Slurm jobs, and gives each result as soon as it is there.

submitit packs each task, and runs it on the node. sbatch is called from here, because submitit can
pass it neither options on its command line nor an environment. A job leaves its result in a file,
because many clusters have no accounting, which submitit would ask.
"""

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
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path

from jaxprof.cache_folder import make_private_folder
from jaxprof.errors import RequestError, RunError
from jaxprof.hosts import sbatch_options, slurm
from jaxprof.hosts.slurm import JobState, Partition, Refusal, Refused, SlurmFailed
from jaxprof.whole_files import write_whole

_ATTEMPTS = 2
_LARGEST_ARRAY = 1000  # Slurm's default limit
_LOOK_S = 0.1  # between looks for results in the folder
_SHORTEST_POLL_S, _LONGEST_POLL_S = 1.0, 15.0  # between questions to Slurm
_NO_ANSWER_S = 600.0
_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED"}
_ALIVE = {*_QUEUED, "RUNNING"}
_FORGOTTEN = JobState(state="", reason="", node="")
# A network file system can show a job's result this long after the job has ended well.
_LATE_S = {"COMPLETED": 60.0, "COMPLETING": 20.0, _FORGOTTEN.state: 60.0}
# Unless a cluster sets EnforcePartLimits or DenyOnLimit, such a job is accepted and waits for ever.
_NEVER_STARTS = re.compile(
    r"PartitionConfig|PartitionTimeLimit|MaxMemPerLimit|(QOS|Assoc)Max\w*Per(Job|Node)\w*"
)
_REFUSAL_FIX = "Check the partition, --sbatch, and that it has the GPUs that --device asks for."
_CANNOT_START = re.compile(r"No module named|No such file|not found|Permission denied|ImportError")


class Ending(Enum):
    """How a job ended without a result. The value completes "The job ..."."""

    OUT_OF_MEMORY = "ran out of memory"
    TIME_LIMIT = "ran out of time"
    CANCELLED = "was cancelled"
    PREEMPTED = "was pre-empted"
    NODE_FAILED = "lost its node"
    CRASHED = "crashed or was killed"
    UNREADABLE = "left a result that cannot be read"
    UNKNOWN = "ended without a result"


_ENDINGS_BY_STATE = {
    "OUT_OF_MEMORY": Ending.OUT_OF_MEMORY,
    "TIMEOUT": Ending.TIME_LIMIT,
    "CANCELLED": Ending.CANCELLED,
    "PREEMPTED": Ending.PREEMPTED,
    "NODE_FAIL": Ending.NODE_FAILED,
    "FAILED": Ending.CRASHED,
}
# What slurmstepd writes in a job's log. Without cgroups, no state says that memory ran out.
_ENDINGS_BY_LOG = {
    Ending.OUT_OF_MEMORY: re.compile(
        r"slurmstepd.*(oom[-_]kill event|[Ee]xceeded (\w+ )?memory limit)"
    ),
    Ending.TIME_LIMIT: re.compile(r"\*\*\* JOB .* DUE TO TIME LIMIT \*\*\*"),
}
# A job that ended in one of these ways would end so again, unless its options changed.
_FIXES = {
    Ending.OUT_OF_MEMORY: "Ask for more memory, as in --sbatch mem=128G.",
    Ending.TIME_LIMIT: "Ask for more minutes, as in --sbatch time=120.",
}


@dataclass(frozen=True)
class BatchTask:
    name: str  # letters, digits and hyphens, and the same when a run is resumed
    work: Callable[[], bytes]
    gpus: int = 0
    gpus_are_optional: bool = False  # On a partition without GPUs, the task then runs on the CPU.


@dataclass(frozen=True)
class LostJob:
    """A task that was given up, and how its last job ended."""

    ending: Ending
    attempts: int
    job: str
    node: str = ""
    log: Path | None = None

    @property
    def reason(self) -> str:
        """A clause, such as "job 7 on node1 ran out of time, and its log is ..."."""
        where = f" on {self.node}" if self.node else ""
        log = f", and its log is {self.log}" if self.log else ""
        return f"job {self.job}{where} {self.ending.value}{log}"

    @property
    def fix(self) -> str | None:
        """The option to change. None if the same job may well succeed another time."""
        return _FIXES.get(self.ending)


class BatchJobs:
    """The jobs of one run, named after their folder, which is private as it holds the arguments."""

    def __init__(
        self,
        folder: Path,
        partition: str | None = None,
        settings: Mapping[str, str] | None = None,
        python: str | None = None,
    ) -> None:
        """`settings` are those of --sbatch, and `python` is the nodes' interpreter."""
        self._folder, self._name = folder.absolute(), f"jaxprof-{folder.name}"
        self._partition = partition or os.environ.get("SBATCH_PARTITION")
        self._submitter = _Submitter(
            folder=self._folder,
            job_name=self._name,
            partition=self._partition,
            given=sbatch_options.parse_options(settings or {}),
            python=python or sys.executable,
        )
        self._asked_for = repr((self._partition, sorted((settings or {}).items()), python))
        self._stopped, self._submitting = threading.Event(), threading.Lock()
        self._jobs: dict[str, str] = {}  # the ID of each task's present job, by the task's name
        self._attempts = Counter[str]()  # by the task's name, for the jobs that have failed
        self._ended: dict[str, float] = {}  # when each job was first seen to be over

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
        self, tasks: Sequence[BatchTask], progress: Callable[[str, float], None]
    ) -> Iterator[tuple[BatchTask, bytes | LostJob]]:
        """Takes over any jobs of these tasks that an earlier command left in the queue."""
        waiting = {task.name: task for task in tasks}
        states = (self._ask_states() or {}) if self._folder.exists() else {}
        self._make_folder()
        self._take_over(waiting, states)
        started = polled = answered = time.monotonic()
        while waiting:
            is_last_look = self._stopped.is_set()
            for name in self._finished().intersection(waiting):
                result = self.result_of(name)
                yield waiting.pop(name), self._unreadable(name) if result is None else result
            if is_last_look:
                return
            now = time.monotonic()
            if now - polled >= min(max((now - started) / 20, _SHORTEST_POLL_S), _LONGEST_POLL_S):
                polled = now
                if (answer := self._ask_states()) is not None:
                    states, answered = answer, now
                    self._check_can_start(states)
                    self._submitter.try_again()
                    for name, lost in self._losses(waiting, states):
                        yield waiting.pop(name), lost
                elif now - answered > _NO_ANSWER_S:
                    raise RunError(
                        "Slurm has stopped answering.", "Resume the run when Slurm answers again."
                    )
            self._submit([task for name, task in waiting.items() if name not in self._jobs])
            progress(self._stage(waiting, states, len(tasks)), 1 - len(waiting) / len(tasks))
            if waiting:
                self._stopped.wait(_LOOK_S)

    def _make_folder(self) -> None:
        try:
            make_private_folder(self._folder)
        except OSError as error:
            cause = f"Cannot make {self._folder} a private folder: {error.strerror}."
            raise RequestError(cause, "Choose another folder with --logdir.") from error

    def _ask_states(self) -> dict[str, JobState] | None:
        with suppress(SlurmFailed):
            return slurm.states_of(self._name)
        return None

    def _finished(self) -> set[str]:
        return {file.stem for file in self._folder.glob("*.result")}

    def _take_over(self, waiting: Mapping[str, BatchTask], states: Mapping[str, JobState]) -> None:
        """A job that still waits for other resources than are asked for now is cancelled."""
        for file in self._folder.glob("*.job"):
            job, _, asked_for = file.read_text().partition("\n")
            state = states.get(job, _FORGOTTEN).state
            if file.stem not in waiting or state not in _ALIVE:
                continue
            if state == "PENDING" and asked_for != self._asked_for:
                with suppress(SlurmFailed):
                    slurm.cancel_job(job)
            else:
                self._jobs[file.stem] = job

    def _submit(self, tasks: Sequence[BatchTask]) -> None:
        while tasks and not self._submitter.limit_reached:
            with self._submitting:
                if self._stopped.is_set():
                    return
                for name, job in self._submitter.submit_some(tasks).items():
                    self._jobs[name] = job
                    (self._folder / f"{name}.job").write_text(f"{job}\n{self._asked_for}")
            tasks = [task for task in tasks if task.name not in self._jobs]

    def _check_can_start(self, states: Mapping[str, JobState]) -> None:
        """Raises RequestError for a job that would wait for ever, unless less memory may help."""
        if "," in (self._partition or ""):
            return  # The reason is that of only one partition, and another may take the job.
        for name, job in list(self._jobs.items()):
            found = states.get(job, _FORGOTTEN)
            if found.state != "PENDING" or not _NEVER_STARTS.fullmatch(found.reason):
                continue
            if job not in self._submitter.jobs_with_default_memory:
                cause = f"Slurm would never start job {job}, for the reason {found.reason}."
                raise RequestError(cause, _REFUSAL_FIX)
            # At first Slurm says only PartitionConfig, so any reason may be the memory.
            self._submitter.asks_for_memory = False
            with suppress(SlurmFailed):
                slurm.cancel_job(job)
                del self._jobs[name]

    def _stage(
        self, waiting: Mapping[str, BatchTask], states: Mapping[str, JobState], count: int
    ) -> str:
        own = [states[job] for name in waiting if (job := self._jobs.get(name, "")) in states]
        running = sum(each.state not in _QUEUED for each in own)
        stage = f"{len(waiting) - running} queued, {running} running, {count - len(waiting)} done"
        if own and not running and own[0].reason != "None":
            return f"{stage} ({own[0].reason})"
        if self._submitter.limit_reached:
            return f"{stage} (Slurm accepts no more jobs for now)"
        return stage

    def _unreadable(self, name: str) -> LostJob:
        job = self._jobs.get(name, "of an earlier command")
        return LostJob(Ending.UNREADABLE, attempts=self._attempts[name] + 1, job=job)

    def _losses(
        self, waiting: Mapping[str, BatchTask], states: Mapping[str, JobState]
    ) -> list[tuple[str, LostJob]]:
        """The tasks to give up. Any other whose job has failed is left to be submitted again."""
        finished, losses = self._finished(), []
        for name in [x for x in waiting if x in self._jobs and x not in finished]:
            job = self._jobs[name]
            found = states.get(job, _FORGOTTEN)
            if self._may_yet_finish(job, found.state):
                continue
            del self._jobs[name]
            self._attempts[name] += 1
            lost = self._diagnose(name, job, found)
            if lost.fix or lost.attempts >= _ATTEMPTS:
                losses.append((name, lost))
        return losses

    def _may_yet_finish(self, job: str, state: str) -> bool:
        if state in _ALIVE:
            return True
        now = time.monotonic()
        return now - self._ended.setdefault(job, now) < _LATE_S.get(state, 0)

    def _diagnose(self, name: str, job: str, found: JobState) -> LostJob:
        """Says how a job ended. Raises RequestError if no job could have fared better."""
        log, logged = self._folder / f"{job}_0_log.out", None
        with suppress(OSError):
            logged = log.read_text(errors="replace")
        ending = _ENDINGS_BY_STATE.get(found.state, Ending.UNKNOWN)
        for candidate, words in _ENDINGS_BY_LOG.items():
            if logged and words.search(logged):
                ending = candidate
        has_started = (self._folder / f"{name}.started").exists()
        if found.state in ("FAILED", "COMPLETED") and not has_started:
            self._check_start(logged, f" on {found.node}" if found.node else "")
        return LostJob(
            ending,
            attempts=self._attempts[name],
            job=job,
            node=found.node,
            log=None if logged is None else log,
        )

    def _check_start(self, logged: str | None, where: str) -> None:
        if logged is None:
            logdir = self._folder.parents[1]
            raise RequestError(
                f"A job{where} left no log, so the nodes cannot write to {logdir}.",
                "Give --logdir a folder that this machine and the nodes share.",
            )
        last_line = logged.strip().rpartition("\n")[2]
        if _CANNOT_START.search(last_line):
            raise RequestError(
                f"A job{where} could not start jaxprof: {last_line:.300}",
                "The nodes need a Python with jaxprof[slurm] and JAX. Run jaxprof from one that "
                "they can see, or name it with --remote-python.",
            )


@dataclass
class _Submitter:
    """Submits tasks in waves, each an array as large as Slurm will take.

    A user cannot read all of a cluster's limits, so they are learnt from what sbatch refuses.
    """

    folder: Path
    job_name: str
    partition: str | None
    given: sbatch_options.Options
    python: str
    limit_reached: bool = False  # Slurm would not take even one more job.
    asks_for_memory: bool = True  # until the cluster turns down the memory that jaxprof chose
    jobs_with_default_memory: set[str] = field(default_factory=set)
    _largest_array: int = _LARGEST_ARRAY
    _wave: int = _LARGEST_ARRAY  # how many jobs to offer next
    _has_submitted: bool = False

    def try_again(self) -> None:
        self.limit_reached = False

    def submit_some(self, tasks: Sequence[BatchTask]) -> dict[str, str]:
        """Offers Slurm one wave. Returns the jobs' IDs by their tasks' names, if it was taken."""
        gpus = self._gpus_of(tasks[0])
        alike = [task for task in tasks if self._gpus_of(task) == gpus]
        wave = alike[: min(self._wave, self._largest_array)]
        options = sbatch_options.with_devices(self.given, gpus, self._described.nodes)
        memory = sbatch_options.default_memory(options, gpus, self._described)
        if not self.asks_for_memory:
            memory = {}
        try:
            jobs = self._sbatch(wave, options | memory)
        except Refused as refusal:
            self._learn_from(refusal, len(wave), asked_for_memory=bool(memory))
            return {}
        self._has_submitted = True
        if memory:
            self.jobs_with_default_memory.update(jobs)
        self._wave = min(2 * self._wave, _LARGEST_ARRAY)
        return {task.name: job for task, job in zip(wave, jobs, strict=True)}

    @cached_property
    def _described(self) -> Partition:
        return slurm.describe_partition(self.partition)

    def _gpus_of(self, task: BatchTask) -> int:
        if (asked := sbatch_options.gpus_asked_for(self.given)) is not None:
            return asked
        if task.gpus_are_optional and not any(node.gpus for node in self._described.nodes):
            return 0
        return task.gpus

    def _learn_from(self, refusal: Refused, size: int, asked_for_memory: bool) -> None:
        """Raises RequestError if nothing else is worth offering."""
        is_limit = refusal.kind in (Refusal.TOO_MANY_JOBS, Refusal.QUEUE_FULL)
        fix = _REFUSAL_FIX
        if refusal.kind is Refusal.ARRAY_TOO_LARGE and size > 1:
            self._largest_array = size // 2
        elif is_limit and size > 1:
            self._wave = size // 2
        elif is_limit and (refusal.kind is Refusal.QUEUE_FULL or self._will_have_room()):
            self._wave, self.limit_reached = 1, True
        elif asked_for_memory and not is_limit:
            # A QOS may cap a job's memory, and some clusters let no job choose it.
            self.asks_for_memory = False
        else:
            if is_limit:
                fix = "Check --sbatch account= and --sbatch qos=, or wait for the account's jobs."
            raise RequestError(f"Slurm refused the jobs. {refusal!s:.400}", fix) from None

    def _will_have_room(self) -> bool:
        """An account that may submit no job at all is refused in the same words as a busy one."""
        with suppress(SlurmFailed):
            return self._has_submitted or slurm.user_has_jobs()
        return True

    def _sbatch(self, tasks: Sequence[BatchTask], options: sbatch_options.Options) -> list[str]:
        # Or importing it would configure logging anew, which closes the program's own handlers.
        os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
        from submitit.core.utils import DelayedSubmission, JobPaths

        for task in tasks:
            DelayedSubmission(_run_in_job, str(self.folder), task).dump(self._pickle_of(task))
        is_array = len(tasks) > 1  # A cluster may allow no arrays at all.
        own = {
            "job-name": self.job_name,
            "nodes": "1",
            "no-requeue": "",
            "export": "ALL",  # Variables such as JAX_ENABLE_X64 change the model.
            "output": str(self.folder / ("%A_%a_0_log.out" if is_array else "%j_0_log.out")),
            "open-mode": "append",
        }
        if self.partition:
            own["partition"] = self.partition
        if is_array:
            own["array"] = f"0-{len(tasks) - 1}"
        arguments = sbatch_options.as_arguments(own | options)
        first = slurm.submit(self._script(), arguments, sbatch_options.environment_for(options))
        jobs = [f"{first}_{index}" for index in range(len(tasks))] if is_array else [first]
        for task, job in zip(tasks, jobs, strict=True):
            self._pickle_of(task).rename(JobPaths(self.folder, job).submitted_pickle)
        return jobs

    def _pickle_of(self, task: BatchTask) -> Path:
        return self.folder / f"{task.name}.pkl"

    def _script(self) -> str:
        """Has no srun: the batch step holds all that was allocated, whatever srun would get."""
        python = os.path.expanduser(self.python)  # noqa: PTH111
        command = shlex.join([python, "-u", "-m", "submitit.core._submit", str(self.folder)])
        return f"SUBMITIT_EXECUTOR=slurm {command}"


def _run_in_job(folder: str, task: BatchTask) -> None:
    # submitit's handlers would outlast a cancellation, and put the job back in the queue.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    Path(folder, f"{task.name}.started").touch()
    write_whole(Path(folder, f"{task.name}.result"), task.work())
    sys.stdout.flush()
    os._exit(0)  # Taking JAX apart would keep the node for another second.
