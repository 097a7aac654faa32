"""JAX dispatches ahead, so a call ends when its results are ready. A thread waits for them."""

import _thread
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax

from jaxprof.job.hidden_thread import HiddenThread
from jaxprof.job.timing.functions import JittedFunction
from jaxprof.results.job import EAGER

_POLL_S, _LONGEST_POLL_S, _POLLS = 0.0005, 0.01, 500
_LONGEST_WAIT_S = 0.05
_WARM_UP_CALLS, _LONG_CALL_S = 3, 1.0
# Waking a thread for each call costs a short step a percent or two. A job that waits for each call
# itself needs none: once it has done so for some calls in a row, its calls mark its steps.
_SHORT_S, _FIRST_CALLS, _WAITED_IN_A_ROW = 0.025, 100, 20
_TIMED_ONE_IN = 9  # The thread still times this share of such calls, for the device's time.
_SMALL_BYTES = 2**16
_CALLS_AHEAD = 8  # A function's next call is looked for among this many pending ones.


class _Call(NamedTuple):
    function: JittedFunction | None  # None for eager operations
    result: Any
    dispatched_s: float
    is_traced: bool = False
    own_s: float = 0.0
    is_naming: bool = False
    was_running: bool = True  # If not, the program ran within the call, and its start is unknown.
    is_counted: bool = False  # Its step was counted as it was called.
    found_idle: bool = False  # The calls before it had ended when it was made.


class _UsualCall(NamedTuple):
    seconds: float
    has_small_result: bool


class Completions:
    def __init__(self, now: Callable[[], float], on_fault: Callable[[Exception], None]) -> None:
        self._now = now
        self._pending: deque[_Call] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        self._eager: Callable[[], Any] = lambda: None  # a weak reference to the last eager result
        self._free_s: float | None = 0.0  # when the last call ended, if that was seen
        self._waited = 0  # how many calls in a row found the device idle
        self._usual: dict[JittedFunction, _UsualCall] = {}
        self._unwatched: tuple[str, Callable[[], Any]] | None = None  # a name and its result
        self._emptied = _thread.allocate_lock()  # It is released when no call is pending any more.
        self._is_stopping = False
        self._thread = HiddenThread(self._wait_for_each, on_fault)
        self.ident = self._thread.ident

    def add_eager(self, result: Any) -> None:
        if result is not None:
            self._eager = weakref.ref(result)

    def add(
        self, function: JittedFunction, result: Any, is_traced: bool, own_s: float, is_naming: bool
    ) -> None:
        """The last three say what jaxprof did to the call, as in `StepTimes.add`."""
        now = self._now()
        if (eager := self._eager()) is not None:
            self._eager = lambda: None
            if is_running(eager):
                self._queue(_Call(None, eager, now))
        pending, was_running = tuple(self._pending), is_running(result)
        self._note_whether_idle(pending, now)
        call = _Call(
            function, result, now, is_traced, own_s, is_naming, was_running, False, self._waited > 0
        )
        is_in_order = not pending or all(each.is_counted for each in pending)
        if is_in_order and self._can_count_at_once(function, call):
            self._count_at_once(function, call)
        elif was_running or self._pending:
            self._queue(call)
        else:  # A CPU runs a small program within the call.
            _count_step(function, call, now)
            self._free_s = now

    def _note_whether_idle(self, pending: Sequence[_Call], now: float) -> None:
        is_idle = not pending or _is_done(pending[-1].result)
        if unwatched := self._unwatched:
            self._unwatched = None
            is_idle = is_idle and _is_done(unwatched[1]())
            self._free_s = now if is_idle else None
        self._waited = self._waited + 1 if is_idle else 0
        if not is_idle and self._usual:
            self._usual = {}

    def _can_count_at_once(self, function: JittedFunction, call: _Call) -> bool:
        if self._waited <= _WAITED_IN_A_ROW or call.is_traced or call.is_naming:
            return False
        if function.on_end:  # The tails of a server's iterations need every end.
            return False
        return function.calls > _FIRST_CALLS and 0 < function.last_call_s < _SHORT_S

    def _count_at_once(self, function: JittedFunction, call: _Call) -> None:
        """A call is taken to end after a fixed time. What it takes more goes to the next step."""
        result = call.result
        if (usual := self._usual.get(function)) is None:
            is_small = result is None or result.size * result.dtype.itemsize <= _SMALL_BYTES
            usual = _UsualCall(min(function.last_call_s, function.call_s), is_small)
            self._usual[function] = usual
        _count_step(function, call, call.dispatched_s + usual.seconds)
        if not call.was_running:
            self._free_s = call.dispatched_s
        elif function.calls % _TIMED_ONE_IN == 0:
            self._queue(call._replace(is_counted=True))
        else:
            function.untraced.skipped += 1
            # The job may drop one result and wait for another, so a small one is kept.
            held = (lambda: result) if usual.has_small_result else weakref.ref(result)
            self._unwatched = function.name, held

    def _queue(self, call: _Call) -> None:
        self._pending.append(call)
        self._wake_ups.put(True)

    def running(self) -> str | None:
        """The phase that the device is busy with, which for a jitted function is its name."""
        for call in tuple(self._pending):
            if is_running(call.result):
                return call.function.name if call.function else EAGER
        if (unwatched := self._unwatched) and is_running(unwatched[1]()):
            return unwatched[0]
        return EAGER if is_running(self._eager()) else None

    def drain(self, longest_s: float) -> bool:
        """Waits until the device is idle, and returns False if that takes too long."""
        end = self._now() + longest_s
        while self.running() or (self._pending and self._thread.is_running):
            if self._now() >= end:
                return False
            if self._pending and self._thread.is_running:
                # Polling would take a core from the calls that wait, which may be traced ones.
                self._emptied.acquire(timeout=_LONGEST_WAIT_S)
            else:
                time.sleep(_POLL_S)
        return True

    def stop(self) -> None:
        self._unwatched = None
        self._is_stopping = True
        self._wake_ups.put(False)
        self._thread.join()

    def _wait_for_each(self) -> None:
        while self._wake_ups.get():
            self._wait_for(self._pending[0])
            self._pending.popleft()
            if not self._pending and self._emptied.locked():
                self._emptied.release()

    def _poll(self, call: _Call) -> bool:
        """Python aborts if it exits while a thread waits in JAX. False if the recording ends."""
        while is_running(call.result):
            if self._is_stopping:
                return False
            waited_s = self._now() - max(call.dispatched_s, self._free_s or 0.0)
            time.sleep(min(max(waited_s / _POLLS, _POLL_S), _LONGEST_POLL_S))
        return True

    def _wait_for(self, call: _Call) -> None:
        began, ended = self._free_s, None
        if _may_be_long(call.function) and not self._poll(call):
            return
        try:
            call.result.block_until_ready()
            ended = self._now()
            if len(self._pending) > 1 and (following := self._pending[1]).found_idle:
                ended = min(ended, following.dispatched_s)  # This thread may have woken late.
        except Exception:  # The array was donated to the next call, or holds an error for the job.
            pass
        self._free_s = ended
        if function := call.function:
            if not call.is_counted:
                _count_step(function, call, None if self._is_overtaken(function) else ended)
            if call.was_running and began is not None and ended is not None:
                function.last_call_s = ended - max(began, call.dispatched_s)
                function.add_call_time(function.last_call_s, call.is_traced)

    def _is_overtaken(self, function: JittedFunction) -> bool:
        """Whether the function's next call has ended too, while this thread waited for its turn.

        The end that was just seen is then late, which would leave the next step no time at all.
        """
        later = (self._pending[at] for at in range(1, min(len(self._pending), _CALLS_AHEAD)))
        following = next((each for each in later if each.function is function), None)
        return following is not None and not following.is_counted and _is_done(following.result)


