"""The programs that were traced: held until their layers are named, and then only as tables."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxprof.analysis.difference import difference_warnings
from jaxprof.attribution.tracing_slowdown import without_slowdown
from jaxprof.errors import first_line, plural
from jaxprof.job.hooks.lowering import Lowering
from jaxprof.job.serving.one_program import with_prefill_apart
from jaxprof.job.signal_handlers import raise_if_from_a_handler
from jaxprof.job.tables.captured import MOST_TABLE_CALLS, CapturedProgram, ProgramTable
from jaxprof.job.tables.forked_copy import CopyFailed, run_in_copy
from jaxprof.job.tables.twin_compiling import Twin, TwinRequest, Twins, platform_of
from jaxprof.job.tables.windows import TraceWindows, is_too_long
from jaxprof.job.timing.functions import JittedFunction, JittedFunctions
from jaxprof.job.timing.step_times import NearbyCalls, Reservoir
from jaxprof.own_imports import OwnImports
from jaxprof.results.profile import Case
from jaxprof.results.timing import FEWEST_SAMPLES, Timing

_MOST_HELD = 48
_FIRST_CALLS = 50  # This many untraced calls stand for the job's start beside a later window.
INTERRUPTED = "Naming its layers was interrupted."
NEEDS_THE_DEVICE = (
    "It could not be retraced without affecting the job. One cause is computing arrays during "
    "tracing."
)
_LONG_CALL = (
    "its loop is long, and only a function's first calls on a CPU are traced from inside. "
    "`jaxprof layers --script` times its layers from a few iterations"
)
_SHORT_CALL = (
    "No row includes dispatch and synchronisation overhead, which is large for a call this short."
)
_NOTABLE_SHARE = 0.05


class _CallTimes(NamedTuple):
    """The device's time for whole calls of a function."""

    untraced: Timing
    traced: Timing
    nearby: Timing  # the untraced calls around the traced ones


class TracedPrograms:
    """The programs of the job's start, or of one later window."""

    def __init__(self, functions: JittedFunctions, twins: Twins | None = None) -> None:
        """A later window is given the start's `twins`."""
        self.twins, self._is_start = twins or Twins(), twins is None
        self.held: dict[int, CapturedProgram] = {}  # by the number of its mark in a trace
        self.failures: dict[str, str] = {}  # why a function has no table
        self.named: set[str] = set()  # the functions whose programs have been through naming
        self._functions, self._numbers = functions, itertools.count()
        self._tables: list[tuple[JittedFunction, ProgramTable]] = []
        # By a table's number: the times by which it was last corrected, and the result.
        self._corrected: dict[int, tuple[tuple[Timing, Timing], Case]] = {}
        self._calls_before: dict[JittedFunction, int] = {}
        self._first_times: dict[JittedFunction, _CallTimes | None] = {}
        self._kept_times: dict[JittedFunction, _CallTimes | None] | None = None

    @property
    def are_held(self) -> bool:
        return bool(self.held)

    @property
    def functions_held(self) -> set[str]:
        return {each.function for each in self.held.values()}

    def wants(self, function: str, lowering: Lowering) -> bool:
        traced = (each for each in self.held.values() if not each.excerpt)
        is_held = any(x.lowering.computation is lowering.computation for x in traced)
        return not is_held and function not in self.named and len(self.held) < _MOST_HELD

    def hold(self, program: CapturedProgram) -> int:
        self.held[number := next(self._numbers)] = program
        return number

    def twins_to_compile_ahead(self) -> list[Lowering]:
        """Each function's first program, if its twin can be compiled while the job goes on.

        On a GPU it cannot: compiling tries kernels there, in memory that the job may need.
        """
        first = {x.function: x.lowering for x in reversed(self.held.values())}
        lacking = (x for x in first.values() if x.compiled() and not self.twins.has(x))
        return [each for each in lacking if platform_of(each) != "gpu"]

    def restart_call_times(self) -> None:
        """These tables' times of a whole call are of the calls from now on."""
        for function in list(self._functions.by_name.values()):
            function.untraced, function.traced = Reservoir(), Reservoir()
            function.nearby = NearbyCalls()
            self._calls_before[function] = function.calls

    def note_first_call_times(self) -> None:
        """By the time of a later window, the calls may long have slowed."""
        for function in list(self._functions.by_name.values()):
            if function.untraced.count >= _FIRST_CALLS and function not in self._first_times:
                self._first_times[function] = self._call_times(function)

    def keep_call_times(self) -> None:
        """These tables' times of a whole call are of the calls until the first time of asking."""
        if self._kept_times is None:
            functions = list(self._functions.by_name.values())
            self._kept_times = {
                x: self._first_times.get(x) or self._call_times(x) for x in functions
            }

    def _call_times(self, function: JittedFunction) -> _CallTimes | None:
        """They are known if calls returned before the device ended."""
        if self._kept_times and function in self._kept_times:
            return self._kept_times[function]
        calls = function.calls - self._calls_before.get(function, 0) - function.untraced.skipped
        if function.untraced.count < max(FEWEST_SAMPLES, (calls - MOST_TABLE_CALLS) / 2):
            return None
        return _CallTimes(
            function.untraced.timing(), function.traced.timing(), function.nearby.times.timing()
        )

    def why_no_table(self, function: JittedFunction) -> str:
        """For a function that was traced, and whose naming did not fail."""
        if function.name not in self.named:
            return "it was compiled where jaxprof could not see its source"
        return "the trace holds no whole call of it"

    def name_layers(self, functions: set[str], traces: Sequence[bytes], is_job_over: bool) -> None:
        """Makes the tables of these functions' programs, and lets go of all that they hold."""
        programs = {number: x for number, x in self.held.items() if x.function in functions}
        self.held = {number: x for number, x in self.held.items() if number not in programs}
        self.named |= {each.function for each in programs.values() if not each.excerpt}
        reason = None
        try:
            for table in self._make_tables(programs, traces, is_job_over):
                self._add(table)
        except CopyFailed:
            reason = NEEDS_THE_DEVICE
        except KeyboardInterrupt:
            reason = INTERRUPTED
            if not is_job_over:
                raise
        except Exception as error:
            reason = INTERRUPTED  # if the next line raises
            raise_if_from_a_handler(error)
            reason = f"The traces could not be read: {first_line(error)}"
        finally:
            if reason:
                for name in sorted(functions - {function.name for function, _ in self._tables}):
                    self.failures.setdefault(name, reason)

    def _make_tables(
        self, programs: Mapping[int, CapturedProgram], traces: Sequence[bytes], is_job_over: bool
    ) -> Iterator[ProgramTable]:
        done: set[int] = set()

        def tables(ask: Callable[[TwinRequest], Twin]) -> Iterator[ProgramTable]:
            # Python may be exiting, when `concurrent.futures` would refuse to load.
            threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
            with OwnImports():
                from jaxprof.job.tables.program_cases import program_tables

            return program_tables(traces, programs, self._functions, ask, skipped=done)

        def serve(request: TwinRequest) -> Twin:
            lowering = programs[request.number].lowering
            return self.twins.get(lowering, request.needs_legend, is_job_over)

        try:
            for table in run_in_copy(tables, serve):
                done.add(table.number)
                yield table
        except CopyFailed:
            if not is_job_over:
                raise
            # The job is over, so nothing is left to see what its Python does a second time.
            yield from tables(serve)

    def _add(self, table: ProgramTable) -> None:
        function = self._functions.by_name[table.function]
        if not table.is_of_excerpt and table.case:  # Whole calls say more than parts of one.
            self._tables = [(x, t) for x, t in self._tables if x != function or not t.is_of_excerpt]
            self.failures.pop(function.name, None)
        is_first = all(other is not function for other, _ in self._tables)
        name = function.name if is_first else self._functions.unique(function.name)
        if table.case:
            case = with_prefill_apart(table.case, function.decoding_loop)
            self._tables.append((function, replace(table, case=replace(case, program=name))))
        else:
            self.failures[name] = table.failure or ""

    def cases(self, as_traced: bool = False) -> list[Case]:
        """The step's case comes first, and then the others by their function's time.

        With `as_traced`, the rows keep tracing's slowdown.
        """
        step = self._functions.step
        tables = sorted(self._tables, key=lambda pair: (pair[0] is not step, -pair[0].busy_s))
        cases = []
        for function, table in tables:
            if not (case := table.case):
                continue
            if table.is_usual and (times := self._call_times(function)):
                if not as_traced:
                    case = self._correct(table.number, case, function, times)
                case = _with_whole_time(case, times, self._is_start)
            cases.append(case)
        return cases

    def _correct(
        self, number: int, case: Case, function: JittedFunction, times: _CallTimes
    ) -> Case:
        """Each report of a running job asks again, so the result is kept until its times change."""
        basis, kept = (times.traced, times.nearby), self._corrected.get(number)
        if kept is None or kept[0] != basis:
            has_branches = bool(function.summary and function.summary.has_branches)
            kept = self._corrected[number] = basis, without_slowdown(case, *basis, has_branches)
        return kept[1]


