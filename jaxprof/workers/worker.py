"""A worker holds one object in a child process, so that a crash or a hang ends only that.

This process leaves JAX alone meanwhile, and so holds none of a GPU's memory.
"""

import os
import subprocess
import sys
import tempfile
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from jaxprof.errors import JaxprofError
from jaxprof.workers.child_process import (
    how_it_ended,
    pickle_for_child,
    start_child,
)
from jaxprof.workers.protocol import Failure, Progress

_CLOSING_S = 5.0


class _Closable(Protocol):
    def close(self) -> None: ...


Held = TypeVar("Held", bound=_Closable)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class WorkerLost(Exception):
    """The worker's process has gone, and the next call starts another. The message is a clause."""


class WorkerOverdue(WorkerLost):
    """A call took too long, so the worker's process was stopped."""


@dataclass(frozen=True)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Worker(ABC, Generic[Held]):
    """Calls are typed: `worker.call(Bench.assess, change)` is checked as `bench.assess(change)`."""

    def call(
        self,
        method: Callable[Concatenate[Held, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        return self.call_within(None, method, *arguments, **keywords)

    def call_within(
        self,
        seconds: float | None,
        method: Callable[Concatenate[Held, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Raises what the method raised, WorkerLost, or after that many seconds WorkerOverdue."""
        result: _Result = self._make_call(_Call(method.__name__, arguments, keywords), seconds)
        return result

    @abstractmethod
    def _make_call(self, call: _Call, seconds: float | None) -> Any: ...

    @abstractmethod
    def close(self) -> None:
        """A later call gets a fresh object."""


class InThisProcess(Worker[Held]):
    """For an object that cannot be sent. Nothing can stop its calls, or outlive their crash."""

    def __init__(self, make: Callable[[Progress], Held], progress: Progress) -> None:
        self._make, self._progress = make, progress
        self._held: Held | None = None

    def _make_call(self, call: _Call, seconds: float | None) -> Any:
        if self._held is None:
            self._held = self._make(self._progress)
        return getattr(self._held, call.method)(*call.arguments, **call.keywords)

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
        self._held = None


@dataclass(frozen=True)
class _Stage:
    name: str
    done: float


@dataclass(frozen=True)
class _Returned:
    result: Any


class InChildProcess(Worker[Held]):
    """A worker for POSIX. Calls and results are pickled, since both ends are this user's own."""

    def __init__(
        self,
        make: Callable[[Progress], Held],
        progress: Progress,
        plain_errors: tuple[type[Exception], ...] = (),
    ) -> None:
        """`plain_errors` are raised here as they were there, so they must need no JAX to be read.

        Raises PicklingError, TypeError or AttributeError if `make` cannot be sent.
        """
        self._first_message, self._progress = pickle_for_child((make, plain_errors)), progress
        self._child: subprocess.Popen[bytes] | None = None
        self._is_busy = False

    def _make_call(self, call: _Call, seconds: float | None) -> Any:
        child = self._child or self._start()
        deadline = None if seconds is None else time.monotonic() + seconds
        self._is_busy = True
        try:
            self._pipe.send(call)
            answer = self._wait_for_answer(deadline)
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(_CLOSING_S)
            reason = how_it_ended(child.returncode or 0)
            self.close()
            raise WorkerLost(reason) from None
        if answer is None:
            self.close()
            raise WorkerOverdue(f"it hung, and was stopped after {seconds:.0f} s")
        self._is_busy = False
        if isinstance(answer, _Returned):
            return answer.result
        raise answer.as_error() if isinstance(answer, Failure) else answer

    def _wait_for_answer(self, deadline: float | None) -> _Returned | Failure | Exception | None:
        while self._pipe.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
            message: _Stage | _Returned | Failure | Exception = self._pipe.recv()
            if not isinstance(message, _Stage):
                return message
            self._progress(message.name, message.done)
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        self._folder = tempfile.TemporaryDirectory(prefix="jaxprof-")
        self._pipe, childs_end = Pipe()
        with childs_end:
            self._child = start_child(
                answer_calls,
                str(childs_end.fileno()),
                self._folder.name,
                ignores_interrupts=True,
                descriptors=[childs_end.fileno()],
            )
        with suppress(ConnectionError):  # The first call reports it.
            self._pipe.send_bytes(self._first_message)
        return self._child

    def close(self) -> None:
        if not (child := self._child):
            return
        self._child = None
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(0 if self._is_busy else _CLOSING_S)
        child.kill()
        child.wait()
        self._folder.cleanup()


def answer_calls(descriptor: str) -> None:
    """The body of a worker's process."""
    pipe = Connection(int(descriptor))
    os.set_inheritable(pipe.fileno(), False)
    make, plain_errors = pipe.recv()
    worker = InThisProcess(make, lambda stage, done: pipe.send(_Stage(stage, done)))
    with suppress(EOFError, ConnectionError):
        while True:
            call = pipe.recv()
            answer: _Returned | Failure | Exception
            try:
                answer = _Returned(worker._make_call(call, None))
            except JaxprofError as error:
                answer = Failure.of(error)
            except plain_errors as error:
                answer = error
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            pipe.send(answer)
    worker.close()
    sys.stdout.flush()
    os._exit(0)  # Taking JAX apart takes a second.
