"""One side's process, which does one piece of work on the model and sends back the result."""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from tempfile import mkdtemp
from typing import Generic, TypeVar

from jaxprof import in_revision
from jaxprof.errors import JaxprofError, OutOfMemory, RequestError, RunError, is_out_of_memory
from jaxprof.job.taking.dispatch import run_on_model
from jaxprof.request import Request
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.run import run
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.workers.child_process import how_it_ended, pickle_for_child, start_child
from jaxprof.workers.protocol import Failure, Missing, causes_of

_Result = TypeVar("_Result")

_LAST_LINES = 10
_LONGEST_WAIT_S = 3600.0  # The system refuses a very long one.
# A place adds its own advice for these causes.
_CAUSES = {Missing.MODULE: ModuleNotFoundError, Missing.FILE: FileNotFoundError}


@dataclass(frozen=True)
class Side:
    name: str
    request: Request
    folder: Path  # that it runs in
    variables: dict[str, str]


class TimeIsUp(RequestError):
    """A side was still at work when --time ran out."""


@dataclass(frozen=True)
class _Failed:
    failure: Failure
    is_out_of_memory: bool = False


class SideProcess(Generic[_Result]):
    def __init__(
        self, side: Side, work: Callable[[Request], _Result], temporary: Path, deadline: float
    ) -> None:
        """`deadline` is by `time.monotonic`."""
        try:
            pickled = pickle_for_child((work, side.request))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            cause = f"An argument cannot be sent to another process: {error}."
            raise RequestError(
                cause,
                "Create that argument in a factory function, and name the factory as the model.",
            ) from error
        self._side, self._deadline = side, deadline
        # What the model prints is kept, since every process would print it again.
        self._log = Path(mkdtemp(dir=temporary), "output")
        self._pipe, childs_end = Pipe()
        with childs_end:
            number = childs_end.fileno()
            self._child = start_child(
                serve_side,
                str(number),
                str(temporary),
                ignores_interrupts=True,
                descriptors=[number],
            )
        with suppress(ConnectionError):  # `result` reports it.
            self._pipe.send((side.folder, side.variables, self._log, pickled))

    def has_ended_before(self, descriptors: Sequence[int], activity: str) -> bool:
        """Waits for the process's end, or for a descriptor to be readable. Raises TimeIsUp."""
        while (left_s := self._deadline - time.monotonic()) > 0:
            if ready := wait([*descriptors, self._pipe], min(left_s, _LONGEST_WAIT_S)):
                return ready == [self._pipe]
        cause = f"--time ran out while the model was {activity} in {self._side.name}."
        raise TimeIsUp(cause, self._with_last_output("Raise --time, unless the model hangs."))

    def result(self, activity: str) -> _Result:
        """Waits for it. Raises JaxprofError, with the side's name."""
        self.has_ended_before([], activity)
        try:
            answer: _Result | _Failed = self._pipe.recv()
        except (EOFError, ConnectionError):
            code = self._child.wait()
            crash = RunError(f"Its process ended without a result: {how_it_ended(code)}.")
            answer = _Failed(Failure.of(crash), is_out_of_memory=code == -signal.SIGKILL)
        if not isinstance(answer, _Failed):
            return answer
        failure = answer.failure
        cause, fix = f"In {self._side.name}: {failure.cause}", self._with_last_output(failure.fix)
        if answer.is_out_of_memory:
            raise OutOfMemory(cause, fix)
        origin = _CAUSES[failure.missing]() if failure.missing else None
        raise replace(failure, cause=cause, fix=fix).as_error() from origin

    def _with_last_output(self, fix: str) -> str:
        text = self._log.read_text(errors="replace") if self._log.exists() else ""
        lines = text.splitlines()[-_LAST_LINES:]
        return "\n".join([fix, "Its last output:", *lines]).strip() if lines else fix

    def close(self) -> None:
        """Ends the processes that it has started too."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.kill()
        self._child.wait()
        self._pipe.close()


def serve_side(descriptor: str) -> None:
    """The body of the process."""
    os.setsid()
    pipe = Connection(int(descriptor))
    os.set_inheritable(pipe.fileno(), False)
    try:
        folder, variables, log, pickled = pipe.recv()
    except EOFError:  # The command was killed.
        return
    with Path(os.devnull).open() as nothing, log.open("w") as output:
        for source, stream in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), stream)
    # A process that hangs is killed, and would lose what it had not yet written.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ.update(variables, PWD=str(folder), PYTHONUNBUFFERED="1")
    os.chdir(folder)
    in_revision.enter()
    try:
        # Only now, since reading an argument may start JAX or import the project.
        work, request = pickle.loads(pickled)
        pipe.send(work(request))
    except JaxprofError as error:
        pipe.send(_Failed(_failure_of(error), any(map(is_out_of_memory, causes_of(error)))))
    except Exception:
        pipe.send(_Failed(Failure.of(RunError(traceback.format_exc()))))
    os._exit(0)  # Taking JAX apart would disturb the other side.


def _failure_of(error: JaxprofError) -> Failure:
    for each in causes_of(error):
        if isinstance(each, ModuleNotFoundError) and in_revision.lacks(str(each.name)):
            fix = f"That revision lacks the project's module '{each.name}'. Choose one that has it."
            return replace(Failure.of(error), fix=fix, missing=None)
    return Failure.of(error)


def measure(request: Request) -> Profile:
    """A side's usual work."""
    return run_on_model(request, _measure)


def _measure(request: Request) -> Profile:
    result = run(request, RunStore(os.devnull), saves=False)
    if result.failure:
        raise result.failure
    model = request.model
    is_built_in = model.is_named and model.target in BUILT_INS
    in_revision.check_imports(needs_own_code=not (is_built_in or model.tflite_file))
    return replace(result.profile, plan=None)
