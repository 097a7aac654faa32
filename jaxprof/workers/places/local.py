"""This machine. Its place runs each task in a fresh process, one after another, for --repeat.

This process leaves JAX alone, so that it holds none of a GPU's memory meanwhile.
"""

import os
import pickle
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxprof.errors import RequestError, RunError
from jaxprof.interrupts import interruptible, postponing_interrupts
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.streams import guarded_streams
from jaxprof.workers.child_process import pickle_for_child, start_child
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

_TASK_FILE, _MESSAGES_FILE = "task", "messages"


@dataclass(frozen=True)
class Here(Address):
    FORMS = ("local",)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        return cls() if text.lower() == "local" else None

    @property
    def label(self) -> str:
        return "local"

    def open(self, setup: Setup) -> Place:
        return ChildProcesses(Site(setup.model))


ADDRESS = Here
HERE = Here()


class ChildProcesses(Place):
    """A child draws its own progress, since drawing from here would disturb its timing."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def run(
        self, tasks: Sequence[Task[Reply]], progress: Progress
    ) -> Iterator[tuple[Task[Reply], Reply | Failure | Lost]]:
        for task in tasks:
            for message in self._run_in_child(task):
                yield task, message

    def stop(self) -> None:
        """No child is left to stop: each has ended before its replies are yielded."""

    def _run_in_child(self, task: Task[Reply]) -> Iterator[Reply | Failure]:
        try:
            pickled = pickle_for_child((task, self._site))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            cause = f"An argument cannot be sent to another process: {error}."
            raise RequestError(
                cause, "Create that argument in a factory function, or drop repeat."
            ) from error
        with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
            Path(folder, _TASK_FILE).write_bytes(pickled)
            Path(folder, _MESSAGES_FILE).touch()
            child = start_child(run_task, folder, folder, ignores_interrupts=False)
            interrupt = _wait_for(child)
            messages = list(read_messages(task, Path(folder, _MESSAGES_FILE).read_bytes()))
        yield from (message for message in messages if not isinstance(message, Finished))
        if interrupt:
            raise interrupt
        if not has_ended(messages):
            raise RunError(
                f"Process {task.name} ended with code {child.returncode} before it was done.",
                "If the system killed it for memory, lower --batch.",
            )


def _wait_for(child: subprocess.Popen[bytes]) -> KeyboardInterrupt | None:
    """After an interrupt, the child gets the time to send what it has."""
    try:
        child.wait()
    except KeyboardInterrupt as interrupt:
        if os.name == "posix":  # On Windows, the console has told the child too.
            child.send_signal(signal.SIGINT)
        try:
            child.wait()
        finally:
            child.kill()
        return interrupt
    return None


def run_task(folder: str) -> None:
    """The body of each process. It writes each reply as it comes, so that a crash loses none."""
    task, site = pickle.loads(Path(folder, _TASK_FILE).read_bytes())

    def write(message: str) -> None:
        with postponing_interrupts(), Path(folder, _MESSAGES_FILE).open("ab") as file:
            file.write(f"{message}\n".encode())

    # Ctrl-C comes from the terminal, and again from the parent.
    with interruptible(only_once=True), guarded_streams(), progress_bar() as progress:
        serve(task, site, write, progress)