def _count_step(function: JittedFunction, call: _Call, ended_s: float | None) -> None:
    function.steps.add(ended_s, call.is_traced, call.own_s, call.is_naming, call.dispatched_s)
    if function.on_end:
        function.on_end(function, ended_s, call.is_traced or call.is_naming, call.own_s)


def _may_be_long(function: JittedFunction | None) -> bool:
    if not (function and (summary := function.summary)):
        return False
    has_loop = summary.has_while or summary.longest_scan > 0
    return (has_loop and function.steps.count < _WARM_UP_CALLS) or function.call_s > _LONG_CALL_S


def is_running(result: Any) -> bool:
    try:
        return result is not None and not result.is_deleted() and not result.is_ready()
    except Exception:
        return False


def _is_done(result: Any) -> bool:
    """Of a result that was freed or donated, that is unknown."""
    try:
        return result is not None and not result.is_deleted() and result.is_ready()
    except Exception:
        return False


def result_to_wait_for(results: Any) -> Any:
    """The outermost array, which is a loss or a metric, and so is not donated to the next call."""
    level, others = [results], []
    while level:
        inner: list[Any] = []
        for each in reversed(level):
            kind = type(each)
            if kind is tuple or kind is list:
                inner[:0] = each
            elif kind is dict:
                inner[:0] = each.values()
            elif hasattr(kind, "is_ready"):
                return each
            else:
                others.append(each)
        level = inner
    leaves = (leaf for each in others for leaf in jax.tree.leaves(each))
    return next((leaf for leaf in leaves if hasattr(type(leaf), "is_ready")), None)
