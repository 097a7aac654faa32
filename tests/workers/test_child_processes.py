"""Tasks and workers in real child processes, which need no JAX."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from support.tasks import Counter, Number, Refused, count_then

from jaxprof.errors import OutOfMemory, RequestError, RunError
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.workers.places.local import ChildProcesses
from jaxprof.workers.protocol import Failure, FailureKind, Missing, Site, Task
from jaxprof.workers.serve import read_message, read_messages
from jaxprof.workers.worker import InChildProcess, WorkerLost, WorkerOverdue

pytestmark = pytest.mark.one_python


def task(ending):
    return Task(name="1", work=partial(count_then, ending), reply=Number)


def replies_of(ending):
    place = ChildProcesses(Site(ModelSpec("net")))
    return (reply for _, reply in place.run([task(ending)], lambda *_: None))


def test_a_task_sends_its_replies_and_then_its_failure():
    assert list(replies_of("return")) == [Number(1), Number(2)]
    failure = Failure(FailureKind.REQUEST, "It cannot be built.", "Mend it.", Missing.MODULE)
    assert list(replies_of("fail")) == [Number(1), Number(2), failure]


def test_a_process_that_is_killed_keeps_the_replies_that_it_had_sent():
    replies = replies_of("die")
    assert [next(replies), next(replies)] == [Number(1), Number(2)]
    with pytest.raises(RunError, match="Process 1 ended with code -9"):
        next(replies)


@pytest.mark.parametrize(
    "document",
    [[], {"reply": {"count": "one"}}, {"reply": {"count": -1}}, {"failure": {"kind": "other"}}],
)
def test_a_message_is_checked_against_the_type_of_the_reply(document):
    with pytest.raises(ValueError):
        read_message(task("return"), document)


def test_half_a_message_is_left_out():
    lines = b'{"reply": {"count": 1}}\n{"reply": {"cou'
    assert list(read_messages(task("return"), lines)) == [Number(1)]


def test_a_worker_keeps_its_object_until_a_call_ends_the_process():
    stages = []
    worker = InChildProcess(Counter, lambda *stage: stages.append(stage), (Refused,))
    with closing(worker):
        assert [worker.call(Counter.add, 2), worker.call(Counter.add, amount=3)] == [2, 5]
        assert stages == [("Adding", 0.5)] * 2
        for raised, caught in (
            (Refused("no"), Refused),
            (RequestError("no"), RequestError),
            (OutOfMemory("no"), RunError),
            (KeyError("no"), RuntimeError),
        ):
            with pytest.raises(caught, match="no"):
                worker.call(Counter.throw, raised)
        assert worker.call(Counter.add, 0) == 5

        with pytest.raises(WorkerLost, match="the system killed it"):
            worker.call(Counter.apply, signal.raise_signal, signal.SIGKILL)
        assert worker.call(Counter.add, 1) == 1
        process = worker.call(Counter.apply, os.getpid)
        with pytest.raises(WorkerOverdue):
            worker.call_within(0.1, Counter.apply, time.sleep, 60)
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_a_file_in_the_working_folder_does_not_stand_in_for_a_module_of_pythons():
    Path("signal.py").write_text("")
    assert list(replies_of("return")) == [Number(1), Number(2)]


def test_what_the_main_script_defines_is_refused_before_a_child_fails_to_find_it(monkeypatch):
    def activation(): ...

    activation.__module__, activation.__qualname__ = "__main__", "activation"
    monkeypatch.setattr("__main__.activation", activation, raising=False)
    with pytest.raises(RequestError, match="activation is defined in the main script"):
        list(replies_of(activation))


def test_a_child_whose_parent_is_killed_ends_and_leaves_no_file(monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").absolute()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    parent = "from workers.test_child_processes import replies_of; list(replies_of('outlive'))"
    # The child shares the pipe, so this returns once it has ended too.
    done = subprocess.run([sys.executable, "-c", parent], capture_output=True, timeout=50)
    assert done.returncode == -signal.SIGKILL and not any(Path("temporary").iterdir())
