"""One process's recording of a job, from its start to its last report. It never stops the job."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from jaxprof.errors import JaxprofError, first_line
from jaxprof.job.options import JobOptions
from jaxprof.job.signal_handlers import raise_if_from_a_handler
from jaxprof.job.timing.sampler import Sampler
from jaxprof.job.timing.stacks import StackReader
from jaxprof.own_imports import OwnImports
from jaxprof.results.machine import cpu_name, process_facts, versions_in_use
from jaxprof.results.profile import Profile

if TYPE_CHECKING:
    from jaxprof.job.trends.watch import TrendWatch
    from jaxprof.job.watcher import Watcher

NO_JAX = "{} never called JAX, so there is nothing to profile, and no run was saved."
# A report takes the job some milliseconds, so they come ever further apart.
_SHORTEST_UNREPORTED_S, _LONGEST_UNREPORTED_S = 0.5, 5.0


class Recording:
    is_going = False  # JAX has room for only one recording's hooks.

    def __init__(
        self,
        options: JobOptions,
        on_progress: Callable[[Profile], None],
        started: float | None = None,
    ) -> None:
        """`on_progress` is given the run so far, now and then. `started` is by `time.monotonic`."""
        self.options, Recording.is_going = options, True
        self.watcher: Watcher | None = None
        self._trends: TrendWatch | None = None
        self.say: Callable[[str], None] = lambda note: None  # for the user to see at once
        self.problems: list[JaxprofError] = []
        self._on_progress, self._created = on_progress, datetime.now(UTC)
        self._report_at_s, self._first_report_s = 0.0, float("inf")
        self._news: object = []
        self._is_finishing = False
        self._stacks = StackReader(options.own_packages)
        self.sampler = Sampler(self._stacks, started or time.monotonic(), self._on_fault)

    def watch_jax(self) -> None:
        self.sampler.is_own_work = True
        try:
            with OwnImports():
                from jaxprof.job.job_part import job_part
                from jaxprof.job.trends.watch import TrendWatch
                from jaxprof.job.watcher import Watcher

                self._job_part = job_part
                cpu_name()  # Its first call imports modules.
                self.watcher = Watcher(
                    self.sampler, self._stacks, self.options.skip, self._on_fault
                )
                self._trends = TrendWatch(
                    self.sampler.ledger, self.watcher, self._stacks.is_users, lambda x: self.say(x)
                )
                self.watcher.hooks.install()
            self.sampler.watched = self.watcher
            self.sampler.on_tick += [self._follow_trends, self._report_if_due]
            os.register_at_fork(after_in_child=self._leave_child_alone)
        except Exception as error:
            self._on_fault(error)
        finally:
            self.sampler.is_own_work = False

    def _leave_child_alone(self) -> None:
        """In a forked child, a hook's frame would pass for the line that made an operation."""
        if self.watcher:
            self.watcher.hooks.remove()
        self.sampler.restore_switching()

    def _on_fault(self, error: Exception) -> None:
        """From here on the job runs as if jaxprof were not there."""
        raise_if_from_a_handler(error)
        if not self.problems:
            cause = (
                f"jaxprof failed after {self.sampler.now():.1f} s, and stopped measuring: "
                f"{type(error).__name__}: {first_line(error)}"
            )
            self.problems.append(JaxprofError(cause, "Please report it, with JAX's version."))
            self.sampler.give_up()
        if self.watcher:
            self.watcher.give_up()

    def _follow_trends(self, is_last: bool = False) -> None:
        if not self._trends or self.problems or self._is_finishing != is_last:
            return
        try:
            if is_last:
                self._trends.finish()
            else:
                self._trends.on_tick()
        except Exception as error:
            self._on_fault(error)

    def _report_if_due(self) -> None:
        now, watcher = self.sampler.now(), self.watcher
        if not watcher or self._is_finishing:
            return
        # A job may be killed in a long compile or once memory is short, so neither waits.
        news = [*watcher.compiles.long_stages(), *watcher.failures.listed]
        is_news, self._news = news != self._news, news
        if is_news or (now > self._report_at_s and (watcher.device or news)):
            self._first_report_s = min(self._first_report_s, now)
            pause_s = max((now - self._first_report_s) / 2, _SHORTEST_UNREPORTED_S)
            self._report_at_s = now + min(pause_s, _LONGEST_UNREPORTED_S)
            watcher.programs.note_first_call_times()
            self.report_now()

    def report_now(self) -> None:
        if not self._is_finishing:
            self._on_progress(self.profile([]))

    def finish(
        self,
        notes: Sequence[str],
        on_naming: Callable[[Profile], None],
        *,
        has_failed: bool,
        is_job_over: bool,
    ) -> Profile | None:
        """Returns the run, or None if nothing was seen of JAX.

        `on_naming` is given the run so far, before the tables are made.
        `is_job_over` says that none of the user's code will run again.
        """
        watcher, self._is_finishing = self.watcher, True
        try:
            try:
                if watcher:
                    watcher.settle(is_patient=not has_failed)
                    watcher.errors.on_ending(_ending_error() if has_failed else None)
            except Exception as error:
                self._on_fault(error)
            finally:
                self.sampler.stop()
            self._follow_trends(is_last=True)
            if not (
                watcher and (watcher.device or watcher.compiles.listed() or watcher.failures.listed)
            ):
                return None
            if watcher.has_layers_to_name or watcher.later.is_busy:
                on_naming(self.profile(notes))
            watcher.later.finish()
            if watcher.has_layers_to_name:
                watcher.name_all_layers(is_job_over)
            wall_s, skip = self.sampler.ledger.reached_s, self.options.skip
            missing = [] if self.problems else watcher.notes_on_tables(skip, wall_s)
            return self.profile([*notes, *missing])
        finally:
            Recording.is_going = False
            if watcher:
                watcher.remove()

    def profile(self, notes: Sequence[str]) -> Profile:
        assert self.watcher
        options, peers = self.options, self.watcher.peers
        faults = [problem.cause for problem in self.problems]
        part = self._job_part(self.sampler.ledger, self.watcher, self._trends, [*notes, *faults])
        settings = {"skip": options.skip, "steps": options.steps}
        return Profile(
            options.name,
            self.watcher.programs.cases(),
            id=peers.run_id,
            created=self._created.isoformat(timespec="seconds"),
            partial=bool(faults),
            command=options.command,
            settings={name: str(value) for name, value in settings.items() if value is not None},
            versions=versions_in_use(),
            machine=process_facts(),
            job=[replace(part, process=peers.process, processes=peers.processes)],
        )


def _ending_error() -> BaseException | None:
    """The exception that is leaving a block, or else the one that Python has printed."""
    return sys.exception() or getattr(sys, "last_value", None)
