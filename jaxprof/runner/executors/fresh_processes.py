"""`--repeat`: measures every case in each of several fresh processes, one after another.

This process leaves JAX alone, so that it holds none of a GPU's memory meanwhile.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.interrupts import interruptible, postponing_interrupts
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.results.merging import is_same_model
from jaxprof.results.sampling import Sampling
from jaxprof.runner.executors.protocol import Outcome, Outcomes, Share
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.streams import guarded_streams

_JOB, _OUTCOMES = "job", "outcomes"
# Until it has something to keep, a process ends on Ctrl-C without a word.
_CHILD = f"""\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:] = sys.argv[3:]
from {__name__} import serve
serve()
"""


@dataclass(frozen=True)
class FreshProcesses:
    sampling: Sampling
    count: int
    share: Share

    def run(self, specs: Sequence[CaseSpec]) -> Outcomes:
        """Of a later process that fails, only the failure is given: all cases get like samples."""
        first = self._in_a_process(specs, 1)
        yield from first
        outcomes = first
        for number in range(2, self.count + 1):
            if any(outcome.failure for outcome in outcomes):
                return
            outcomes = self._in_a_process(specs, number)
            failures = [
                Outcome(each.spec, failure=each.failure) for each in outcomes if each.failure
            ]
            if not (failures or _are_alike(first, outcomes)):
                raise RunError(
                    "The model had different layers in another process.",
                    "Make it the same each time that it is built, or drop --repeat.",
                )
            yield from failures or outcomes

    def _in_a_process(self, specs: Sequence[CaseSpec], number: int) -> list[Outcome]:
        try:
            job = pickle.dumps((specs, self.sampling, self.share))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            cause = f"An argument cannot be sent to another process: {error}."
            raise RequestError(cause, "Put it in a factory, or drop repeat.") from error
        with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
            Path(folder, _JOB).write_bytes(job)
            Path(folder, _OUTCOMES).touch()
            command = [sys.executable, "-c", _CHILD, folder, f"Process {number} of {self.count}: "]
            # What the model prints must not end up among the results.
            child = subprocess.Popen([*command, *sys.path], stdout=2)
            failure: JaxprofError | KeyboardInterrupt | None = _wait_for(child)
            outcomes = list(_read(Path(folder, _OUTCOMES), specs))
        if not failure and len(outcomes) < len(specs) and not any(o.failure for o in outcomes):
            cause = f"Process {number} ended with code {child.returncode} before it was done."
            failure = RunError(cause, "If the system killed it for memory, lower --batch.")
        return outcomes + [Outcome(specs[0], failure=failure)] * bool(failure)


def _wait_for(child: subprocess.Popen[bytes]) -> KeyboardInterrupt | None:
    try:
        child.wait()
    except KeyboardInterrupt as interrupt:
        if os.name == "posix":  # On Windows, the console has told it too.
            child.send_signal(signal.SIGINT)
        try:
            child.wait()
        finally:
            child.kill()
        return interrupt
    return None


def _are_alike(first: Sequence[Outcome], later: Sequence[Outcome]) -> bool:
    ours, theirs = ([each.case for each in side if each.case] for side in (first, later))
    return len(ours) == len(theirs) and all(map(is_same_model, ours, theirs))


def _read(file: Path, specs: Sequence[CaseSpec]) -> Iterator[Outcome]:
    """A process that was killed may have left half of its last."""
    with file.open("rb") as stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            index, *rest = pickle.load(stream)
            yield Outcome(specs[index], *rest)


def serve() -> None:
    """The body of each process. It writes each outcome as it comes, so that a crash loses none."""
    folder, label, parent = Path(sys.argv[1]), sys.argv[2], os.getppid()
    del sys.argv[1:]
    specs, sampling, share = pickle.loads((folder / _JOB).read_bytes())

    def write(outcome: Outcome) -> None:
        failure = outcome.failure
        if isinstance(failure, JaxprofError):  # Its own class could need JAX to be read.
            kind = RequestError if isinstance(failure, RequestError) else RunError
            failure = kind(failure.cause, failure.fix)
        with postponing_interrupts(), (folder / _OUTCOMES).open("ab") as file:
            pickle.dump((specs.index(outcome.spec), outcome.case, failure, outcome.model), file)

    # Ctrl-C comes from the terminal, and again from the parent.
    with interruptible(only_once=True), guarded_streams(), progress_bar() as draw:

        def progress(stage: str, done: float) -> None:
            if os.getppid() != parent:  # It was killed, so nobody waits for this.
                raise SystemExit
            draw(label + stage, done)

        try:
            for outcome in ThisProcess(sampling, progress, share).run(specs):
                write(outcome)
        except (JaxprofError, KeyboardInterrupt) as failure:
            write(Outcome(specs[0], failure=failure))
