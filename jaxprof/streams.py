"""Keeps a closed or full standard output or error from ending a command, or changing its exit."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from jaxprof.errors import RunError


class _Guard:
    """A stream that keeps the reason for a failure, and then drops all that is written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._is_closed = stream or io.StringIO(), stream is None
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._is_closed and text:
            self.failure = OSError(errno.EBADF, "it is closed")
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):  # `| head` has all that it wants.
                self.failure = error
            with suppress(OSError):  # Or Python would fail to flush the stream at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[None]:
    # The next file to be opened would get a closed stream's number, and so all that is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    out, err = cast(TextIO, _Guard(sys.stdout)), cast(TextIO, _Guard(sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def check_output() -> None:
    """Raises if standard output has lost something since this was last called."""
    sys.stdout.flush()
    if isinstance(sys.stdout, _Guard) and (failure := sys.stdout.failure):
        sys.stdout.failure = None
        raise cannot_write("the output", failure)


def cannot_write(what: object, error: OSError) -> RunError:
    fix = "If the run was saved, `jaxprof show` prints it again."
    return RunError(f"Could not write {what}: {error.strerror}.", fix)