def _with_whole_time(case: Case, times: _CallTimes, is_start: bool) -> Case:
    tracing = case.tracing and replace(case.tracing, whole_model=times.traced)
    case = replace(case, whole_model=times.untraced, tracing=tracing)
    advice = "Use the rows only as proportions."
    if tracing and tracing.slowdown:
        advice = f"This is what remains after correcting for the profiler's overhead. {advice}"
    if is_start:
        advice += " If the job's first steps are unlike its others, raise --skip."
    doubts = [
        replace(each, advice=_SHORT_CALL if each.cause == "dispatch" else advice)
        for each in difference_warnings(case)
    ]
    return replace(case, warnings=[*case.warnings, *doubts])


def notes_on_tables(
    functions: JittedFunctions,
    windows: TraceWindows,
    programs: TracedPrograms,
    gave_way: bool,
    skip: int,
    wall_s: float,
) -> Iterator[str]:
    """Says why each function that matters has no per-layer table.

    `gave_way` is true if the script started a profiler of its own.
    """
    step = functions.step

    def reason(function: JittedFunction) -> str:
        if is_too_long(function):
            return "JAX's profiler was in use" if gave_way else _LONG_CALL
        if windows.traced[function]:
            return programs.why_no_table(function)
        if gave_way or windows.was_refused:
            return "JAX's profiler was in use"
        if step and step.calls <= skip:
            return f"the job ended after {plural(step.calls, 'step')}, and --skip is {skip}"
        if function.calls == 1:
            return "it ran once, and a first call is traced only with --skip 0"
        return "it did not run while a trace could be taken"

    if gave_way:
        yield "The script started JAX's profiler itself, so jaxprof did not trace while that ran."
    for name, cause in programs.failures.items():
        yield f"{name} has no per-layer table. {cause}"
    known = {case.program for case in programs.cases(as_traced=True)}.union(programs.failures)
    for each in functions.by_name.values():
        matters = each.busy_s > _NOTABLE_SHARE * wall_s or each is step
        if matters and each.calls and each.name not in known:
            yield f"{each.name} has no per-layer table: {reason(each)}."
