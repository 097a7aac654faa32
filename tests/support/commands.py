"""Runs the command line, in this process for speed or in its own for realism."""

import csv
import io
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from jaxprof.cli import main

COMMAND = [sys.executable, "-m", "jaxprof"]

NET = """
import flax.linen as nn

class Net(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.Conv(self.width, (3, 3), name="conv")(x))
        x = nn.Dropout(0.5, deterministic=not train, name="drop")(x)
        return nn.Dense(2, name="head")(x.mean(axis=(1, 2)))
"""
NET_ARGS = ["net.py:Net", "--input", "1x8x8x3"]
# For a process of its own, which starts sooner without Flax.
FUNCTION = """
import jax

def net(x):
    return jax.nn.relu(x @ x.T).sum()
"""
FUNCTION_ARGS = ["net.py:net", "--input", "16x16"]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@contextmanager
def forgetting_modules_in(folder):
    """Each test has its own model files, under the same names."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            if str(folder) in repr(getattr(sys.modules[name], "__spec__", None)):
                del sys.modules[name]


def jaxprof(*arguments):
    out, err = io.StringIO(), io.StringIO()
    try:
        with (
            forgetting_modules_in(Path.cwd()),
            mock.patch("sys.argv", ["jaxprof", *arguments]),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            main()
    except SystemExit as end:
        return Result(end.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def jaxprof_process(*arguments, **environment):
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    return Result(done.returncode, done.stdout, done.stderr)


def in_terminal(*arguments, columns, when_shown=None):
    """Returns the exit code and all that was drawn. `when_shown` is (text, act on the process)."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, columns))
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    process = subprocess.Popen(
        [*COMMAND, *arguments], stdin=terminal, stdout=terminal, stderr=terminal, env=environment
    )
    os.close(terminal)
    drawn = b""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(screen, 65536):
            drawn += chunk
            if when_shown and re.search(when_shown[0], plain(drawn.decode(errors="ignore"))):
                when_shown[1](process)
                when_shown = None
    os.close(screen)
    return process.wait(), drawn.decode()


def plain(text):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\]8;.*?\x1b\\", "", text)
