"""`jaxprof run` inside the job: keeps a recording going, and reports it to the supervisor.

It sets no signal handler, keeps no file open and prints nothing.
"""

import _thread
import atexit
import gc
import io
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from jaxprof.after_import import AfterImport
from jaxprof.errors import first_few, plural
from jaxprof.job import job_threads
from jaxprof.job.channel import Channel, Report
from jaxprof.job.recording import Recording
from jaxprof.job.threads import HiddenThread
from jaxprof.results.profile import Profile

# A script that catches everything would outlast --steps.
_STOPS_TO_TRY = 3
_POLL_S, _DRAIN_S = 0.25, 1.0
_NAMING = "jaxprof now compiles each traced program once more, to name its layers."


class Script:
    def __init__(self, channel: str) -> None:
        self._channel, self._report = Channel(channel), Report()
        start = self._channel.read_start()
        self._recording = Recording(start.options, self._on_progress, start.started)
        self._process, self._stops, self._poll_at_s = os.getpid(), 0, 0.0
        self._notes: list[str] = []
        self._ending = _thread.allocate_lock()
        sys.meta_path.insert(0, AfterImport("jax", self._on_jax))
        self._recording.sampler.on_tick.append(self._finish_if_asked)
        atexit.register(self._finish)
        # These end the script without running `atexit`.
        self._real_exit, self._real_execve = os._exit, os.execve
        os._exit, os.execve, os.execv = self._exit, self._execve, self._execv  # type: ignore[assignment]

    def _on_jax(self) -> None:
        if os.getpid() != self._process:
            return
        recording = self._recording
        recording.watch_jax()
        if recording.watcher and recording.options.steps:
            steps = recording.options.skip + recording.options.steps
            recording.watcher.stop_after(steps, self._stop)
        atexit.register(self._finish)  # Again, to come before JAX's own clean-up.

    def _send(self, **changes: Any) -> None:
        self._report = replace(self._report, **changes)
        self._channel.write_report(self._report)

    def _say(self, message: str) -> None:
        self._send(messages=[*self._report.messages, message])

    def _on_progress(self, profile: Profile) -> None:
        self._send(profile=profile)

    # Stopping for --steps.

    def _stop(self) -> NoReturn:
        """It comes before a step, so the script's `finally` finds its arrays undonated."""
        self._stops += 1
        if self._stops == 1:
            options = self._recording.options
            steps = plural(options.skip + (options.steps or 0), "step")
            self._notes.append(
                f"--steps stopped the script after {steps}, including the {options.skip} of --skip."
            )
            # It runs first at exit, while executors still take the work that a thread gives them.
            threading._register_atexit(self._wait_for_threads)  # type: ignore[attr-defined]
        # In another thread, SystemExit would leave the main one to save an untrained model.
        if self._stops > _STOPS_TO_TRY or threading.current_thread() is not threading.main_thread():
            self._wait_for_threads()
            job_threads.wait_until_the_rest_are_stuck()
            self._exit_without_waiting()
        raise SystemExit(0)

    def _wait_for_threads(self) -> None:
        def on_waiting(names: Sequence[str]) -> None:
            self._say(
                f"--steps is waiting for the script's threads to end: {first_few(names)}. "
                "Ctrl-C stops waiting."
            )

        if cut := job_threads.wait_for_work_to_end(on_waiting):
            self._notes.append(f"--steps did not wait for the daemon threads {first_few(cut)}.")
        HiddenThread(self._exit_if_stuck, lambda error: None)

    def _exit_if_stuck(self) -> None:
        """A loader that waits for ever at its full queue would keep Python from exiting."""
        if job_threads.wait_until_the_rest_are_stuck() and not self._ending.locked():
            self._exit_without_waiting()

    def _exit_without_waiting(self) -> NoReturn:
        """Does what Python does at its exit, but for joining the threads."""
        atexit._run_exitfuncs()
        for each in gc.get_objects():
            with suppress(Exception):
                if issubclass(type(each), io.IOBase):
                    each.flush()
        self._exit(0)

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
                self._notes.append("The script then replaced itself, and the rest is not recorded.")
                self._finish()
        self._real_execve(path, argv, env)

    def _finish_if_asked(self) -> None:
        """The supervisor holds a signal that will kill the job."""
        now, watcher = self._recording.sampler.now(), self._recording.watcher
        if now < self._poll_at_s or not watcher:
            return
        self._poll_at_s = now + _POLL_S
        if self._channel.is_asked_to_finish():
            with watcher.holding_the_job():
                if watcher.completions.drain(_DRAIN_S):
                    self._finish(has_failed=True)

    def _finish(self, has_failed: bool = False) -> None:
        if os.getpid() != self._process or not self._ending.acquire(blocking=False):
            return
        error = getattr(sys, "last_value", None)  # Python has printed it.
        with suppress(Exception):
            sys.stdout.flush()

        def on_naming(profile: Profile) -> None:
            messages = self._report.messages
            if not profile.job[0].process:
                messages = [*messages, _NAMING]
            self._send(profile=profile, is_finishing=True, messages=messages)

        self._report = replace(self._report, exception=type(error).__name__ if error else None)
        with suppress(KeyboardInterrupt, SystemExit):  # A signal's handler has raised it.
            profile = self._recording.finish(
                self._notes,
                on_naming,
                has_failed=has_failed or error is not None,
                is_job_over=not has_failed,
            )
            problems = self._recording.problems
            self._send(profile=profile, is_finishing=True, is_final=True, problems=problems)
        if isinstance(error, KeyboardInterrupt):
            # Python exits by SIGINT if its last `exec` was interrupted, and imports run others.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")
