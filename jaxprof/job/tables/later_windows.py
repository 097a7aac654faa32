"""Trace windows that are asked for while the job runs. Their tables are kept apart from its start.

Any thread may ask. All the rest happens in a thread that calls JAX, between two of its calls.
"""

import _thread
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from enum import Enum

from jaxprof.job.hidden_thread import HiddenThread
from jaxprof.job.hooks.jax_hooks import is_in_callback
from jaxprof.job.tables.programs import TracedPrograms
from jaxprof.job.tables.windows import TraceSeries, TraceWindows, is_too_long
from jaxprof.job.timing.functions import JittedFunction, JittedFunctions
from jaxprof.results.profile import Case

PROFILER_IN_USE = "The script is using JAX's profiler, which takes one trace at a time."
JOB_ENDED = "The job ended before a step was traced."
CANCELLED = "The capture was cancelled."


class WindowStage(Enum):
    QUEUED = "queued"  # behind another window
    WAITING = "waiting"  # for the lead-in to pass, and then for the job's next call
    TRACING = "tracing"
    NAMING = "naming"
    DONE = "done"


@dataclass(eq=False)
class LaterWindow:
    """A request for a window, which is filled in as it is served."""

    reason: str
    # Is called once, in one of the job's threads, so it must be quick.
    on_done: Callable[["LaterWindow"], None] = lambda window: None
    steps: int | None = None  # the calls to trace of each function; by default as at the start
    lead_in_s: float = 0.0  # Untraced calls come first for this long, to time a whole call.
    as_traced: bool = False  # The rows keep tracing's slowdown, to be held against another trace's.
    is_cancelled: bool = False  # The asker may set this. An open trace ends at the next call.

    stage: WindowStage = WindowStage.QUEUED
    traced_steps: range = range(0)  # their numbers, from 1
    cases: list[Case] = field(default_factory=list)  # The step's comes first.
    failure: str | None = None  # why nothing was traced
    notes: list[str] = field(default_factory=list)  # why a traced function has no table


@dataclass
class _Serving:
    """The request in hand."""

    window: LaterWindow
    series: TraceSeries
    programs: TracedPrograms
    opens_at_s: float
    compiler: HiddenThread | None = None


@dataclass(frozen=True)
class WatcherServices:
    """What later windows need of the watcher."""

    now: Callable[[], float]
    own_work: Callable[[], AbstractContextManager[None]]
    ignoring_this_thread: Callable[[], AbstractContextManager[None]]
    on_fault: Callable[[Exception], None]


