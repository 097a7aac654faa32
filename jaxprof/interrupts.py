"""Makes Ctrl-C, SIGTERM and SIGHUP arrive as a KeyboardInterrupt, whatever Python is doing.

Python drops an exception that is raised in a finaliser or in the collector's callback, which JAX
has. And a compiled module that is interrupted while it loads raises ImportError, or crashes.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from traceback import walk_stack
from types import FrameType

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_RETRY_S = 0.02
_UNSAFE_FUNCTIONS = ("ExtensionFileLoader.", "_Handler.on_dropped")
_is_postponing = ContextVar("is_postponing", default=False)


@contextmanager
def interruptible(only_once: bool = False) -> Iterator[None]:
    """After SIGTERM or SIGHUP, the block ends in an exit with 128 plus the signal.

    A program's own handlers, and nohup, are left alone. `only_once` ignores any later signal.
    """
    usual = {
        number: handler
        for number in _SIGNALS
        if (handler := signal.getsignal(number)) in (signal.default_int_handler, signal.SIG_DFL)
    }
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    ours = _Handler(only_once)
    try:
        sys.unraisablehook = ours.on_dropped
        for number in usual:
            signal.signal(number, ours.on_signal)
        yield
    finally:
        sys.unraisablehook = ours.usual_hook
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_IGN if only_once else handler)
        if ours.last_signal not in (None, signal.SIGINT):
            sys.exit(128 + (ours.last_signal or 0))


def was_hung_up() -> bool:
    """Whether the interrupt in hand is the terminal's closing, and not the user's wish to stop."""
    if not hasattr(signal, "SIGHUP"):
        return False
    handler = getattr(signal.getsignal(signal.SIGHUP), "__self__", None)
    return isinstance(handler, _Handler) and handler.last_signal == signal.SIGHUP


@contextmanager
def postponing_interrupts() -> Iterator[None]:
    """For short work that would lose a result if it were left half done."""
    token = _is_postponing.set(True)
    try:
        yield
    finally:
        _is_postponing.reset(token)


class _Handler:
    def __init__(self, only_once: bool) -> None:
        self._only_once, self.usual_hook = only_once, sys.unraisablehook
        self.last_signal: int | None = None  # the last that was raised as an interrupt

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        # `timeout` and a closing terminal signal twice. Only a second Ctrl-C is meant as one.
        if self.last_signal and (self._only_once or number != signal.SIGINT):
            return
        functions = (each.f_code.co_qualname for each, _ in walk_stack(frame))
        if _is_postponing.get() or any(name.startswith(_UNSAFE_FUNCTIONS) for name in functions):
            return _send_again(number)
        self.last_signal = number
        raise KeyboardInterrupt

    def on_dropped(self, dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            self.usual_hook(dropped)
            return
        number, self.last_signal = self.last_signal or signal.SIGINT, None
        _send_again(number)


def _send_again(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # Unlike `interrupt_main`, this also ends a wait.
        timer = threading.Timer(_RETRY_S, signal.pthread_kill, [threading.get_ident(), number])
    else:
        timer = threading.Timer(_RETRY_S, _thread.interrupt_main, [number])
    timer.daemon = True
    timer.start()
