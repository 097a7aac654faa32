"""The job's own signal handlers, which Python may run in the middle of jaxprof's code."""

import itertools
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any


def raise_if_from_a_handler(error: Exception) -> None:
    """What a handler raises, as when the job is pre-empted, must reach the job's own code."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(frame.f_code in codes or _was_given_its_caller(frame) for frame in frames):
        raise error


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the signal's number and the frame that it interrupted."""
    code, variables = frame.f_code, frame.f_locals
    arguments: list[Any] = []
    for name in code.co_varnames[: code.co_argcount + 1]:  # The last may be `*args`.
        value = variables.get(name)
        arguments += value if type(value) is tuple else [value]
    return any(
        type(number) is int and caller is not None and caller is frame.f_back
        for number, caller in itertools.pairwise(arguments)
    )


@contextmanager
def hiding_our_child() -> Iterator[None]:
    """A job's handler of SIGCHLD would take the end of jaxprof's child for that of a worker."""
    handler = signal.getsignal(signal.SIGCHLD)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with suppress(ChildProcessError, AttributeError):  # An old macOS has no `waitid`.
            has_ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if has_ended:  # One of the job's own children ended meanwhile.
                signal.raise_signal(signal.SIGCHLD)
