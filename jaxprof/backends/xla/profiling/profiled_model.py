"""Runs one compiled form of the model under the profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jaxprof.attribution.command_buffers import Legend, needs_legend
from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import HloProgram
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_one
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.profiling.profiled_calls import ProfiledCalls
from jaxprof.backends.xla.profiling.recorder import ProfilerError, recording
from jaxprof.backends.xla.timing.feed import Feed
from jaxprof.backends.xla.timing.stopwatch import Stopwatch, counts_page_faults
from jaxprof.errors import first_line
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Counts
from jaxprof.protos import HloModule
from jaxprof.results.resources import Peaks
from jaxprof.results.sampling import Sampling

WITHOUT_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}
# A command buffer's first call runs kernel by kernel, and its second records the graph.
_CALLS_TO_RECORD = 2
# A graph may run its kernels in another order each time, so a legend must fit several calls.
_LEGEND_TRIALS = 3
# Reading a trace takes time and memory for each event, so a long loop gets shorter turns.
_MOST_EVENTS_IN_A_TURN = 50_000


class ProfiledModel:
    def __init__(
        self,
        graph: LayerGraph,
        counts: Counts,
        job: CompileJob,
        compiled: Executable,
        feed: Feed,
        device: Device,
        sampling: Sampling,
    ) -> None:
        """Traces a first call, and finds what names each kernel. Raises ProfilerError."""
        self._feed, self._device = feed, device
        self.stopwatch = Stopwatch(
            compiled, sampling, counts_page_faults=counts_page_faults(device)
        )
        self.changed_settings: dict[str, str] = {}  # if another program is traced in its place
        self._legend: Legend | None = None
        self.stated_peaks: Peaks | None = None
        with as_profiler_error():
            if device.platform == "gpu":  # Even with --warmup 0.
                for _ in range(_CALLS_TO_RECORD):
                    Stopwatch(compiled, sampling).burst(feed, 1)
            (self.first_call,) = self._trace(compiled, 1)
            if needs_legend(self.first_call):
                compiled = self._see_into_command_buffers(job)
            labels = [each.label for each in device.members]
            self.calls = ProfiledCalls(graph, program_of(compiled.compiled), counts, labels)

    def turn(self, size: int, round_number: int) -> None:
        """Traces up to `size` calls. Raises ProfilerError."""
        stopwatch = replace(self.stopwatch, bursts=list(self.stopwatch.bursts))
        if self.changed_settings:  # Nothing else calls that program.
            stopwatch.warm_up(self._feed)
        longest = max(_MOST_EVENTS_IN_A_TURN // len(self.first_call), 1)
        with recording(self._device) as traced:
            stopwatch.burst(self._feed, min(size, longest), traced.mark)
        calls = traced.calls()
        if self._legend:
            calls = list(map(self._legend.named, calls))
        self.calls.add(round_number, calls, traced.trace.complaints)
        stopwatch.merge_bursts(round_number)
        self.stopwatch = stopwatch

    def _see_into_command_buffers(self, job: CompileJob) -> Executable:
        """Returns the program compiled without command buffers.

        That program's trace names the real program's kernels, or else is taken in their place.
        """
        options = {**job.options, **WITHOUT_COMMAND_BUFFERS}
        plain = compile_one(replace(job, options=options), self._device)
        Stopwatch(plain, self.stopwatch.sampling).warm_up(self._feed)
        (self.first_call,) = self._trace(plain, 1)
        legend = Legend(self.first_call)
        if all(map(legend.fits, self._trace(self.stopwatch.executable, _LEGEND_TRIALS))):
            self._legend = legend
        else:
            self.stopwatch = replace(self.stopwatch, executable=plain)
            self.changed_settings = WITHOUT_COMMAND_BUFFERS
        return plain

    def _trace(self, program: Executable, calls: int) -> list[list[KernelEvent]]:
        with recording(self._device) as traced:
            Stopwatch(program, self.stopwatch.sampling).burst(self._feed, calls, traced.mark)
        self.stated_peaks = next(iter(traced.trace.peaks.values()), None)
        return traced.calls()


@contextmanager
def as_profiler_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AttributeError) as error:
        raise ProfilerError(
            f"XLA did not give a program that can be traced: {first_line(error)}",
            "Pass --no-in-model, and please report this with JAX's version.",
        ) from error


def program_of(compiled: Any) -> HloProgram:
    """The optimised HLO of what `jax.jit(...).lower(...).compile()` returned."""
    module = compiled.runtime_executable().hlo_modules()[0]
    return HloProgram(HloModule.FromString(module.as_serialized_hlo_module_proto()))
