"""`jaxprof run` inside the job: keeps a recording going, and reports it to the supervisor.

The recorder sets no signal handler, keeps no file open and prints nothing.
"""

import _thread
import atexit
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jaxprof.after_import import AfterImport
from jaxprof.errors import first_few, plural
from jaxprof.job.channel import Channel, JobReport, JobStart, RecordingStage
from jaxprof.job.recording import Recording
from jaxprof.job.stopping import StopAtLimit, Stopper
from jaxprof.job.stopping_inside import StopInsideCall
from jaxprof.own_imports import OwnImports
from jaxprof.results.profile import Profile

if TYPE_CHECKING:
    from jaxprof.job.capturing.in_job import CaptureServer

_POLL_S, _DRAIN_S = 0.25, 1.0
_NAMING = "jaxprof now compiles each traced program once more, to name its layers."


class ScriptRecorder:
    def __init__(self, channel: str) -> None:
        self._channel, self._report = Channel[JobStart, JobReport](channel), JobReport()
        start = self._channel.read_start()
        self._recording = Recording(start.options, self._on_progress, start.started)
        self._recording.say = self._say
        self._process, self._poll_at_s = os.getpid(), 0.0
        self._notes: list[str] = []
        self._captures: CaptureServer | None = None
        self._ending = _thread.allocate_lock()
        self._stopper = Stopper("--steps", self._say, self._ending.locked, self._exit)
        stand_in_for_the_groups_leader()
        sys.meta_path.insert(0, AfterImport("jax", self._on_jax))
        self._recording.sampler.on_tick.append(self._finish_if_asked)
        atexit.register(self._finish)
        # These functions end the script without running `atexit`.
        self._real_exit, self._real_execve = os._exit, os.execve
        os._exit, os.execve, os.execv = self._exit, self._execve, self._execv  # type: ignore[assignment]

    def _on_jax(self) -> None:
        if os.getpid() != self._process:
            return
        recording = self._recording
        recording.watch_jax()
        if recording.watcher and recording.options.steps:
            steps = recording.options.skip + recording.options.steps
            limit = recording.watcher.step_limit(steps)
            recording.watcher.gate = StopAtLimit(limit, self._stopper.stop)
            inside = StopInsideCall(recording.watcher, self._finish_in_call, self._real_exit)
            recording.sampler.on_tick.append(inside.stop_if_due)
        if recording.watcher and recording.options.logdir is not None:
            with OwnImports():
                from jaxprof.job.capturing.in_job import CaptureServer

            self._captures = CaptureServer(self._channel, recording, recording.watcher)
        atexit.register(self._finish)  # Again, to come before JAX's own clean-up.

    def _send(self, **changes: Any) -> None:
        self._report = replace(self._report, **changes)
        self._channel.write_report(self._report)

    def _say(self, message: str) -> None:
        self._send(messages=[*self._report.messages, message])

    def _on_progress(self, profile: Profile) -> None:
        self._send(profile=profile)

    # The ways in which a script ends.

    def _exit(self, status: int) -> NoReturn:
        self._finish(has_failed=status != 0)
        self._real_exit(status)

    def _execv(self, program: Any, arguments: Any) -> NoReturn:
        self._execve(program, arguments, os.environ)

    def _execve(self, path: Any, argv: Any, env: Mapping[str, str]) -> NoReturn:
        """A script may start itself again with other variables, before it has used JAX."""
        watcher = self._recording.watcher
        if os.getpid() == self._process and not isinstance(path, int) and os.access(path, os.X_OK):
            is_python = Path(os.fsdecode(path)).samefile(sys.executable)
            if is_python and not (watcher and watcher.device):
                env = self._channel.environment(dict(env))
            else:
                self._notes.append("The script then called exec, and the rest is not recorded.")
                self._finish()
        self._real_execve(path, argv, env)

    def _finish_in_call(self, note: str) -> bool:
        if self._ending.locked():
            return False
        self._notes.append(note)
        self._finish(has_failed=True)
        return True

    def _finish_if_asked(self) -> None:
        """The supervisor asks for the tables while it holds a signal that will kill the job."""
        now, watcher = self._recording.sampler.now(), self._recording.watcher
        if now < self._poll_at_s or not watcher:
            return
        self._poll_at_s = now + _POLL_S
        if self._channel.is_asked_to_finish():
            with watcher.holding_the_job():
                if watcher.long_calls.is_running or watcher.completions.drain(_DRAIN_S):
                    self._finish(has_failed=True)

    def _notes_on_steps(self) -> Iterator[str]:
        options = self._recording.options
        if self._stopper.stops:
            steps = plural(options.skip + (options.steps or 0), "step")
            skipped = f"including the {options.skip} of --skip"
            yield f"--steps stopped the script after {steps}, {skipped}."
        if cut_short := self._stopper.cut_short:
            yield (
                f"--steps did not wait for the daemon threads or processes {first_few(cut_short)}."
            )

    def _finish(self, has_failed: bool = False) -> None:
        if os.getpid() != self._process or not self._ending.acquire(blocking=False):
            return
        error = getattr(sys, "last_value", None)  # the exception that Python has printed
        with suppress(Exception):
            sys.stdout.flush()

        def on_naming(profile: Profile) -> None:
            messages = self._report.messages
            if not profile.job[0].process:
                messages = [*messages, _NAMING]
            self._send(profile=profile, stage=RecordingStage.NAMING, messages=messages)

        self._report = replace(self._report, exception=type(error).__name__ if error else None)
        with suppress(BaseException):  # One of the job's signal handlers may raise anything.
            profile = self._recording.finish(
                [*self._notes_on_steps(), *self._notes],
                on_naming,
                has_failed=has_failed or error is not None,
                is_job_over=not has_failed,
            )
            problems = self._recording.problems
            self._send(profile=profile, stage=RecordingStage.FINISHED, problems=problems)
            if self._captures:
                self._captures.finish()
        if isinstance(error, KeyboardInterrupt):
            # Python exits by SIGINT if its last `exec` was interrupted, and imports run others.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


def stand_in_for_the_groups_leader() -> None:
    """Under `python`, the job would lead the process group that its supervisor now leads.

    A new group for the job would lose the terminal, and no group has the job's ID.
    """
    job, leader = os.getpid(), os.getppid()
    if os.getpgrp() != leader:
        return
    setpgid, killpg = os.setpgid, os.killpg

    def stay_in_group(process: int = 0, group: int = 0, /) -> None:
        if (process or os.getpid()) != job or group not in (0, job):
            setpgid(process, group)

    os.setpgrp = os.setpgid = stay_in_group
    os.killpg = lambda group, number: killpg(leader if group == job else group, number)
