"""Follows a job's calls and compiles as JAX reports them, and tells the sampler what it knows."""

import _thread
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from jaxprof.graph import internals
from jaxprof.job.captured import Arguments, CapturedProgram
from jaxprof.job.compiles import Compiles, place_of
from jaxprof.job.completions import Completions
from jaxprof.job.functions import Function, Functions, Outline
from jaxprof.job.jax_hooks import JaxHooks, Lowering, name_of_compiled
from jaxprof.job.jit_callers import JitCall
from jaxprof.job.sampler import Sampler
from jaxprof.job.stacks import Stacks
from jaxprof.job.step_limit import StepLimit
from jaxprof.job.windows import Windows
from jaxprof.results.job import AHEAD, COMPILING, EAGER, Compile

_MOST_CAPTURED, _TRACES_AHEAD_KEPT = 48, 8


@dataclass
class _Stages:
    """The tracing and lowering that may yet lead to a compile."""

    name: str
    done: Compile


class Watcher:
    def __init__(
        self,
        sampler: Sampler,
        stacks: Stacks,
        skip: int,
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.functions, self.compiles, self.hooks = Functions(), Compiles(), JaxHooks(self)
        self.completions = Completions(sampler.now, on_fault)
        self.windows = Windows(
            self.functions, skip, self.hooks.start_profiler, self.completions.drain
        )
        self.captured: dict[int, CapturedProgram] = {}  # by the number of its mark in a trace
        self.has_called = self.gave_way = False
        self.on_first_call: Callable[[], None] = lambda: None
        self.limit: StepLimit | None = None
        self.on_fault, self._sampler, self._stacks = on_fault, sampler, stacks
        self._sites: dict[tuple[int, int], str] = {}  # where the host waits inside JAX's C++
        self._marks: set[int] = set()
        self._stages: dict[int, _Stages] = {}
        self._ahead: deque[tuple[Any, str, Arguments]] = deque(maxlen=_TRACES_AHEAD_KEPT)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        was, self._sampler.is_own_work = self._sampler.is_own_work, True
        try:
            yield
        finally:
            self._sampler.is_own_work = was

    def stop(self, waits: bool) -> None:
        """Unless it `waits`, calls that are still running are left out."""
        try:
            with self._own_work():
                self.windows.close(waits)
                self.completions.drain(30.0 if waits else 0.0)
        finally:
            self.hooks.remove()
            self.completions.stop()
            for stages in self._stages.values():
                self.compiles.add_eager(stages.done)

    # What JAX reports.

    def function_of(self, call: JitCall) -> Function | None:
        if name := name_of_compiled(call.function):
            return self.functions.named(name, self._sampler.now())
        if call.is_eager:
            return None
        began = [x.done.start_ms / 1000 for x in self._stages.values() if x.name == call.name]
        return self.functions.of_call(call, self._callers, min([self._sampler.now(), *began]))

    def _callers(self) -> tuple[tuple[str, int], ...]:
        return self._stacks.callers(sys._getframe())

    def before(self, function: Function, call: JitCall, jaxpr: Any) -> None:
        if self.limit and self._has_made_all_steps(function):
            self.limit.stop()
        with self._own_work():
            if function.outline is None and jaxpr is not None:
                function.outline = Outline.of(internals.as_program(jaxpr))
            self.windows.before_call(function, self._sampler.now())
            if jaxpr is None and self.windows.is_open:  # It was compiled ahead of time.
                for key, each in self.captured.items():
                    if each.lowering.made(call.function) and key not in self._marks:
                        self._mark(key)

    def _mark(self, key: int) -> None:
        self._marks.add(key)
        self.windows.mark(key)

    def after(self, function: Function | None, results: Any, caller: FrameType | None) -> bool:
        if not self.has_called:
            self.has_called = True
            self.on_first_call()
        if caller:
            self._sites[id(caller.f_code), caller.f_lasti] = function.name if function else EAGER
        if function is None:
            self.completions.add_eager(results)
            return False
        self.completions.add(function, results, self.windows.is_open)
        self.functions.count_call(function, self._sampler.now())
        if self.windows.is_done_after(function):
            with self._own_work():
                self.windows.close()
        return self.windows.must_see_next_call(function) or self._has_made_all_steps(function)

    def _has_made_all_steps(self, function: Function) -> bool:
        if not self.limit or function is not self.functions.step:
            return False
        return self.limit.is_met(function, self._sampler.now(), lambda: dict(self._callers()))

    def on_traced_ahead(self, call: JitCall, jaxpr: Any) -> None:
        if not call.is_eager:
            self._ahead.append((jaxpr, call.name, Arguments.of(call)))

    def on_lowered(self, lowering: Lowering) -> None:
        key, calling = id(lowering.computation), self.hooks.calling.get(_thread.get_ident())
        if key not in self.captured and len(self.captured) >= _MOST_CAPTURED:
            return
        if calling and self.windows.is_open:
            with self._own_work():
                if key not in self._marks:
                    arguments = Arguments.of(calling[1])
                    self.captured[key] = CapturedProgram(calling[0].name, arguments, lowering)
                    self._mark(key)
        for jaxpr, name, arguments in () if calling else self._ahead:
            if jaxpr is lowering.jaxpr and key not in self.captured:
                function = self.functions.named(name, self._sampler.now())
                function.outline = Outline.of(internals.as_program(jaxpr))
                self.captured[key] = CapturedProgram(function.name, arguments, lowering)

    def on_stage(self, stage: str, name: str, seconds: float, from_cache: bool) -> None:
        thread, time_ms = _thread.get_ident(), round(1000 * seconds, 3)
        name = name.partition("(")[2].removesuffix(")") or name
        stages = self._stages.pop(thread, None)
        if stages and (stage == "trace" or stages.name != name):  # It was only traced.
            self.compiles.add_eager(stages.done)
            stages = None
        done = stages.done if stages else self._new_compile(seconds)
        if stage != "compile":
            done = replace(done, python_ms=round(done.python_ms + time_ms, 3))
            self._stages[thread] = _Stages(name, done)
            return
        done = replace(done, xla_ms=time_ms, count=1, from_cache=int(from_cache))
        if calling := self.hooks.calling.get(thread):
            self.compiles.add(replace(done, function=calling[0].name), calling[1])
        elif any(name == known for _, known, _ in self._ahead):
            self.compiles.add(replace(done, function=name, cause=AHEAD), None)
        else:
            self.compiles.add_eager(done)

    def _new_compile(self, seconds: float) -> Compile:
        place, step = place_of(self._stacks.doing(sys._getframe())), self.functions.step
        start_ms = round(1000 * max(self._sampler.now() - seconds, 0.0), 3)
        steps = step.calls if step and any(step.rank[:2]) else 0
        return Compile(None, place, start_ms, 0.0, 0.0, count=0, step=steps)

    def on_other_profiler(self, is_lasting: bool) -> None:
        self.gave_way = True
        self.windows.is_allowed &= not is_lasting
        with self._own_work():
            self.windows.close()

    # What the sampler asks.

    def thread(self) -> int | None:
        step = self.functions.step
        return step.thread if step else None

    def own_thread(self) -> int:
        return self.completions.ident

    def on_device(self) -> str | None:
        return self.completions.running()

    def on_host(self, thread: int, frame: FrameType) -> str | None:
        if thread in self.hooks.compiling:
            return COMPILING
        if calling := self.hooks.calling.get(thread):
            return str(calling[0].name)
        return self._sites.get((id(frame.f_code), frame.f_lasti))

    def after_sample(self, phase: str, seconds: float) -> tuple[str, int]:
        if function := self.functions.by_name.get(phase):
            function.sampled_s += seconds
        if self.windows.is_overdue(self._sampler.now()):
            self.windows.close(waits=False)
        step = self.functions.step
        if step and step.calls - step.steps.count > 2:
            step.steps.ahead_s += seconds
        return (step.name, step.steps.count) if step else ("", 0)
