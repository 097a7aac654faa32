"""A Slurm cluster, where each task is a job. The nodes read the model's files where they are."""

import os
import re
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from jaxprof.cache_folder import make_private_folder
from jaxprof.errors import JaxprofError, RequestError
from jaxprof.hosts import batch_jobs
from jaxprof.hosts.batch_jobs import BatchJobs
from jaxprof.interrupts import was_hung_up
from jaxprof.reports.terminal.messages import say
from jaxprof.sources.files.file_states import FilesUsed
from jaxprof.workers.portable_model import make_portable
from jaxprof.workers.protocol import (
    Address,
    Failure,
    Lost,
    Place,
    Progress,
    Reply,
    Setup,
    Site,
    Task,
)
from jaxprof.workers.serve import Finished, has_ended, read_messages, serve
from jaxprof.workers.submission import (
    Submission,
    check_before_building,
    check_files_used,
    submission_of,
)

_BETWEEN_LINES_S = 10.0


@dataclass(frozen=True)
class SlurmAddress(Address):
    FORMS = ("slurm", "slurm:PARTITION")
    HEEDS = frozenset({"remote_python", "sbatch"})
    OUTLIVES_COMMAND = True
    SHARES_FILES = True

    partition: str | None = None  # or several, with commas

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(r"(?i:slurm)(?::([\w.,+-]+))?", text)
        return cls(found[1]) if found else None

    @property
    def label(self) -> str:
        return f"slurm:{self.partition}" if self.partition else "slurm"

    @property
    def host_name(self) -> str:
        return "slurm"

    def open(self, setup: Setup) -> Place:
        return Cluster(self, setup)

    def check_beside(self, other: Address) -> None:
        if isinstance(other, SlurmAddress):
            raise RequestError("--on names Slurm twice.", "Give one, as in --on slurm:gpu,debug.")


ADDRESS = SlurmAddress


class Cluster(Place):
    is_parallel = True

    def __init__(self, address: SlurmAddress, setup: Setup) -> None:
        folder, remote = setup.jobs_folder, setup.remote
        self._label, self._can_be_resumed = address.label, setup.can_be_resumed
        python = remote.python_on(address.host_name)
        self._jobs = BatchJobs(folder, address.partition, remote.sbatch, python)
        self._jobs.check()

        def shared_folder() -> Path:
            make_private_folder(folder)
            return folder.absolute()

        model = replace(make_portable(setup.model, shared_folder), records_files=True)
        in_copy = setup.copy.model if setup.copy else None
        self._site = _NodeSite(model, submission_of(model), model_in_copy=in_copy)

    def stop(self) -> None:
        """When the terminal closes, the jobs go on if --resume can collect them."""
        self._jobs.stop(cancels=not (self._can_be_resumed and was_hung_up()))

    def run(
        self, tasks: Sequence[Task[Reply]], progress: Progress
    ) -> Iterator[tuple[Task[Reply], Reply | Failure | Lost]]:
        by_name = {task.name: task for task in tasks}
        jobs = [
            batch_jobs.BatchTask(
                task.name, partial(run_task, task, self._site), task.gpus, task.gpus_are_optional
            )
            for task in tasks
        ]
        for job, result in self._jobs.run(jobs, _also_in_logs(self._label, progress)):
            task = by_name[job.name]
            if isinstance(result, batch_jobs.LostJob):
                yield task, Lost(result.reason, result.fix or "", result.attempts)
            elif has_ended(messages := list(read_messages(task, result))):
                yield from ((task, each) for each in messages if not isinstance(each, Finished))
            else:
                yield task, Lost("its result is damaged")

    def explain(self, failure: Failure) -> JaxprofError | KeyboardInterrupt:
        return failure.at("the nodes").as_error()


class LeftJobs:
    """The jobs that an earlier command left in a run's folder."""

    def __init__(self, folder: Path, cancels_the_rest: bool) -> None:
        self._jobs = BatchJobs(folder)
        if cancels_the_rest:
            self._jobs.stop()

    def replies(self, task: Task[Reply]) -> list[Reply] | None:
        """None if the task's job has no result. Empty if the job failed."""
        if (result := self._jobs.result_of(task.name)) is None:
            return None
        messages = list(read_messages(task, result))
        if not (messages and isinstance(messages[-1], Finished)):
            return []
        return [each for each in messages if not isinstance(each, (Finished, Failure))]

    def forget(self, task: Task[Reply]) -> None:
        """Drops the task's result, so that it is run again."""
        self._jobs.forget(task.name)


def _also_in_logs(label: str, progress: Progress) -> Progress:
    """Where there is no progress bar, as in a log, the result writes a line now and then."""
    last_stage, last_time = "", -_BETWEEN_LINES_S

    def show(stage: str, done: float) -> None:
        nonlocal last_stage, last_time
        progress(f"{label}: {stage}", done)
        is_due = done == 1 or time.monotonic() - last_time >= _BETWEEN_LINES_S
        if not sys.stderr.isatty() and stage != last_stage and is_due:
            say(label, stage)
            last_stage, last_time = stage, time.monotonic()

    return show


@dataclass(frozen=True)
class _NodeSite(Site):
    submission: Submission

    @property
    def location(self) -> str:
        return os.environ.get("SLURMD_NODENAME") or socket.gethostname()

    def check_model(self) -> None:
        check_before_building(self.submission, self.model)

    def files_for_sender(self, used: FilesUsed) -> FilesUsed:
        check_files_used(self.submission, used)
        return used


def run_task(task: Task[Reply], site: Site) -> bytes:
    """The body of each job. Returns its messages, a line each."""
    messages: list[str] = []
    serve(task, site, messages.append, lambda stage, done: None)
    return "\n".join(messages).encode()
