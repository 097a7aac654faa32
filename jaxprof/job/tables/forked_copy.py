"""Runs work in a forked copy of this process, where the user's code can change nothing that lasts.

Naming the layers runs the job's Python again, which may draw random numbers, count, print or log.
The copy has none of XLA's threads and no device, so it asks the original to compile and to run.
"""

import gc
import os
import pickle
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from jaxprof.job.hooks.lowering import private_module
from jaxprof.job.signal_handlers import hiding_our_child, raise_if_from_a_handler

_Request = TypeVar("_Request")
_Reply = TypeVar("_Reply")
_Result = TypeVar("_Result")

# A copy that has used no CPU for this long waits for a thread or a lock that it does not have.
_STUCK_S, _PROGRESS_S = 5, 0.05


class CopyFailed(Exception):
    """The copy could not be made, or ended before its work did."""


class _Kind(Enum):
    REQUEST = auto()  # The copy waits for the original's reply.
    RESULT = auto()
    ERROR = auto()
    END = auto()


class _Message(NamedTuple):
    """From the copy to the original."""

    kind: _Kind
    content: Any = None


def run_in_copy(
    work: Callable[[Callable[[_Request], _Reply]], Iterable[_Result]],
    serve: Callable[[_Request], _Reply],
) -> Iterator[_Result]:
    """`work` is given a function that calls `serve` in the original. Raises CopyFailed."""
    if not hasattr(os, "fork"):
        raise CopyFailed
    (from_copy, to_original), (from_original, to_copy) = os.pipe(), os.pipe()
    with (
        os.fdopen(from_copy, "rb") as messages,
        os.fdopen(to_copy, "wb", buffering=0) as replies,
        hiding_our_child(),
    ):
        try:
            copy = _fork(lambda: _work_in_copy(work, from_original, to_original))
        finally:
            os.close(to_original)
            os.close(from_original)
        try:
            while (message := pickle.load(messages)).kind is not _Kind.END:
                if message.kind is _Kind.RESULT:
                    yield message.content
                elif message.kind is _Kind.ERROR:
                    raise RuntimeError(message.content)
                else:
                    _send(replies, serve(message.content))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise CopyFailed from None
        finally:
            with suppress(OSError):  # The job may reap all of its children itself.
                if os.waitpid(copy, os.WNOHANG) == (0, 0):
                    os.kill(copy, signal.SIGKILL)
                    os.waitpid(copy, 0)


def _fork(in_copy: Callable[[], NoReturn]) -> int:
    # Until the copy has dropped the job's handlers, a signal would run them in both processes.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings(action="ignore"):  # JAX and Python warn of the threads.
            copy = os.fork()
            if copy == 0:
                in_copy()
    except (OSError, RuntimeError) as error:
        raise_if_from_a_handler(error)
        raise CopyFailed from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return copy


def _work_in_copy(work: Callable[[Any], Iterable[Any]], reading: int, writing: int) -> NoReturn:
    try:
        gc.disable()  # A finaliser would free a buffer on a device that the copy does not have.
        _give_up_at_device_work()
        _detach_descriptors(kept=(reading, writing))
        _reset_signals()
        replies, messages = os.fdopen(reading, "rb"), os.fdopen(writing, "wb", buffering=0)

        def ask(request: Any) -> Any:
            _send(messages, _Message(_Kind.REQUEST, request))
            _stop_watchdog()
            reply = pickle.load(replies)
            _start_watchdog()
            return reply

        _start_watchdog()
        try:
            for result in work(ask):
                _send(messages, _Message(_Kind.RESULT, result))
        except Exception as error:
            _send(messages, _Message(_Kind.ERROR, f"{type(error).__name__}: {error}"))
        _send(messages, _Message(_Kind.END))
    finally:
        os._exit(0)


def _send(stream: IO[bytes], content: Any) -> None:
    data = memoryview(pickle.dumps(content))
    while data:  # A signal can cut a long write short.
        data = data[stream.write(data) :]


def _give_up_at_device_work() -> None:
    """Ends the copy if its Python computes arrays, as under `jax.ensure_compile_time_eval`.

    Without its threads, XLA would hang or abort.
    """
    import resource

    def give_up(*args: Any, **kwargs: Any) -> NoReturn:
        os._exit(1)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    private_module("compiler").compile_or_get_cached = give_up
    private_module("interpreters.pxla").ExecuteReplicated.__call__ = give_up


def _detach_descriptors(kept: tuple[int, ...]) -> None:
    """The copy shares each open file with the job, along with its position."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if descriptor not in kept:
            os.dup2(nowhere, descriptor)


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        with suppress(OSError):
            # A warning such as SIGUSR1 is for the job. If the job ends, so do the copy's pipes.
            signal.signal(number, signal.SIG_DFL if number == signal.SIGALRM else signal.SIG_IGN)
    signal.signal(signal.SIGVTALRM, lambda number, frame: signal.alarm(_STUCK_S))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _start_watchdog() -> None:
    """SIGALRM ends the copy, but each `_PROGRESS_S` of CPU time puts the alarm off again."""
    signal.alarm(_STUCK_S)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PROGRESS_S, _PROGRESS_S)


def _stop_watchdog() -> None:
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.alarm(0)
