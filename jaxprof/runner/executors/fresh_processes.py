"""`--repeat`: measures in several fresh processes, one after another, and merges their runs.

This process leaves JAX alone, so that it holds none of a GPU's memory meanwhile.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jaxprof.analysis.trust import reassess
from jaxprof.errors import JaxprofError, RequestError, RunError
from jaxprof.interrupts import reliable_ctrl_c
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import Request
from jaxprof.results.merging import is_same_model, merged
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Outcome
from jaxprof.runner.run import run
from jaxprof.runner.saving import save

# A process's run, and its failures: each one's exit code, cause and fix.
_Reply = tuple[Profile | None, list[tuple[int, str, str]]]
_INTERRUPTED = 130
# Until it has something to keep, a process ends on Ctrl-C without a word.
_CHILD = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:] = sys.argv[3:]
from jaxprof.runner.executors.fresh_processes import serve
serve()
"""


def run_repeated(request: Request, store: RunStore | None) -> Outcome:
    if store:
        store.check_writable()
    runs: list[Profile] = []
    profile, failure = None, None
    while len(runs) < request.repeat and failure is None:
        measured, failure = _in_a_process(request, len(runs) + 1)
        if runs and measured and not failure and not _are_alike(runs[0], measured):
            failure = RunError(
                "The model had other layers in another process.",
                "Make it the same each time that it is built, or drop --repeat.",
            )
        if measured is None or (runs and failure):
            break
        runs.append(measured)
        cases = [merged(same) for same in zip(*(each.cases for each in runs), strict=True)]
        profile = replace(
            runs[0],
            id=profile.id if profile else None,
            cases=list(map(reassess, cases)) if runs[1:] else cases,
            partial=measured.partial or len(runs) < request.repeat,
        )
        try:
            profile = save(store, profile, has_changed=True) if store else profile
        except JaxprofError as error:
            failure = error
    if profile is None:
        assert failure
        raise failure
    if isinstance(failure, JaxprofError):
        failure.profile = profile
    return Outcome(profile, failure)


def _are_alike(one: Profile, another: Profile) -> bool:
    return len(one.cases) == len(another.cases) and all(
        map(is_same_model, one.cases, another.cases)
    )


def _in_a_process(
    request: Request, number: int
) -> tuple[Profile | None, JaxprofError | KeyboardInterrupt | None]:
    with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
        file = Path(folder) / "message"
        try:
            file.write_bytes(pickle.dumps(request))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            cause = f"An argument cannot be sent to another process: {error}."
            raise RequestError(cause, "Put it in a factory, or drop repeat.") from error
        label = f"Process {number} of {request.repeat}: "
        # What the model prints must not end up among the results.
        child = subprocess.Popen([sys.executable, "-c", _CHILD, file, label, *sys.path], stdout=2)
        is_interrupted = False
        try:
            child.wait()
        except KeyboardInterrupt:
            is_interrupted = True
            child.send_signal(signal.SIGINT)
            try:
                child.wait()
            finally:
                child.kill()
        reply = file.with_name("reply")
        profile, failures = pickle.loads(reply.read_bytes()) if reply.exists() else (None, [])
    if is_interrupted or any(code == _INTERRUPTED for code, _, _ in failures):
        return profile, KeyboardInterrupt()
    if profile is None and not failures:
        cause = f"Process {number} ended with code {child.returncode}, and gave no result."
        return None, RunError(cause, "If the system killed it for memory, lower --batch.")
    return profile, _as_error(failures)


def _as_error(failures: Sequence[tuple[int, str, str]]) -> JaxprofError | None:
    errors = [
        (RequestError if code == 2 else RunError)(cause, fix) for code, cause, fix in failures
    ]
    if errors:
        errors[-1].others = list(errors[:-1])
    return errors[-1] if errors else None


def serve() -> None:
    """The body of each process."""
    file, label, parent = Path(sys.argv[1]), sys.argv[2], os.getppid()
    del sys.argv[1:]
    profile: Profile | None = None
    failure: JaxprofError | KeyboardInterrupt | None
    try:
        # Ctrl-C comes from the terminal, and again from the parent.
        with reliable_ctrl_c(only_once=True), progress_bar() as draw:

            def progress(stage: str, done: float) -> None:
                if os.getppid() != parent:  # It was killed, so nobody waits for this.
                    raise SystemExit
                draw(label + stage, done)

            outcome = run(pickle.loads(file.read_bytes()), None, progress)
        profile, failure = outcome.profile, outcome.failure
    except (JaxprofError, KeyboardInterrupt) as error:
        failure = error
    errors = [*failure.others, failure] if isinstance(failure, JaxprofError) else []
    reply: _Reply = profile, [(error.exit_code, error.cause, error.fix) for error in errors]
    reply[1].extend([(_INTERRUPTED, "", "")] * isinstance(failure, KeyboardInterrupt))
    file.write_bytes(pickle.dumps(reply))
    file.replace(file.with_name("reply"))
