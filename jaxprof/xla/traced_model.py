"""Runs the compiled model under the profiler."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from jaxprof.attribution.hlo import Program
from jaxprof.errors import first_line
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.scoped import ScopedModel
from jaxprof.protos import HloModule
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Timing
from jaxprof.xla.compiler import Executable, compile_pieces
from jaxprof.xla.devices import Device
from jaxprof.xla.in_model import InModel, TracedCalls
from jaxprof.xla.recorder import Recording, TracingError, recording
from jaxprof.xla.stopwatch import Stopwatch, counts_page_faults, page_faults

# A command buffer launches many kernels as one, and the trace then cannot tell them apart.
TRACING_OPTIONS = {"gpu": {"xla_gpu_enable_command_buffer": ""}}
# A CPU's speed drifts within a second, so turns are short. But each trace takes about 10 ms to end.
_SHORTEST_TURN_S = 0.03
# Reading a trace takes time and memory for each event, so a long loop gets shorter turns.
_MOST_EVENTS_IN_A_TURN = 50_000
# The profiler's records of a call fit in this many fresh pages.
_SPARE_FAULTS = 128


class TracedModel:
    def __init__(
        self, graph: LayerGraph, usual: Executable, device: Device, sampling: Sampling
    ) -> None:
        """`usual` is the graph's `ScopedModel`, compiled with JAX's own settings."""
        self._device = device
        self._options = TRACING_OPTIONS.get(device.platform, {})
        self._faults: list[int] = []  # in each traced call
        self._longest_turn = 0
        self.failure: TracingError | None = None
        executable = usual
        try:
            if self._options:  # After the usual one, so that it finds the same autotuned kernels.
                model = {graph.whole: ScopedModel(graph)}
                again = compile_pieces([graph.whole], device, lambda _: None, model, self._options)
                executable = again[graph.whole]
            self._calls = TracedCalls(graph, program_of(executable.run))
        except (RuntimeError, ValueError, AttributeError) as error:
            self.failure = TracingError(
                f"XLA did not give a program that can be traced: {first_line(error)}",
                "Pass --no-in-model, and please report this with JAX's version.",
            )
        self._stopwatch = Stopwatch(executable, sampling, 1, counts_page_faults(device))

    def calls_in_a_turn(self, model_s: float, size: int) -> int:
        """Of a round's calls, how many to time untraced, and then traced, before changing over."""
        if self._device.platform != "cpu" or not model_s:
            return size
        return min(math.ceil(_SHORTEST_TURN_S / model_s), size)

    def turn(self, arrays: Sequence[Any], size: int, round_number: int) -> None:
        if self.failure:
            return
        try:
            self._longest_turn = self._longest_turn or self._try_out(arrays)
            stopwatch = replace(self._stopwatch, bursts=list(self._stopwatch.bursts))
            if self._options:  # Otherwise it is the executable that has just been timed.
                stopwatch.warm_up(arrays)
            faults: list[int] = []
            with recording(self._device) as traced:
                mark = partial(_counting_faults, traced, faults)
                stopwatch.burst(arrays, min(size, self._longest_turn), mark)
            self._calls.add(round_number, traced.calls(), traced.trace.complaints)
            stopwatch.merge_bursts(round_number)
            self._faults += faults
            self._stopwatch = stopwatch
        except TracingError as failure:
            self.failure = failure

    def result(self, untraced: Timing) -> InModel | None:
        if not self._faults:
            return None
        disturbed = (
            disturbed_calls(self._faults, untraced) if self._stopwatch.counts_page_faults else ()
        )
        return self._calls.result(self._stopwatch.timing(), self._options, disturbed)

    def _try_out(self, arrays: Sequence[Any]) -> int:
        """Starts the profiler for the first time, and returns how many calls one trace may hold."""
        stopwatch = replace(self._stopwatch, bursts=[])
        with recording(self._device) as traced:
            stopwatch.burst(arrays, 1, traced.mark)
        return max(_MOST_EVENTS_IN_A_TURN // len(traced.calls()[0]), 1)


@contextmanager
def _counting_faults(traced: Recording, faults: list[int]) -> Iterator[None]:
    before = page_faults()
    with traced.mark():
        yield
    faults.append(page_faults() - before)


def disturbed_calls(faults: Sequence[int], untraced: Timing) -> set[int]:
    """The traced calls that had to get fresh memory from the system, when untraced ones do not.

    The profiler's own allocations break up the heap. A kernel whose scratch memory then no longer
    fits can take three times as long, which is the profiler's doing and not the layer's.
    """
    usual = median((burst.page_faults or 0) / len(burst.samples_ms) for burst in untraced.bursts)
    fewest = sorted(faults)[len(faults) // 4]  # A quarter of the calls always remain.
    return {call for call, count in enumerate(faults) if count > max(usual, fewest) + _SPARE_FAULTS}


def program_of(compiled: Any) -> Program:
    """The optimised HLO of what `jax.jit(...).lower(...).compile()` returned."""
    module = compiled.runtime_executable().hlo_modules()[0]
    return Program(HloModule.FromString(module.as_serialized_hlo_module_proto()))
