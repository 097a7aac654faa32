"""--script inside the script's process: runs it, takes its step, and does the command's work.

The work stays in this process because only here can the step be traced again, as `tune` must.
"""

import _thread
import atexit
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jaxprof.after_import import AfterImport
from jaxprof.errors import JaxprofError, first_few
from jaxprof.interrupts import interruptible
from jaxprof.job.channel import Channel
from jaxprof.job.options import JobOptions
from jaxprof.job.pending_work import wait_until_the_rest_are_stuck
from jaxprof.job.recording import Recording
from jaxprof.job.script_recorder import stand_in_for_the_groups_leader
from jaxprof.job.stopping import Stopper, flush_open_files
from jaxprof.job.taking.endings import Ending, call_to_use, is_nowhere_in_the_code
from jaxprof.job.taking.idleness import IdleClock
from jaxprof.job.taking.main_module import print_error, run_as_main, script_in
from jaxprof.job.taking.messages import RUNNER, Answer, Order
from jaxprof.job.timing.stacks import StackReader
from jaxprof.own_imports import OwnImports
from jaxprof.reports.terminal.messages import say
from jaxprof.sources.script_step import ScriptStep
from jaxprof.streams import guarded_streams

if TYPE_CHECKING:
    from jaxprof.job.taking.choosing import CallChooser

_TELL_AFTER_S = 60.0
# How long a script that was interrupted for waiting may take to end.
_GRACE_S = 10.0


