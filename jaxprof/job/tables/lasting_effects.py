"""Keeps a function that is traced a second time from writing its files a second time."""

import _thread
import builtins
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import IO, Any

import jax

_REFUSED = frozenset(
    {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"}
    | {"os.exec", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "subprocess.Popen"}
    | {"socket.connect", "socket.sendto", "sqlite3.connect"}
)
_guarded_threads: set[int] = set()


@contextmanager
def tracing_again() -> Iterator[None]:
    """For a function that the job has traced. It is silent, and may be traced however often."""
    # The `assert_max_traces` of Equinox and of Chex would refuse a second trace.
    counts = getattr(sys.modules.get("equinox.debug._max_traces"), "_traces", {})
    counts.update(dict.fromkeys(counts, 0))
    if chex := sys.modules.get("chex"):
        chex.clear_trace_counter()
    with (
        jax.check_tracer_leaks(False),
        jax.no_tracing(False),
        without_lasting_effects(),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def without_lasting_effects() -> Iterator[None]:
    """What this thread logs or writes to a file is dropped. Other effects raise PermissionError."""
    usual_open, thread = io.open, _thread.get_ident()
    usual_level = logging.root.manager.disable

    def open_for_nothing(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        writes = any(letter in mode for letter in "wax+") and not isinstance(file, int)
        if writes and _thread.get_ident() == thread:
            file, mode = os.devnull, mode.replace("x", "w")
        return usual_open(file, mode, *args, **kwargs)

    if thread in _guarded_threads:
        yield
        return
    _add_audit_hook()
    _guarded_threads.add(thread)
    builtins.open = io.open = open_for_nothing  # type: ignore[assignment]
    logging.disable()
    try:
        yield
    finally:
        logging.disable(usual_level)
        builtins.open = io.open = usual_open
        _guarded_threads.discard(thread)


@cache
def _add_audit_hook() -> None:
    """The hook is added only once, since it cannot be removed."""
    sys.addaudithook(_refuse)


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        file, _, flags = arguments
        writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
        is_lasting = writes and not isinstance(file, int) and file != os.devnull
    else:
        is_lasting = event in _REFUSED
    if is_lasting and _thread.get_ident() in _guarded_threads:
        raise PermissionError(f"jaxprof does not let it repeat a side effect ({event})")
