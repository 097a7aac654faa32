"""One process's recording of a job, from its start to its saved run. It never stops the job."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from jaxprof.errors import JaxprofError, first_line
from jaxprof.job.options import JobOptions
from jaxprof.job.sampler import Sampler
from jaxprof.job.stacks import Stacks
from jaxprof.results.profile import Case, Profile

if TYPE_CHECKING:
    from jaxprof.job.saving import JobSaver
    from jaxprof.job.watcher import Watcher

NO_JAX = "{} never called JAX, so there is nothing to profile, and no run was saved."
# A job that is killed outright leaves what was saved last. Saves come ever further apart.
_FIRST_SAVE_S, _LONGEST_UNSAVED_S = 2.0, 300.0


class Recording:
    is_going = False  # JAX has room for only one.

    def __init__(self, options: JobOptions, started: float | None = None) -> None:
        """`started` is by `time.monotonic`."""
        self.options, Recording.is_going = options, True
        self.watcher: Watcher | None = None
        self.problems: list[JaxprofError] = []
        self._created, self._notes = datetime.now(UTC), list[str]()
        self._saver: JobSaver | None = None
        self._device: str | None = None
        self._save_at_s = self._first_call_s = float("inf")
        self._has_failed = False
        self._stacks = Stacks(options.own_packages)
        self.sampler = Sampler(self._stacks, started or time.monotonic(), self._on_fault)

    def watch_jax(self) -> None:
        self.sampler.is_own_work = True
        try:
            from jaxprof.job.saving import JobSaver
            from jaxprof.job.watcher import Watcher

            self._saver = JobSaver(self.options.logdir)
            self.watcher = Watcher(self.sampler, self._stacks, self.options.skip, self._on_fault)
            self.watcher.on_first_call = self._on_first_call
            self.watcher.hooks.install()
            self.sampler.watched = self.watcher
            self.sampler.on_tick.append(self._save_if_due)
            os.register_at_fork(after_in_child=self._leave_child_alone)
        except Exception as error:
            self._on_fault(error)
        finally:
            self.sampler.is_own_work = False

    def _leave_child_alone(self) -> None:
        if self.watcher:
            self.watcher.hooks.is_on = False
        self.sampler.restore_switching()

    def _on_first_call(self) -> None:
        from jaxprof.job.job_part import describe_devices

        assert self._saver
        self._saver.join_other_processes()
        self._device, self._first_call_s = describe_devices(), self.sampler.now()
        self._save_at_s = self._first_call_s + _FIRST_SAVE_S

    def _on_fault(self, error: Exception) -> None:
        """From here on the job runs as if jaxprof were not there."""
        if not self._has_failed:
            self._has_failed = True
            cause = (
                f"jaxprof failed after {self.sampler.now():.1f} s, and measured no more: "
                f"{type(error).__name__}: {first_line(error)}"
            )
            self._notes.append(cause)
            self.problems.append(JaxprofError(cause, "Please report it, with JAX's version."))
            self.sampler.give_up()
        if self.watcher:
            self.watcher.hooks.is_on = False
            with suppress(Exception):
                self.watcher.windows.close(waits=False)

    def _save_if_due(self) -> None:
        if (now := self.sampler.now()) > self._save_at_s:
            self._save_at_s = now + min(now - self._first_call_s, _LONGEST_UNSAVED_S)
            self.save_unfinished()

    def save_unfinished(self, *notes: str) -> None:
        """For the sampler's thread."""
        unfinished = "The job was running when this was saved, so it has no per-layer tables."
        if self.watcher and self.watcher.has_called:
            self._saved(self._profile([], [*notes, unfinished], partial=True), is_last=False)

    def finish(
        self, is_whole: bool, notes: Sequence[str], on_naming: Callable[[str], None]
    ) -> Profile | None:
        """None if nothing was seen of JAX. `on_naming` is told of the wait that follows."""
        watcher, self._save_at_s = self.watcher, float("inf")
        try:
            if watcher:
                watcher.stop(waits=is_whole)
        except Exception as error:
            self._on_fault(error)
        finally:
            self.sampler.stop()
            Recording.is_going = False
        if not (watcher and (watcher.has_called or watcher.compiles.listed())):
            return None
        is_partial = not is_whole or self._has_failed
        # The tables take a while, and a second signal must not cost the rest.
        profile = self._saved(self._profile([], notes, is_partial), is_last=False)
        if watcher.captured and not profile.job[0].process:
            on_naming("jaxprof now compiles each traced program once more, to name its layers.")
        cases, missing = self._tables(watcher)
        part = replace(profile.job[0], notes=[*profile.job[0].notes, *missing])
        return self._saved(replace(profile, cases=cases, job=[part]), is_last=True)

    def _tables(self, watcher: "Watcher") -> tuple[list[Case], list[str]]:
        from jaxprof.job.missing_tables import notes_on_tables

        cases, failures = list[Case](), dict[str, str]()
        try:
            if watcher.captured and watcher.windows.traces:
                from jaxprof.job.program_cases import program_cases

                traces, captured = watcher.windows.traces, watcher.captured
                for each in program_cases(traces, captured, watcher.functions):
                    cases += [each] if isinstance(each, Case) else []
                    failures.update([] if isinstance(each, Case) else [each])
        except KeyboardInterrupt:
            return cases, ["Naming the layers was interrupted, so tables may be missing."]
        except Exception as error:
            return cases, [f"The traces could not be read: {first_line(error)}"]
        if self._has_failed:
            return cases, []
        skip, wall_s = self.options.skip, self.sampler.ledger.reached_s
        return cases, list(notes_on_tables(watcher, cases, failures, skip, wall_s))

    def _profile(self, cases: list[Case], notes: Sequence[str], partial: bool) -> Profile:
        from jaxprof.job.job_part import job_part
        from jaxprof.results.machine import machine_facts, versions_in_use

        assert self.watcher
        options = self.options
        part = job_part(self.sampler.ledger, self.watcher, self._device, [*notes, *self._notes])
        settings = {"skip": options.skip, "steps": options.steps}
        return Profile(
            options.name,
            cases,
            created=self._created.isoformat(timespec="seconds"),
            partial=partial,
            command=options.command,
            settings={name: str(value) for name, value in settings.items() if value is not None},
            versions=versions_in_use(),
            machine=machine_facts(),
            job=[part],
        )

    def _saved(self, profile: Profile, is_last: bool) -> Profile:
        assert self._saver
        try:
            return self._saver.save(profile, is_last)
        except JaxprofError as error:
            self.problems += [error] * is_last
            return profile