class ScriptSession:
    def __init__(self, folder: str, words: list[str]) -> None:
        """`words` are Python's: the script or its module, and its arguments."""
        self._channel, self._words = Channel[Order, Answer](folder), words
        self._order = self._channel.read_start()
        self._step: ScriptStep = self._order.request.model.target
        self._process, self._main_thread = os.getpid(), _thread.get_ident()
        self._chooser: CallChooser | None = None
        self._ending, self._was_interrupted, self._has_told = Ending(), False, False
        self._idle, self._gave_up_s = IdleClock(), 0.0
        self._has_begun, self._has_answered = _thread.allocate_lock(), threading.Event()
        self._stopper = Stopper("--script", _note, self._wait_for_the_answer, self._exit)
        packages = [self._step.script.partition(".")[0]] if self._step.is_module else []
        options = JobOptions(self._step.script, None, own_packages=packages)
        self._stacks = StackReader(packages)
        self._recording = Recording(options, on_progress=lambda _: None)
        self._real_exit, self._real_execve = os._exit, os.execve

    def run(self) -> None:
        os.dup2(2, 1)  # What the script prints must not end up among the results.
        stand_in_for_the_groups_leader()
        sys.meta_path.insert(0, AfterImport("jax", self._on_jax))
        self._recording.sampler.on_tick.append(self._give_up_if_idle)
        os._exit, os.execve, os.execv = self._exit, self._execve, self._execv  # type: ignore[assignment]
        try:
            run_as_main(self._words)
            if not self._stopper.stops:  # Its step may be in a thread that it has left running.
                wait_until_the_rest_are_stuck()
        except BaseException as error:
            if os.getpid() != self._process:
                raise
            self._note_end(error)
        self._finish()  # Not at exit, when some releases of Python start no thread.

    def _on_jax(self) -> None:
        if os.getpid() != self._process:
            return
        self._recording.watch_jax()
        if watcher := self._recording.watcher:
            with OwnImports():
                from jaxprof.job.taking.choosing import CallChooser

            watcher.windows.is_allowed = False
            step, stop = self._step, self._stopper.stop
            self._chooser = watcher.gate = CallChooser(
                watcher, step, stop, self._is_program_hopeless
            )
        # For the stopper, which ends a script that catches every stop. JAX cleans up after this.
        atexit.register(self._finish)

    def _is_program_hopeless(self) -> bool:
        assert self._step.program
        if is_nowhere_in_the_code(self._step.program):
            return True
        _note(
            f"{self._step.script} keeps running until it calls {self._step.program}. Ctrl-C stops "
            "it."
        )
        return False

    # The ways in which a script ends.

    def _note_end(self, error: BaseException) -> None:
        if self._gave_up_s:
            return
        if isinstance(error, KeyboardInterrupt):
            self._was_interrupted = True
            return
        if not isinstance(error, SystemExit):
            print_error(error)
        elif not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        self._ending = Ending.of_error(error)

    def _exit(self, status: int) -> NoReturn:
        if os.getpid() == self._process:
            self._note_end(SystemExit(status))
            self._finish()
        self._real_exit(status)

    def _execv(self, program: Any, arguments: Any) -> NoReturn:
        self._execve(program, arguments, os.environ)

    def _execve(self, path: Any, argv: Any, env: Mapping[str, str]) -> NoReturn:
        """A script may start itself again, with other variables."""
        words = list(map(os.fsdecode, argv))
        is_there = not isinstance(path, int) and os.access(path, os.X_OK)
        is_python = is_there and Path(os.fsdecode(path)).samefile(sys.executable)
        at = script_in(words) if is_python and os.getpid() == self._process else None
        if at and RUNNER not in words:
            words[at:at] = [RUNNER, str(self._channel.folder)]
        self._real_execve(path, words, env)

    def _give_up_if_idle(self) -> None:
        """The sampler's thread calls this."""
        watcher, now = self._recording.watcher, self._recording.sampler.now()
        if self._stopper.stops or self._has_begun.locked():
            return
        if self._gave_up_s:
            if now - self._gave_up_s > _GRACE_S:
                self._exit(0)
            return
        has_called = bool(self._chooser and self._chooser.latest)
        is_device_busy = bool(watcher and watcher.on_device())
        if self._idle.idle_s(self._main_thread, is_device_busy) >= self._step.wait_s:
            self._ending = Ending.of_waiting(self._place(), self._step.wait_s)
            self._gave_up_s = now
            signal.pthread_kill(self._main_thread, signal.SIGINT)
        elif now > _TELL_AFTER_S and not (self._has_told or has_called):
            self._has_told = True
            script = self._step.script
            _note(f"{script} has called no jitted function yet{self._place()}. Ctrl-C stops it.")

    def _place(self) -> str:
        stack = self._stacks.sample(sys._current_frames().get(self._main_thread))
        return f", at {Path(stack.file).name}:{stack.line}," if stack.file else ""

    def _wait_for_the_answer(self) -> bool:
        """The stopper calls this before it ends a process whose threads are stuck."""
        self._has_answered.wait()
        return False

    # The work.

    def _finish(self) -> None:
        if os.getpid() != self._process or not self._has_begun.acquire(blocking=False):
            return
        try:
            self._recording.sampler.stop()
            if self._recording.watcher:
                self._recording.watcher.remove()
            self._stopper.wait_for_work()
            if busy := self._stopper.cut_short:
                _note(
                    f"The script's daemon threads or processes {first_few(busy)} still run, and "
                    "may slow the step."
                )
            flush_open_files()
            with _own_process(self._order.folder), interruptible():
                self._answer()
        except KeyboardInterrupt as interrupt:
            self._channel.write_report(Answer(failure=interrupt, is_final=True))
        finally:
            self._stopper.leave_stuck_work_at_exit()
            self._has_answered.set()

    def _answer(self) -> None:
        try:
            answer = Answer(self._work(), is_final=True)
        except JaxprofError as error:
            answer = Answer(failure=error, is_final=True)
        except Exception:
            traceback.print_exc()
            fault = JaxprofError(
                "This is a bug in jaxprof.", "Please report it with the lines above."
            )
            answer = Answer(failure=fault, is_final=True)
        self._channel.write_report(answer)

    def _work(self) -> Any:
        if self._was_interrupted:
            raise KeyboardInterrupt
        if self._recording.problems:
            raise self._recording.problems[0]
        candidate, which = call_to_use(self._step, self._chooser, self._ending)
        call, request = candidate.call, self._order.request
        assert call
        say("note", which)
        self._channel.write_report(Answer())
        with suppress(RuntimeError):  # The script may have stopped inside a trace of its own.
            sys.modules["jax"].profiler.stop_trace()
        with call.configured():
            return self._order.work(
                replace(request, model=replace(request.model, target=call)),
                lambda so_far: self._channel.write_report(Answer(so_far)),
            )


def _note(message: str) -> None:
    with OwnImports(), redirect_stderr(sys.__stderr__):
        say("note", message)


@contextmanager
def _own_process(folder: Path) -> Iterator[None]:
    """Takes back from the script its timers, its signals, its streams and the working folder."""
    faulthandler.cancel_dump_traceback_later()
    signal.setitimer(signal.ITIMER_REAL, 0)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                is_ctrl_c = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
    logging.disable(logging.INFO)  # Under absl, JAX would log what jaxprof does with it.
    gc.enable()
    gc.set_threshold(100_000)  # As in jaxprof's own process, where tracing makes many objects.
    with (
        chdir(folder),
        OwnImports(),
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),  # The step's `jax.debug.print` would print in each timed call.
        redirect_stderr(sys.__stderr__),
        guarded_streams(),
    ):
        yield
