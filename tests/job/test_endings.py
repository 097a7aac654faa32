"""A job gets each signal as it would under `python`, and its saved run says how it ended."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from support.commands import COMMAND, write
from support.commands import jaxprof as command
from support.jobs import TINY, run

import jaxprof


@contextmanager
def started(script):
    """In a process group of its own, once the script has printed a line."""
    write("train.py", script)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, "run", "train.py"], **pipes, text=True, start_new_session=True
    ) as process:
        try:
            process.first_line = process.stdout.readline()
            yield process
        finally:
            process.kill()


COUNTING = """
import os, signal, time
got = []

def on_signal(number, frame):
    got.append(signal.Signals(number).name)
    os.write(1, f"{got[-1]}\\n".encode())
    if callable(earlier.get(number)):
        earlier[number](number, frame)

earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGUSR1)}
signal.signal(signal.SIGINT, on_signal)
signal.signal(signal.SIGWINCH, on_signal)
os.setpgrp()
print("ready", flush=True)
while "SIGUSR1" not in got:
    time.sleep(0.01)
"""


def test_a_handler_gets_each_signal_once_whether_the_command_or_its_group_was_signalled():
    with started(COUNTING) as process:
        got = []
        # The witness must have started, and must have forgotten the group's SIGINT by the second.
        for pause_s, send, number in (
            (0.6, os.killpg, signal.SIGINT),
            (0.6, os.kill, signal.SIGINT),
            (0, os.kill, signal.SIGTERM),
            (0, os.killpg, signal.SIGTERM),
            (0, os.kill, signal.SIGWINCH),
            (0, os.kill, signal.SIGUSR1),
        ):
            time.sleep(pause_s)
            send(process.pid, number)
            got.append(process.stdout.readline().strip())
        assert (process.stdout.read(), process.wait(60)) == ("", 0)
    assert got == ["SIGINT", "SIGINT", "SIGTERM", "SIGTERM", "SIGWINCH", "SIGUSR1"]


ENDLESS = """
import os
from pathlib import Path
while not list(Path().glob("traces/*/*/*/profile.json")):
    float(step(x)[1])
    time.sleep(0.01)
print(os.getpid(), flush=True)
while True:
    float(step(x)[1])
    time.sleep(0.01)
"""


@pytest.mark.one_python
@pytest.mark.parametrize(
    ("send", "name", "note", "has_table"),
    [
        (os.killpg, "SIGINT", "The job ended with KeyboardInterrupt.", True),
        (os.kill, "SIGTERM", "The job was ended by SIGTERM.", True),
        (os.killpg, "SIGTERM", "The job was ended by SIGTERM.", False),
        (os.kill, "SIGKILL", "The job was running when this was saved", False),
    ],
)
def test_a_signal_ends_the_job_as_usual_and_what_was_measured_is_saved(send, name, note, has_table):
    with started(TINY + ENDLESS) as process:
        send(process.pid, signal.Signals[name])
        _, err = process.communicate(timeout=60)  # It ends only once the job has closed its pipes.
    job = jaxprof.load()
    assert process.returncode == -signal.Signals[name] and job.partial
    assert job.job[0].steps.count > 5 and job.job[0].notes[0].startswith(note)
    assert ("KeyboardInterrupt" in err) == (name == "SIGINT")
    assert ("Wall time" in err) == (name != "SIGKILL") and "Wall time" in command("show").out
    assert bool(job.cases) == has_table
    assert has_table or "per-layer tables" in " ".join(job.job[0].notes)


STUCK = """
import ctypes
step(x)
lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
lock(mutex)
time.sleep(0.5)
print("waiting", flush=True)
lock(mutex)  # No signal wakes it, as in a collective that hangs.
"""


@pytest.mark.one_python
def test_sigterm_ends_a_job_that_is_stuck_outside_python():
    with started(TINY + STUCK) as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert "ended by SIGTERM" in jaxprof.load().job[0].notes[0]


@pytest.mark.parametrize(
    ("ending", "code"), [("raise SystemExit('loss is NaN')", 1), ("import os; os._exit(5)", 5)]
)
def test_the_run_of_a_job_that_fails_is_partial(ending, code):
    done, job = run(f"{TINY}for _ in range(5):\n    step(x)\n{ending}")
    assert (done.code, job.partial, len(job.cases)) == (code, True, 1)
    assert job.job[0].notes == [f"The job ended with exit code {code}."]
