"""Runs the compiled model under the profiler."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from jaxprof.attribution.command_buffers import Legend, is_command_buffer
from jaxprof.attribution.events import Event
from jaxprof.attribution.hlo import Program
from jaxprof.backends.xla.compiler import Executable, compile_pieces
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.in_model import InModel, ProfiledCalls
from jaxprof.backends.xla.recorder import ProfilerError, Recording, recording
from jaxprof.backends.xla.stopwatch import Stopwatch, counts_page_faults, page_faults
from jaxprof.errors import first_line
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.scoped import ScopedModel
from jaxprof.protos import HloModule
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Timing

WITHOUT_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": ""}
# A graph may run its kernels in another order each time, so a legend must fit several calls.
_LEGEND_TRIALS = 3
# A CPU's speed drifts within a second, so turns are short. But each trace takes some ms to end.
_SHORTEST_TURN_S = 0.03
# Reading a trace takes time and memory for each event, so a long loop gets shorter turns.
_MOST_EVENTS_IN_A_TURN = 50_000
# The profiler's records of a call fit in this many fresh pages.
_SPARE_FAULTS = 128


class ProfiledModel:
    def __init__(
        self, graph: LayerGraph, usual: Executable, device: Device, sampling: Sampling
    ) -> None:
        """`usual` is the graph's `ScopedModel`, compiled with JAX's own settings."""
        self._graph, self._device = graph, device
        self._options: dict[str, str] = {}  # of the traced program, if it is not the usual one
        self._legend: Legend | None = None
        self._longest_turn = 1
        self._faults: list[int] = []  # in each traced call
        self._stopwatch = Stopwatch(usual, sampling, 1, counts_page_faults(device))
        self.failure: ProfilerError | None = None

    def try_out(self, arrays: Sequence[Any]) -> None:
        """Starts the profiler for the first time, and finds what names each kernel."""
        named = self._stopwatch.executable
        try:
            (call,) = self._trace(named, arrays, 1)
            self._longest_turn = max(_MOST_EVENTS_IN_A_TURN // len(call), 1)
            if any(map(is_command_buffer, call)):
                named = self._see_into_command_buffers(arrays)
            self._calls = ProfiledCalls(self._graph, program_of(named.run))
        except ProfilerError as failure:
            self.failure = failure
        except (RuntimeError, ValueError, AttributeError) as error:
            self.failure = ProfilerError(
                f"XLA did not give a program that can be traced: {first_line(error)}",
                "Pass --no-in-model, and please report this with JAX's version.",
            )

    def calls_in_a_turn(self, model_s: float, size: int) -> int:
        """Of a round's calls, how many to time untraced, and then traced, before changing over."""
        if self._device.platform != "cpu" or not model_s:
            return size
        return min(math.ceil(_SHORTEST_TURN_S / model_s), size)

    def turn(self, arrays: Sequence[Any], size: int, round_number: int) -> None:
        if self.failure:
            return
        try:
            stopwatch = replace(self._stopwatch, bursts=list(self._stopwatch.bursts))
            if self._options:  # Otherwise it is the executable that has just been timed.
                stopwatch.warm_up(arrays)
            faults: list[int] = []
            with recording(self._device) as traced:
                mark = partial(_counting_faults, traced, faults)
                stopwatch.burst(arrays, min(size, self._longest_turn), mark)
            calls = traced.calls()
            if self._legend:
                calls = list(map(self._legend.named, calls))
            self._calls.add(round_number, calls, traced.trace.complaints)
            stopwatch.merge_bursts(round_number)
            self._faults += faults
            self._stopwatch = stopwatch
        except ProfilerError as failure:
            self.failure = failure

    def result(self, untraced: Timing) -> InModel | None:
        if not self._faults:
            return None
        disturbed = (
            disturbed_calls(self._faults, untraced) if self._stopwatch.counts_page_faults else ()
        )
        return self._calls.result(self._stopwatch.timing(), self._options, disturbed)

    def _see_into_command_buffers(self, arrays: Sequence[Any]) -> Executable:
        """Returns the program without them. It is traced itself only if it cannot be a legend."""
        whole, options = self._graph.whole, WITHOUT_COMMAND_BUFFERS
        model = {whole: ScopedModel(self._graph)}
        plain = compile_pieces([whole], self._device, lambda _: None, model, options)[whole]
        Stopwatch(plain, self._stopwatch.sampling).warm_up(arrays)
        legend = Legend(self._trace(plain, arrays, 1)[0])
        if all(map(legend.fits, self._trace(self._stopwatch.executable, arrays, _LEGEND_TRIALS))):
            self._legend = legend
        else:
            self._stopwatch, self._options = replace(self._stopwatch, executable=plain), options
        return plain

    def _trace(self, program: Executable, arrays: Sequence[Any], calls: int) -> list[list[Event]]:
        with recording(self._device) as traced:
            Stopwatch(program, self._stopwatch.sampling).burst(arrays, calls, traced.mark)
        return traced.calls()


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
