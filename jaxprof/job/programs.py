"""The programs that were traced: held until their layers are named, and then only as tables."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from jaxprof.analysis.difference import differences
from jaxprof.errors import first_line
from jaxprof.job.captured import CapturedProgram
from jaxprof.job.forked_copy import CopyFailed, run_in_copy
from jaxprof.job.functions import Function, Functions
from jaxprof.job.job_handlers import raise_if_from_a_handler
from jaxprof.job.lowering import Lowering
from jaxprof.job.tables import MOST_CALLS, Table, TwinRequest
from jaxprof.job.twin_compiling import Twin, compile_twin
from jaxprof.own_imports import OwnImports
from jaxprof.results.profile import Case
from jaxprof.results.timing import FEWEST_SAMPLES

_MOST_HELD = 48
_NEEDS_THE_DEVICE = (
    "It could not be traced again apart from the job, as when it computes arrays while it is "
    "traced."
)


class Programs:
    def __init__(self, functions: Functions) -> None:
        self.held: dict[int, CapturedProgram] = {}  # by the number of its mark in a trace
        self.failures: dict[str, str] = {}  # why a function has no table
        self.named: set[str] = set()  # the functions whose programs have been through naming
        self._functions, self._numbers = functions, itertools.count()
        self._tables: list[tuple[Function, Table]] = []

    @property
    def are_held(self) -> bool:
        return bool(self.held)

    def wants(self, function: str, lowering: Lowering) -> bool:
        is_held = any(x.lowering.computation is lowering.computation for x in self.held.values())
        return not is_held and function not in self.named and len(self.held) < _MOST_HELD

    def hold(self, program: CapturedProgram) -> int:
        self.held[number := next(self._numbers)] = program
        return number

    def name_layers(self, functions: set[str], traces: Sequence[bytes], is_job_over: bool) -> None:
        """Makes the tables of these functions' programs, and lets go of all that they hold."""
        programs = {number: x for number, x in self.held.items() if x.function in functions}
        self.held = {number: x for number, x in self.held.items() if number not in programs}
        self.named |= functions
        reason = None
        try:
            for table in self._make_tables(programs, traces, is_job_over):
                self._add(table)
        except CopyFailed:
            reason = _NEEDS_THE_DEVICE
        except KeyboardInterrupt:
            reason = "Naming its layers was interrupted."
            if not is_job_over:
                raise
        except Exception as error:
            reason = "Naming its layers was interrupted."
            raise_if_from_a_handler(error)
            reason = f"The traces could not be read: {first_line(error)}"
        finally:
            lacking = functions - {function.name for function, _ in self._tables}
            for name in sorted(lacking) if reason else ():
                self.failures.setdefault(name, str(reason))

    def _make_tables(
        self, programs: Mapping[int, CapturedProgram], traces: Sequence[bytes], is_job_over: bool
    ) -> Iterator[Table]:
        done: set[int] = set()

        def tables(ask: Callable[[TwinRequest], Twin]) -> Iterator[Table]:
            # Python may be exiting, when `concurrent.futures` would refuse to load.
            threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
            with OwnImports():
                from jaxprof.job.program_cases import program_tables

            return program_tables(traces, programs, self._functions, ask, skipped=done)

        def serve(request: TwinRequest) -> Twin:
            lowering = programs[request.number].lowering
            return compile_twin(lowering, request.needs_legend, is_job_over)

        try:
            for table in run_in_copy(tables, serve):
                done.add(table.number)
                yield table
        except CopyFailed:
            if not is_job_over:
                raise
            # Nothing is left to see what its Python does a second time.
            yield from tables(serve)

    def _add(self, table: Table) -> None:
        function = self._functions.by_name[table.function]
        is_first = all(other is not function for other, _ in self._tables)
        name = function.name if is_first else self._functions.unique(function.name)
        if isinstance(table.case, str):
            self.failures[name] = table.case
        else:
            self._tables.append((function, table._replace(case=replace(table.case, program=name))))

    def cases(self) -> list[Case]:
        """The step's comes first, and then those of the functions that took the longest."""
        step = self._functions.step
        tables = sorted(self._tables, key=lambda pair: (pair[0] is not step, -pair[0].busy_s))
        return [
            _with_whole_time(table.case, function) if table.is_usual else table.case
            for function, table in tables
            if isinstance(table.case, Case)
        ]


def _with_whole_time(case: Case, function: Function) -> Case:
    """It is known where the device was still busy with a call when the call returned."""
    if function.untraced.count < max(FEWEST_SAMPLES, (function.calls - MOST_CALLS) / 2):
        return case
    tracing = case.tracing and replace(case.tracing, whole_model=function.traced.timing())
    case = replace(case, whole_model=function.untraced.timing(), tracing=tracing)
    advice = "Use the rows only as proportions. If the job's first steps are slower, raise --skip."
    doubts = [replace(each, advice=advice) for each in differences(case)]
    return replace(case, warnings=[*case.warnings, *doubts])
