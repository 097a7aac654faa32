"""A sustained run of the whole model, and its layers' times straight after it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax

from jaxprof.agent_code import pacing
from jaxprof.analysis.hot_layers import aftermath, sampling_when_hot
from jaxprof.backends.protocol import CutShort, Progress
from jaxprof.backends.sustained import BinnedTimes, Interim, SustainedLog, Window
from jaxprof.backends.xla.cases import measured_case
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_one
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.memory.peak_memory import COMPILE_ERRORS
from jaxprof.backends.xla.timing.feed import Feed
from jaxprof.backends.xla.timing.rounds import load_arrays, measure
from jaxprof.backends.xla.timing.sensors import TakeReadings, reading_sensors
from jaxprof.backends.xla.timing.stopwatch import Stopwatch
from jaxprof.errors import JaxprofError, RunError, first_line
from jaxprof.graph.scoped import ScopedModel
from jaxprof.results.profile import Case
from jaxprof.results.sampling import Sampling, Schedule
from jaxprof.sources.tracing.tracer import TracedModel

# Drawing the progress bar takes some ms, so it needs this long before the next call is due.
_DRAWING_S = 0.01


def with_sustained_run(
    case: Case,
    traced: TracedModel,
    device: Device,
    schedule: Schedule,
    sampling: Sampling,
    progress: Progress,
    tell: Callable[[Interim], None],
) -> Case:
    """Raises CutShort, with the case and all that the run has, if it ends early."""
    graph, log = traced.graph, SustainedLog(schedule, device.platform.upper())
    hot_sampling = sampling_when_hot(case, sampling)
    try:
        tell(Interim(case))
        with jax.default_device(device.jax_device):
            # The rounds' own program may have its long loops cut short.
            job = CompileJob(graph.whole, ScopedModel(graph), graph.compiler_options)
            run = _Run(compile_one(job, device), device, schedule, sampling, log, progress, tell)
            if not hot_sampling:
                given = load_arrays(traced.loaders(), device, progress)
                run.sustain(Feed([given[value] for value in graph.whole.inputs], graph.whole))
                return log.added_to(case)
        # All is compiled and loaded before the run, so the device has no time to cool after it.
        hot = measure(graph, traced.loaders(), device, hot_sampling, progress, first=run.sustain)
        if hot.interrupted:
            raise KeyboardInterrupt
        return log.added_to(case, aftermath(case, measured_case(traced, device, hot, {}, None)))
    except KeyboardInterrupt as interrupt:
        raise CutShort(log.added_to(case), interrupt) from None
    except (*COMPILE_ERRORS, JaxprofError) as error:
        cause = f"The sustained run failed on {device.label}: {first_line(error)}"
        failure = RunError(
            cause, "The measurements so far are kept. Check the device, and run it again."
        )
        raise CutShort(log.added_to(case), failure) from error


@dataclass(frozen=True)
class _Run:
    program: Executable
    device: Device
    schedule: Schedule
    sampling: Sampling
    log: SustainedLog
    progress: Progress
    tell: Callable[[Interim], None]

    def sustain(self, feed: Feed) -> None:
        schedule, log, run = self.schedule, self.log, self.program.run
        pacer = pacing.Pacer(schedule.rate, schedule.duration_s, schedule.window_s)
        outputs: list[Any] = []

        def call() -> None:
            outputs.extend(run(*feed.take()))
            for output in outputs:
                output.block_until_ready()
            if not outputs:
                jax.effects_barrier()

        def after_call() -> None:
            feed.give_back(outputs)
            outputs.clear()
            feed.take()  # Any copies are made here, and not in the call.

        def keep(sent: dict[str, Any], slack_s: float) -> None:
            times: dict[str, Any] = {
                name: BinnedTimes(**sent[name]) for name in ("calls", "responses")
            }
            window, readings = Window(**sent | times), take_readings(pacer.origin)
            log.add(window, readings)
            self.tell(Interim(window=window, readings=readings))
            if slack_s > _DRAWING_S:
                self.progress(*log.progress)

        self.progress(*log.progress)
        with ExitStack() as opened:
            take_readings = self._start_sensors(opened)
            Stopwatch(self.program, self.sampling).warm_up(feed)
            feed.take()
            pacer.run(call, keep, after_call)

    def _start_sensors(self, opened: ExitStack) -> TakeReadings:
        interval_s, reads_power = self.schedule.window_s, self.sampling.assumed_watts is None
        try:
            return opened.enter_context(reading_sensors(self.device, interval_s, reads_power))
        except OSError as error:
            self.log.no_sensors = str(error)
            return lambda origin: []
