"""Finds which of a job's calls could not allocate, though its error may come many calls later."""

import _thread
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import jax

from jaxprof.job.hooks.lowering import Lowering
from jaxprof.job.hooks.user_calls import UserCall
from jaxprof.job.memory.known_programs import KnownProgram, KnownPrograms, is_about
from jaxprof.job.memory.live_arrays import device_memory, error_in, line_that_made
from jaxprof.job.memory.messages import Shortage, shortage_in
from jaxprof.job.memory.peak_layers import with_layers
from jaxprof.job.tables.captured import CapturedCall, CapturedProgram
from jaxprof.job.timing.functions import JittedFunction, JittedFunctions
from jaxprof.job.timing.stacks import StackReader, place_of
from jaxprof.results.job import (
    CALL,
    COMPILING,
    EAGER,
    PUT,
    PYTHON,
    FailedAllocation,
    Outcome,
    SourceLocation,
)

_RECENT_CALLS, _MOST_FAILURES = 256, 10
_FREED = "Its Python function was no longer available."
_UNKNOWN_PROGRAM = "jaxprof did not see which of its compiled versions ran."


@dataclass
class _SeenInPython:
    """What is known of a call that did not go through JAX's C++."""

    program: KnownProgram | None = None
    arguments: Sequence[weakref.ref[Any]] | None = None  # only of a program's first call
    traceback: Any = None  # of the result, which may be gone when the error comes
    result_bytes: int = 0


# A function, or None for an eager operation; its result, weakly; and the call's number.
_RecentCall = tuple[JittedFunction | None, weakref.ref[Any], int, _SeenInPython | None]


class Raised(NamedTuple):
    """What a thread of the job was doing when it got an error."""

    frame: FrameType | None  # None if only jaxprof has seen the error
    function: JittedFunction | None = None  # that the thread was calling
    call: UserCall | None = None
    is_compiling: bool = False


@dataclass
class _Culprit:
    during: str | None
    place: SourceLocation | None
    function: JittedFunction | None = None
    number: int | None = None  # of the function's call
    seen: _SeenInPython = field(default_factory=_SeenInPython)