class LaterWindows:
    def __init__(
        self,
        functions: JittedFunctions,
        windows: TraceWindows,
        start: TracedPrograms,
        services: WatcherServices,
    ) -> None:
        self._functions, self._windows, self._start = functions, windows, start
        self._services = services
        self._queue: deque[LaterWindow] = deque()
        self._serving: _Serving | None = None
        self._lock = _thread.allocate_lock()

    def ask(self, window: LaterWindow) -> None:
        """Returns at once. Windows are served in turn, from the job's next call on."""
        self._queue.append(window)

    @property
    def is_busy(self) -> bool:
        """Whether a window may be slowing the job: from its trace until its tables are made."""
        serving = self._serving
        return serving is not None and serving.window.stage is not WindowStage.WAITING

    @property
    def is_working(self) -> bool:
        """Whether jaxprof is compiling for a window, or holds the job up for one."""
        compiler = self._serving and self._serving.compiler
        return self._lock.locked() or bool(compiler and compiler.is_running)

    @property
    def programs(self) -> TracedPrograms:
        """Where the programs of the open trace belong."""
        serving = self._serving
        return serving.programs if serving and self._windows.is_for(serving.series) else self._start

    def before_call(self, function: JittedFunction) -> None:
        """Comes before the start's windows are asked, for a call that goes through Python."""
        if self._serving or self._queue:
            with self._if_free() as is_free:
                if is_free:
                    self._advance(may_name=True)
                    self._open_for(function)

    def after_call(self, function: JittedFunction | None) -> bool:
        """Returns whether the function's next call must go through Python."""
        if not (self._serving or self._queue):
            return False
        with self._if_free() as is_free:
            if not is_free or is_in_callback():
                return False
            # After a jitted call, an interrupt would find the job's state donated.
            self._advance(may_name=function is None)
            serving = self._serving
            return serving is not None and (self._can_open(serving) or self._can_name(serving))

    def let_go(self) -> None:
        """The job is about to free memory, so programs that hold large arrays are named now."""
        with self._if_free() as is_free:
            serving = self._serving
            if is_free and serving and _large(serving.programs):
                with self._services.own_work():
                    self._windows.close()
                self._note_closed(serving)
                self._name(serving)

    def finish(self) -> None:
        """Answers every request, once the job has ended and its trace is closed."""
        with self._lock:
            if serving := self._serving:
                if serving.window.stage is WindowStage.WAITING:
                    self._end(serving.window, JOB_ENDED)
                else:
                    self._note_closed(serving)
                    self._name(serving)
            while self._queue:
                self._end(self._queue.popleft(), JOB_ENDED)

    @contextmanager
    def _if_free(self) -> Iterator[bool]:
        """A second thread of the job does not wait for the one that serves a window."""
        is_free = self._lock.acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self._lock.release()

    def _advance(self, may_name: bool) -> None:
        if not self._serving and self._queue:
            self._begin(self._queue.popleft())
        if not (serving := self._serving):
            return
        window = serving.window
        if window.stage is WindowStage.WAITING:
            if window.is_cancelled or not self._windows.is_allowed:
                self._end(window, CANCELLED if window.is_cancelled else PROFILER_IN_USE)
            return
        if window.is_cancelled and self._windows.is_for(serving.series):
            with self._services.own_work():
                self._windows.close()
        if not self._windows.is_for(serving.series):
            self._note_closed(serving)
            if window.is_cancelled and not serving.compiler:
                self._end(window, CANCELLED)
            elif not serving.compiler and not self._must_pause(serving):
                serving.compiler = HiddenThread(
                    lambda: self._compile_twins(serving), self._services.on_fault
                )
            elif may_name and self._can_name(serving):
                self._name(serving)

    def _begin(self, window: LaterWindow) -> None:
        self._start.keep_call_times()
        programs = TracedPrograms(self._functions, self._start.twins)
        programs.restart_call_times()
        opens_at_s = self._services.now() + window.lead_in_s
        self._serving = _Serving(window, TraceSeries(window.steps), programs, opens_at_s)
        window.stage = WindowStage.WAITING

    def _can_open(self, serving: _Serving) -> bool:
        is_due = self._services.now() >= serving.opens_at_s
        return serving.window.stage is WindowStage.WAITING and is_due and not self._windows.is_open

    def _open_for(self, function: JittedFunction) -> None:
        serving, step = self._serving, self._functions.step
        if not (serving and step and function.calls and self._can_open(serving)):
            return
        if function is step and is_too_long(function):
            return self._end(serving.window, f"One call of {step.name} is too long to trace.")
        if is_too_long(function) or not self._windows.matters(function):
            return
        with self._services.own_work():
            is_open = self._windows.open_for(serving.series)
        if is_open:
            serving.window.traced_steps = range(step.calls + 1, step.calls + 1)
            serving.window.stage = WindowStage.TRACING
        else:
            self._end(serving.window, PROFILER_IN_USE)

    def _note_closed(self, serving: _Serving) -> None:
        window, step = serving.window, self._functions.step
        if window.stage is WindowStage.TRACING:
            first = window.traced_steps.start
            window.traced_steps = range(first, first + (serving.series.traced[step] if step else 0))
            serving.programs.keep_call_times()
            window.stage = WindowStage.NAMING

    def _must_pause(self, serving: _Serving) -> bool:
        """Whether the job waits for the twins, or has none to wait for."""
        programs = serving.programs
        is_freed_soon = any(not is_global for is_global in _large(programs))
        return is_freed_soon or not programs.twins_to_compile_ahead()

    def _compile_twins(self, serving: _Serving) -> None:
        with self._services.ignoring_this_thread():
            for lowering in serving.programs.twins_to_compile_ahead():
                serving.programs.twins.get(lowering, needs_legend=False, is_job_over=False)

    def _can_name(self, serving: _Serving) -> bool:
        is_compiling = serving.compiler is not None and serving.compiler.is_running
        return serving.window.stage is WindowStage.NAMING and not is_compiling

    def _name(self, serving: _Serving) -> None:
        window, programs = serving.window, serving.programs
        try:
            with self._services.own_work(), self._services.ignoring_this_thread():
                # Python must not exit, nor this process fork, in the middle of a compile.
                while serving.compiler and serving.compiler.is_running:
                    serving.compiler.join()
                if not window.is_cancelled:
                    programs.name_layers(
                        programs.functions_held, serving.series.traces, is_job_over=False
                    )
                    window.cases = programs.cases(window.as_traced)
                    self._name_start({case.program for case in window.cases})
        finally:
            window.notes = list(_notes(serving))
            self._end(window, CANCELLED if window.is_cancelled else None)

    def _name_start(self, named: set[str | None]) -> None:
        """The window is held against the start's tables, which need no compile by now."""
        if names := {name for name in self._start.functions_held if name in named}:
            self._windows.finished.update(self._functions.by_name[name] for name in names)
            self._start.name_layers(names, self._windows.traces, is_job_over=False)

    def _end(self, window: LaterWindow, failure: str | None) -> None:
        self._serving = None
        window.failure, window.stage = failure, WindowStage.DONE
        window.on_done(window)


def _large(programs: TracedPrograms) -> list[bool]:
    """For each held program that holds large arrays, whether its function is global."""
    return [x.arguments.is_global for x in programs.held.values() if x.holds_large_arrays()]


def _notes(serving: _Serving) -> Iterator[str]:
    programs = serving.programs
    for name, cause in programs.failures.items():
        yield f"{name} has no per-layer table. {cause}"
    known = {case.program for case in serving.window.cases}.union(programs.failures)
    for function in serving.series.traced:
        if function.name not in known:
            yield f"{function.name} has no per-layer table: {programs.why_no_table(function)}."
