"""Runs the compiled model under the profiler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxprof.attribution.hlo import Program
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.scoped import ScopedModel
from jaxprof.protos import HloModule
from jaxprof.xla.compiler import Executable, compile_pieces
from jaxprof.xla.devices import Device
from jaxprof.xla.in_model import InModel, TracedCalls
from jaxprof.xla.recorder import TracingError, recording
from jaxprof.xla.sampling import Sampling
from jaxprof.xla.stopwatch import Stopwatch

# A command buffer launches many kernels as one, and the trace then cannot tell them apart.
TRACING_OPTIONS = {"gpu": {"xla_gpu_enable_command_buffer": ""}}
# Reading a trace takes time and memory for each event, so a long loop gets shorter bursts.
_MOST_EVENTS_IN_A_BURST = 50_000


class TracedModel:
    def __init__(
        self, graph: LayerGraph, usual: Executable, device: Device, sampling: Sampling
    ) -> None:
        """`usual` is the graph's `ScopedModel`, compiled with JAX's own settings."""
        self._device = device
        self._options = TRACING_OPTIONS.get(device.platform, {})
        executable = usual
        if self._options:  # After the usual one, so that it finds the same autotuned kernels.
            model = {graph.whole: ScopedModel(graph)}
            compiled = compile_pieces([graph.whole], device, lambda _: None, model, self._options)
            executable = compiled[graph.whole]
        self.stopwatch = Stopwatch(executable, sampling)
        self._calls = TracedCalls(graph, program_of(executable.run))
        self._longest_burst = 0
        self.failure: TracingError | None = None

    def round(self, arrays: Sequence[Any], size: int) -> None:
        if self.failure:
            return
        try:
            self._longest_burst = self._longest_burst or self._try_out(arrays)
            stopwatch = replace(self.stopwatch, bursts=list(self.stopwatch.bursts))
            stopwatch.warm_up(arrays)
            with recording(self._device) as traced:
                stopwatch.burst(arrays, min(size, self._longest_burst), traced.mark)
            self._calls.add_round(traced.calls(), traced.trace.complaints)
            self.stopwatch = stopwatch
        except TracingError as failure:
            self.failure = failure

    def result(self) -> InModel | None:
        if not self._calls.rounds:
            return None
        return self._calls.result(self.stopwatch.timing(), self._options)

    def _try_out(self, arrays: Sequence[Any]) -> int:
        """Starts the profiler for the first time, and returns how many calls one trace may hold."""
        stopwatch = replace(self.stopwatch, bursts=[])
        with recording(self._device) as traced:
            stopwatch.burst(arrays, 1, traced.mark)
        return max(_MOST_EVENTS_IN_A_BURST // len(traced.calls()[0]), 1)


def program_of(compiled: Any) -> Program:
    """The optimised HLO of what `jax.jit(...).lower(...).compile()` returned."""
    module = compiled.runtime_executable().hlo_modules()[0]
    return Program(HloModule.FromString(module.as_serialized_hlo_module_proto()))