class AllocationFailures:
    def __init__(self, stacks: StackReader, functions: JittedFunctions) -> None:
        self.listed: list[FailedAllocation] = []  # The latest is last.
        self._stacks, self._functions, self.programs = stacks, functions, KnownPrograms()
        self._recent: deque[_RecentCall] = deque(maxlen=_RECENT_CALLS)
        self._lowered: dict[int, _SeenInPython] = {}  # by thread, until its call returns
        # The program of the latest failure, or why there is none.
        self._get_program: Callable[[], CapturedProgram | None] | None = None
        self._lock = _thread.allocate_lock()

    def note_lowered(self, function: str, call: UserCall, lowering: Lowering) -> None:
        """This thread is about to run the program."""
        seen = _SeenInPython(self.programs.get(lowering))
        if seen.program is None:
            leaves = jax.tree.leaves((call.args, call.kwargs))
            seen.arguments = [weakref.ref(each) for each in leaves if isinstance(each, jax.Array)]
            seen.program = self.programs.add(function, CapturedCall.of(call), lowering)
        self._lowered[_thread.get_ident()] = seen

    def note_call(self, function: JittedFunction | None, result: Any, is_in_python: bool) -> bool:
        """Returns whether this was a program's first call. Any other must cost next to nothing."""
        if not isinstance(result, jax.Array):
            return False
        seen = None
        if is_in_python:
            seen = self._take_lowered(function) or _SeenInPython()
            seen.traceback, seen.result_bytes = (
                getattr(result, "traceback", None),
                _bytes_of(result),
            )
        self._recent.append(
            (function, weakref.ref(result), function.calls if function else 0, seen)
        )
        return seen is not None and seen.arguments is not None

    def _take_lowered(self, function: JittedFunction | None) -> _SeenInPython | None:
        seen = self._lowered.pop(_thread.get_ident(), None) if function else None
        is_own = seen and seen.program and function and seen.program.function == function.name
        return seen if is_own else None

    def check_recent_results(self) -> None:
        """Finds a failure whose results the job never read."""
        for _, reference, *_ in list(self._recent):
            if (result := reference()) is not None and (error := error_in(result)):
                self.note_error(error, Raised(None))
                return

    def note_error(self, error: BaseException, raised: Raised, is_fatal: bool = False) -> None:
        if not (shortage := shortage_in(error)):
            return
        raised_at = place_of(self._stacks.sample(raised.frame))
        outcome = Outcome.ENDED if is_fatal else Outcome.WENT_ON if raised.frame else Outcome.UNREAD
        with self._lock:
            last = self.listed[-1] if self.listed else None
            if is_fatal and last and last.requested_bytes == shortage.requested:
                self.listed[-1] = replace(
                    last, outcome=outcome, raised_at=last.raised_at or raised_at
                )
                return
            culprit = self._culprit_of(shortage, raised, raised_at)
            if not (last and _is_same(last, shortage, culprit)):
                others = [each for each in self.listed if not _is_same(each, shortage, culprit)]
                if culprit.during or len(others) == len(self.listed):
                    failure = self._describe(shortage, culprit, raised.call)
                    failure = replace(failure, outcome=outcome, raised_at=raised_at)
                    self.listed = [*others, failure][-_MOST_FAILURES:]
            elif raised.frame and last.outcome is Outcome.UNREAD:
                self.listed[-1] = replace(last, outcome=outcome, raised_at=raised_at)

    def _culprit_of(
        self, shortage: Shortage, raised: Raised, raised_at: SourceLocation | None
    ) -> _Culprit:
        if shortage.is_on_host and not raised.is_compiling:
            return _Culprit(PYTHON, raised_at)
        if not raised.is_compiling and (culprit := self._among_recent_calls(shortage)):
            return culprit
        if raised.is_compiling or (raised.function and not shortage.is_derived):
            function = raised.function
            seen = self._take_lowered(function) or _SeenInPython()
            during = COMPILING if raised.is_compiling else CALL
            return _Culprit(
                during, raised_at, function, function.calls + 1 if function else None, seen
            )
        activity = self._stacks.sample(raised.frame).activity
        if activity in (EAGER, PUT) and not shortage.is_derived:
            return _Culprit(activity, raised_at)
        if program := self.programs.find(None, shortage.requested):
            function = self._functions.by_name.get(program.function)
            return _Culprit(CALL, None, function, None, _SeenInPython(program))
        return _Culprit(None, None)

    def _among_recent_calls(self, shortage: Shortage) -> _Culprit | None:
        """The first call whose result holds the error, unless that was handed on to it."""
        freed = None  # the latest call before that one, of those that asked for as much
        for function, reference, number, seen in list(self._recent):
            seen, result = seen or _SeenInPython(), reference()
            own = None if result is None or not (error := error_in(result)) else shortage_in(error)
            has_error = own is not None and own.requested == shortage.requested
            if result is not None and not has_error and not result.is_deleted():
                continue
            if function and not seen.program:
                seen = replace(seen, program=self.programs.find(function.name, shortage.requested))
            if function:
                has_asked = bool(seen.program and seen.program.allocates(shortage.requested))
            else:
                size = seen.result_bytes if result is None else _bytes_of(result)
                has_asked = is_about(size, shortage.requested)
            traceback = seen.traceback or getattr(result, "traceback", None)
            place = line_that_made(traceback, self._stacks.is_users)
            culprit = _Culprit(CALL if function else EAGER, place, function, number or None, seen)
            if own and has_error:
                if own.is_derived:
                    return freed or (replace(culprit, number=None) if has_asked else None)
                return culprit if has_asked else freed or culprit
            if has_asked:
                freed = culprit if not freed else replace(culprit, number=None)
        return freed if shortage.is_derived else None

    def _describe(
        self, shortage: Shortage, culprit: _Culprit, call: UserCall | None
    ) -> FailedAllocation:
        function, program, arguments = (
            culprit.function,
            culprit.seen.program,
            culprit.seen.arguments,
        )
        if function and not program and culprit.during == COMPILING:
            program = self.programs.find_uncompiled(function.name)
        elif function and not program:
            program = self.programs.find(function.name, shortage.requested)
        given = [
            each for each in (reference() for reference in arguments or ()) if each is not None
        ]
        found = device_memory(set(map(id, given)), self._stacks.is_users)
        is_calling = call and function and function.name.partition("#")[0] == call.name
        self._hold(program, call.make_jitted if call and is_calling else None)
        return FailedAllocation(
            during=culprit.during,
            function=function.name if function else None,
            is_step=function is not None and self._functions.is_or_will_be_step(function),
            call=culprit.number,
            place=culprit.place,
            message=shortage.line,
            requested_bytes=shortage.requested,
            free_bytes=found.free_bytes,
            devices_share_memory=jax.default_backend() == "cpu",
            memory=program.memory() if program else None,
            alive=found.arrays,
            alive_has_arguments=function is not None and arguments is None,
            no_layers=_UNKNOWN_PROGRAM if function and not program else None,
        )

    def _hold(self, program: KnownProgram | None, make_jitted: Callable[[], Any] | None) -> None:
        """A job that goes on must be able to free the arrays that its function closes over."""
        captured = program.captured(make_jitted) if program else None
        if captured and not captured.holds_large_arrays():
            self._get_program = lambda: captured
        else:
            self._get_program = (lambda: program.captured(None)) if program else None

    @property
    def can_name_layers(self) -> bool:
        return self._get_program is not None

    def name_layers(self, is_job_over: bool) -> None:
        """Splits the latest failure's peak by layer, which takes about one compile."""
        if self._get_program:
            program, self._get_program, last = self._get_program(), None, self.listed[-1]
            unnamed = replace(last, no_layers=_FREED)
            self.listed[-1] = with_layers(last, program, is_job_over) if program else unnamed

    def clear(self) -> None:
        self._get_program = None
        self.programs.clear()
        self._recent.clear()
        self._lowered.clear()


def _bytes_of(array: Any) -> int:
    return int(array.size * array.dtype.itemsize)


def _is_same(failure: FailedAllocation, shortage: Shortage, culprit: _Culprit) -> bool:
    """An error is raised again by each read of a result, and by each call that fails alike."""
    if failure.requested_bytes != shortage.requested:
        return False
    if culprit.function:
        return failure.function == culprit.function.name
    return culprit.during is None or (failure.during, failure.place) == (
        culprit.during,
        culprit.place,
    )
