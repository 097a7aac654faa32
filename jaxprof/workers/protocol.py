"""Tasks, their replies, and the places that run them. docs/architecture.md says how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

from jaxprof.errors import OWN_ENVIRONMENT, JaxprofError, RequestError, RunError
from jaxprof.options.groups import EdgeOptions, RemoteOptions
from jaxprof.sources.files.file_states import FilesUsed
from jaxprof.sources.files.upload import ProjectCopy
from jaxprof.sources.model_spec import ModelSpec

Reply = TypeVar("Reply")

# Told the stage, and how much of it is done. It is never called while something is being timed.
Progress = Callable[[str, float], None]


def prefixed(prefix: str, progress: Progress) -> Progress:
    return lambda stage, done: progress(prefix + stage, done)


@dataclass(frozen=True)
class Site:
    """What a running task knows of its place. A place with more to say makes a subclass."""

    model: ModelSpec  # with the paths that its files have there
    model_in_copy: ModelSpec | None = field(default=None, kw_only=True)  # of `Setup.copy`, likewise

    @property
    def location(self) -> str | None:
        """The machine's name, for a case's record. None leaves that to the back end."""
        return None

    def path_of(self, path: str) -> Path:
        """Where the place has what the sender has at this absolute path."""
        return Path(path)

    def check_model(self) -> None:
        """Raises RequestError if the model there is no longer the one that was asked for."""

    def files_for_sender(self, used: FilesUsed) -> FilesUsed:
        """Gives the files that a build used as their sender knows them. May raise RequestError."""
        return used


@dataclass(frozen=True, kw_only=True)
class Task(Generic[Reply]):
    name: str  # letters, digits and hyphens, and the same when a run is resumed
    # A partial of a module's function, since it is pickled. It sends each reply as it has it.
    work: Callable[[Site, Callable[[Reply], None], Progress], None]
    reply: type[Reply]  # Replies come back as JSON, and are checked against this dataclass.
    title: str = ""  # stands before each stage of its progress
    gpus: int = 0
    gpus_are_optional: bool = False  # whether it runs on the CPU in a place that has no GPU


class FailureKind(StrEnum):
    REQUEST = "request"
    RUN = "run"
    INTERRUPT = "interrupt"


class Missing(StrEnum):
    MODULE = "module"
    FILE = "file"


@dataclass(frozen=True)
class Failure:
    """An expected error as plain values, since the error's own class could need JAX to be read."""

    kind: FailureKind
    cause: str = ""
    fix: str = ""
    missing: Missing | None = None  # what could not be found, if that was the cause

    @classmethod
    def of(cls, error: JaxprofError | KeyboardInterrupt) -> Self:
        if isinstance(error, KeyboardInterrupt):
            return cls(FailureKind.INTERRUPT)
        kind = FailureKind.REQUEST if isinstance(error, RequestError) else FailureKind.RUN
        return cls(kind, error.cause, error.fix, _what_was_missing(error))

    def at(self, where: str) -> Self:
        """The failure as one of another machine, which `where` names."""
        fix = self.fix.replace(OWN_ENVIRONMENT, f"the Python on {where}")
        return replace(self, cause=f"On {where}: {self.cause}", fix=fix)

    def as_error(self) -> JaxprofError | KeyboardInterrupt:
        match self.kind:
            case FailureKind.INTERRUPT:
                return KeyboardInterrupt()
            case FailureKind.REQUEST:
                return RequestError(self.cause, self.fix)
            case FailureKind.RUN:
                return RunError(self.cause, self.fix)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _what_was_missing(error: BaseException) -> Missing | None:
    for each in causes_of(error):
        if isinstance(each, ModuleNotFoundError):
            return Missing.MODULE
        if isinstance(each, FileNotFoundError):
            return Missing.FILE
    return None


@dataclass(frozen=True)
class Lost:
    """A task's process, or the link to it, ended before the task did."""

    reason: str  # a clause, such as "job 12 ran out of time"
    fix: str = ""  # what to change, if the same task would only be lost again
    attempts: int = 1  # how often the place has run the task

    @property
    def verb(self) -> str:
        """For a sentence about the task."""
        return "failed twice" if self.attempts > 1 else "failed"


class Place(ABC):
    """Runs tasks on one model, from when it is opened until it is stopped."""

    # Whether tasks run side by side, so that many small ones finish sooner than a large one.
    # Such a place retries a lost task by itself.
    is_parallel: ClassVar[bool] = False

    @abstractmethod
    def run(
        self, tasks: Sequence[Task[Reply]], progress: Progress
    ) -> Iterator[tuple[Task[Reply], Reply | Failure | Lost]]:
        """Yields each task's replies, and then a `Failure` or a `Lost` if the task did not finish.

        Raises JaxprofError if no task could fare better. An interrupt is raised after the replies
        that had been sent.
        """

    @abstractmethod
    def stop(self) -> None:
        """May be called from any thread. `run` then yields what it has, and ends."""

    def explain(self, failure: Failure) -> JaxprofError | KeyboardInterrupt:
        """The error to show for a failure in this place."""
        return failure.as_error()

    def files_as_here(self, used: FilesUsed) -> FilesUsed:
        """Gives the files that a build used there as they are on this machine."""
        return used


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a place is opened with."""

    model: ModelSpec
    edge: EdgeOptions
    remote: RemoteOptions
    jobs_folder: Path  # for the files of work that is queued
    can_be_resumed: bool  # whether a later command can collect what this one leaves running
    copy: ProjectCopy | None = None


class Address(ABC):
    """A value of --on. Each module in `places/` has a frozen dataclass of this kind."""

    FORMS: ClassVar[Sequence[str]]  # how it is written, for messages
    HEEDS: ClassVar[frozenset[str]] = frozenset()  # the names of the options that are for it
    # Whether work there can go on after this command, so that the run needs an ID from the start.
    OUTLIVES_COMMAND: ClassVar[bool] = False
    # Whether files are read where they lie, so that any that are made for it go in `jobs_folder`.
    SHARES_FILES: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def parse(cls, text: str) -> Self | None:
        """None if the text is meant for another kind of place. May raise RequestError."""

    @property
    @abstractmethod
    def label(self) -> str:
        """As --on takes it."""

    @property
    def host_name(self) -> str | None:
        """What stands for HOST in --remote-python HOST=PATH."""
        return None

    @abstractmethod
    def open(self, setup: Setup) -> Place:
        """Raises JaxprofError if the place cannot be reached or used."""

    def check_beside(self, other: "Address") -> None:
        """Raises RequestError if one run cannot use both places."""
        return
