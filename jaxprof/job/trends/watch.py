"""Follows a job's steps and memory in the sampler's thread, and acts when they change."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax

from jaxprof.job.tables.later_windows import LaterWindow
from jaxprof.job.tables.windows import calls_for_a_pause
from jaxprof.job.timing.functions import JittedFunction
from jaxprof.job.timing.ledger import Ledger
from jaxprof.job.trends.blame import Stretch, explain, with_layers
from jaxprof.job.trends.gauges import LoadGauge, host_bytes
from jaxprof.job.trends.memory_growth import GrowthFinder, Reading, device_bytes
from jaxprof.job.trends.slowdowns import SlowdownFinder
from jaxprof.job.watcher import Watcher
from jaxprof.reports.job.slowdowns import describe_growth, describe_slowdown
from jaxprof.results.job import Cause, MemoryGrowth, Slowdown
from jaxprof.results.profile import Case

# Readings and checks come further apart as the job gets older.
_READING_S, _CHECK_S, _SHARE_OF_AGE = (0.2, 1.0), (0.5, 10.0), 0.05
# Each window costs the job a trace and a pause, and each note the user's attention.
_MOST_WINDOWS, _MOST_NOTES = 3, 10
# The pause for a window's tables may take this long, or this share of the time since the last one.
_PAUSE_S, _PAUSE_SHARE = 1.0, 0.02
# What has not lasted this long is said only when the job ends.
_SLOW_FOR_A_NOTE_MS, _GROWING_FOR_A_NOTE_MS = 5_000, 60_000
# A shared machine's speed wanders, so a change that may be its own must be large or long.
_LARGE_RISE, _LARGE_FOR_MS, _LONG_MS = 1.3, 3_000, 60_000
# A compile this near to the start of a slowdown may be its cause.
_NEAR_STEPS = 20


class _Traced(NamedTuple):
    step: int
    cases: list[Case]


class TrendWatch:
    def __init__(
        self,
        ledger: Ledger,
        watcher: Watcher,
        is_users: Callable[[str], bool],
        say: Callable[[str], None],
    ) -> None:
        self._ledger, self._watcher, self._is_users, self._say = ledger, watcher, is_users, say
        self._gauge = LoadGauge()
        self._traced: list[_Traced] = []
        self._windows, self._notes, self._is_tracing = 0, 0, False
        self._asked_at_s = ledger.reached_s
        self._follow(None)

    def _follow(self, step: JittedFunction | None) -> None:
        self._step, self._began_s = step, self._ledger.reached_s
        self._steps, self._memory = SlowdownFinder(), GrowthFinder(self._is_users)
        self._read_at_s = self._check_at_s = 0.0
        self._timed = 0
        self._told_memory: set[bool] = set()

    def on_tick(self) -> None:
        if (step := self._watcher.functions.step) is not self._step:
            self._follow(step)
        if step is None or not self._steps.is_due(progress := step.steps.progress):
            return
        is_timed, self._timed = step.untraced.count != self._timed, step.untraced.count
        call_s = step.last_call_s if is_timed else None
        self._steps.end_stretch(progress, self._ledger.take_recent(), call_s)
        now = self._ledger.reached_s
        if now >= self._read_at_s:
            self._read_at_s = now + self._pause_s(*_READING_S)
            self._read(progress.steps)
        if now >= self._check_at_s:
            began = time.thread_time()
            self._check(progress.steps)
            pause_s = max(self._pause_s(*_CHECK_S), 100 * (time.thread_time() - began))
            self._check_at_s = now + pause_s

    def finish(self) -> None:
        """Takes in the last steps, once the sampler has stopped."""
        if self._step and self._steps.stretches:
            self._steps.note_load(None)
            self._steps.update(self._explain)
            self._memory.update(self._step.steps.count, has_ended=True)

    def slowdowns(self) -> list[Slowdown]:
        return list(filter(_is_notable, map(self._with_layers, self._steps.found)))

    def memory_growth(self) -> list[MemoryGrowth]:
        return self._memory.found

    def _pause_s(self, shortest_s: float, longest_s: float) -> float:
        age_s = self._ledger.reached_s - self._began_s
        return min(max(_SHARE_OF_AGE * age_s, shortest_s), longest_s)

    def _read(self, steps: int) -> None:
        self._steps.note_load(self._gauge.read())
        watcher = self._watcher
        # The first compile takes memory, and so does a trace.
        if self._steps.stretches and not (watcher.windows.is_open or watcher.later.is_busy):
            for is_on_device, size in ((False, host_bytes()), (True, device_bytes())):
                if size is not None:
                    self._memory.add(is_on_device, Reading(steps, size, self._ledger.reached_s))

    def _check(self, steps: int) -> None:
        self._steps.update(self._explain)
        self._memory.update(steps)
        for each in self._steps.found:
            if self._needs_a_window(each):
                self._ask_for_a_window(self._watcher.functions.by_name[each.parts[0].name])
        if self._is_tracing:  # The note waits for its layers.
            return
        for each in self.slowdowns():
            is_due = each.lasted_ms >= _SLOW_FOR_A_NOTE_MS and self._notes < _MOST_NOTES
            if is_due and self._steps.remember(each.since_step):
                self._tell(describe_slowdown(each), each.is_on_host)
        for growth in self._memory.found:
            is_new = growth.is_on_device not in self._told_memory
            if is_new and growth.lasted_ms >= _GROWING_FOR_A_NOTE_MS:
                self._told_memory.add(growth.is_on_device)
                self._tell(describe_growth(growth), is_this_process=True)

    def _tell(self, text: str, is_this_process: bool) -> None:
        """All processes slow down together, so only the first speaks, and one that is to blame."""
        peers = self._watcher.peers
        self._notes += 1
        if is_this_process or not peers.process:
            self._say(f"Process {peers.process}: {text}" if peers.processes > 1 else text)

    def _explain(
        self, found: Slowdown, sides: tuple[Sequence[Stretch], Sequence[Stretch]]
    ) -> Slowdown:
        near = (
            each.step + 1
            for each in self._watcher.compiles.listed()
            if self._step and each.function == self._step.name and each.is_again
            if abs(each.step - found.since_step) <= _NEAR_STEPS
        )
        found = replace(found, recompiled_at=next(near, None))
        is_cpu = jax.default_backend() == "cpu"
        step = self._step.name if self._step else ""
        return explain(found, sides, step, self._watcher.functions.by_name, is_cpu)

    def _needs_a_window(self, found: Slowdown) -> bool:
        has_room = self._windows < _MOST_WINDOWS and self._watcher.windows.is_allowed
        is_traced = self._is_tracing or any(x.step >= found.since_step for x in self._traced)
        return has_room and _may_be_layers(found) and not (is_traced or found.has_ended)

    def _ask_for_a_window(self, slowed: JittedFunction) -> None:
        """Does nothing until the job has run long enough to afford the pause."""
        now = self._ledger.reached_s
        pause_s = max(_PAUSE_S, _PAUSE_SHARE * (now - self._asked_at_s))
        if calls := calls_for_a_pause(slowed, pause_s):
            self._windows, self._is_tracing, self._asked_at_s = self._windows + 1, True, now
            window = LaterWindow("the step slowed", self._on_window, calls, as_traced=True)
            self._watcher.later.ask(window)

    def _on_window(self, window: LaterWindow) -> None:
        if window.cases and not self._traced:
            self._traced.append(_Traced(0, self._watcher.programs.cases(as_traced=True)))
        if window.cases:
            self._traced.append(_Traced(window.traced_steps.start, window.cases))
        self._is_tracing, self._check_at_s = False, 0.0

    def _with_layers(self, found: Slowdown) -> Slowdown:
        if not _may_be_layers(found):
            return found
        traced = [
            (each.step, case)
            for each in self._traced
            for case in each.cases
            if case.program == found.parts[0].name
        ]
        before = [case for step, case in traced if step < found.since_step]
        after = [case for step, case in traced if found.since_step <= step]
        if not (before and after):
            return found
        summary = self._watcher.functions.by_name[found.parts[0].name].summary
        return with_layers(found, before[-1], after[0], bool(summary and summary.has_while))


def _is_notable(found: Slowdown) -> bool:
    is_new_work = found.cause is Cause.PART and not found.parts[0].before_ms
    is_recompiled = found.recompiled_at is not None and not found.cause.is_machine
    if found.is_on_host or found.cause is Cause.LAYERS or is_new_work or is_recompiled:
        return True
    is_large = found.ratio >= _LARGE_RISE and found.lasted_ms >= _LARGE_FOR_MS
    return is_large or found.lasted_ms >= _LONG_MS


def _may_be_layers(found: Slowdown) -> bool:
    return (
        found.cause is Cause.PART and found.parts[0].is_on_device and found.parts[0].before_ms > 0
    )
