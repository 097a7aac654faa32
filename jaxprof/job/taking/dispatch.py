"""Does a command's work in the process that has its model."""

import os
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jaxprof.errors import RequestError, RunError
from jaxprof.job.channel import Channel
from jaxprof.job.options import cpu_device_variables
from jaxprof.job.taking.messages import RUNNER, Answer, Order
from jaxprof.request import Request
from jaxprof.runner.plan import plan
from jaxprof.sources.script_step import JobsCall, ScriptStep
from jaxprof.workers.child_process import how_it_ended

_Result = TypeVar("_Result")

# Python acts on no signal while XLA compiles. A signal that is repeated after this long kills.
_PATIENCE_S = 5.0


class WorkLost(RunError):
    """The script's process ended in the middle of the work."""

    def __init__(self, cause: str, fix: str, so_far: Any) -> None:
        super().__init__(cause, fix)
        self.so_far = so_far


def run_on_model(request: Request, work: Callable[[Request], _Result]) -> _Result:
    """For a script's step, `work` and its result are pickled, and its model is a live call."""
    result: _Result = run_with_news(request, partial(_without_news, work))
    return result


def run_with_news(
    request: Request, work: Callable[[Request, Callable[[_Result], None]], _Result]
) -> _Result:
    """`work` may pass on its result so far, which `WorkLost` then has."""
    target = request.model.target
    if isinstance(target, ScriptStep):
        plan(request)  # It refuses bad options before the script has done anything.
        result: _Result = _in_the_scripts_process(target, Order(request, work, Path.cwd()))
        return result
    if isinstance(target, JobsCall):
        with target.configured():
            return work(request, lambda _: None)
    return work(request, lambda _: None)


def _without_news(work: Callable[[Request], _Result], request: Request, _: object) -> _Result:
    return work(request)


def _in_the_scripts_process(step: ScriptStep, order: Order) -> Any:
    if not hasattr(os, "fork"):
        raise RequestError("--script needs Linux or macOS.", "On Windows, use WSL.")
    from jaxprof.job.job_process import JobProcess, holding_signals

    answer, first_signal_s = None, None

    def kill_if_it_does_not_stop() -> None:
        nonlocal answer, first_signal_s
        first_signal_s = first_signal_s or time.monotonic()
        answer = channel.take_report() or answer
        if answer and not answer.is_final and time.monotonic() - first_signal_s > _PATIENCE_S:
            job.kill()

    with holding_signals() as mask, tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
        channel = Channel[Order, Answer](folder)
        channel.write_start(order)
        script = ["-m", step.script] if step.is_module else [step.script]
        variables = os.environ | cpu_device_variables(order.request.model.cpu_devices)
        job = JobProcess(
            [RUNNER, folder, *script, *step.arguments], variables, mask, channel.folder
        )
        code = job.wait(on_ending_signal=kill_if_it_does_not_stop)
        answer = channel.take_report() or answer
    if answer and answer.failure:
        raise answer.failure
    if answer and (answer.is_final or (first_signal_s and answer.result)):
        return answer.result
    if first_signal_s or -code in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        raise KeyboardInterrupt
    if answer:
        cause = f"The process of {step.script} ended while it was measured: {how_it_ended(code)}."
        raise WorkLost(cause, "", answer.result)
    raise _no_call_was_taken(step, code)


def _no_call_was_taken(step: ScriptStep, code: int) -> RequestError:
    how = how_it_ended(code) if code else "it called exec to run another program"
    fix = "Check that it runs by itself. `jaxprof run` shows how far it gets."
    if code == -signal.SIGKILL:
        fix = "Give the script a smaller batch, and resize its step with --batch or --largest."
    return RequestError(f"{step.script} ended before its step reached a steady state: {how}.", fix)
