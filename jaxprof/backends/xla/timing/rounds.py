"""Measures a model in rounds, so that drift in the machine's speed reaches every figure alike."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxprof import turns
from jaxprof.backends.branch_counts import count_branches
from jaxprof.backends.protocol import Progress
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable
from jaxprof.backends.xla.compiling.programs import Programs
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.memory.memory_check import check_memory, peak_bytes
from jaxprof.backends.xla.numerics import LayerValues, OutputCheck, check_outputs
from jaxprof.backends.xla.profiling.in_model import InModel, InModelTimer
from jaxprof.backends.xla.profiling.loops import describe_loop
from jaxprof.backends.xla.profiling.whole_loops import stretched
from jaxprof.backends.xla.timing.alone import AloneTimer
from jaxprof.backends.xla.timing.energy import PowerReading, read_power
from jaxprof.backends.xla.timing.feed import Feed, place
from jaxprof.backends.xla.timing.stopwatch import Stopwatch, counts_page_faults, keep_freed_memory
from jaxprof.errors import first_few
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Counts, Value
from jaxprof.graph.shortening import (
    Cuts,
    choose_cuts,
    countable_conds,
    cutting,
    with_choices,
    with_whole_counts,
)
from jaxprof.graph.steering import Steering
from jaxprof.results.profile import CALL_ROW, Notice
from jaxprof.results.resources import Memory
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Timing

# A call below this is slower after a pause, in which threads fall asleep and clocks drop.
_SHORT_CALL_S = 0.1


@dataclass(frozen=True)
class Measurement:
    alone: dict[Layer, Timing]  # by the host's clock; empty if layers were not timed alone
    alone_on_device: dict[Layer, Timing] | None
    in_model: InModel | None
    whole_model: Timing
    dispatch_floor: Timing
    calibration: Timing
    outputs: OutputCheck | None
    values: LayerValues
    program: Executable
    memory: Memory | None
    temporaries: dict[Layer, int]
    power: PowerReading | None  # None unless power was asked for
    warnings: list[Notice]
    counts: Counts
    interrupted: bool


def measure(
    graph: LayerGraph,
    loaders: Mapping[Value, Callable[[], Any]],
    device: Device,
    sampling: Sampling,
    progress: Progress,
    keeps_values: bool = False,
    first: Callable[[Feed], None] | None = None,
) -> Measurement:
    """After Ctrl-C, returns what has been measured, unless that is nothing. Raises MemoryError.

    `first` is given the model's arrays once all is compiled, straight before the first round.
    """
    with jax.default_device(device.jax_device), ExitStack() as cut:
        rounds = _Rounds(graph, loaders, device, sampling, progress, keeps_values, cut)
        try:
            rounds.run(first)
        except KeyboardInterrupt:
            if not rounds.whole_model.bursts:
                raise
            return rounds.measurement(interrupted=True)
        return rounds.measurement(interrupted=False)


def load_arrays(
    loaders: Mapping[Value, Callable[[], Any]], device: Device, progress: Progress
) -> dict[Value, Any]:
    """Loads the largest array first, since each is in memory twice while it is copied."""
    given: dict[Value, Any] = {}
    for value in sorted(loaders, key=lambda value: -value.nbytes):
        progress("Loading weights", len(given) / len(loaders))
        given[value] = place(loaders[value](), value, device)
    return given


def _feed_of_ones(job: CompileJob, device: Device) -> Feed:
    device = device.without_mesh if job.is_local else device
    return Feed([place(np.ones(value.shape), value, device) for value in job.piece.inputs])


class _Rounds:
    def __init__(
        self,
        graph: LayerGraph,
        loaders: Mapping[Value, Callable[[], Any]],
        device: Device,
        sampling: Sampling,
        progress: Progress,
        keeps_values: bool,
        cut: ExitStack,
    ) -> None:
        """Long loops stay cut short until `cut` is closed."""
        self._sampling, self._progress, self._device = sampling, progress, device
        check_memory(graph, device, {}, sampling.alone)
        keep_freed_memory()

        self._cuts = self._choose_cuts(graph, Cuts())
        programs = self._compile(graph, cut)
        sizes = programs.memory()
        check_memory(graph, device, sizes, sampling.alone)
        self._memory, self._earlier_peak = programs.model.memory, peak_bytes(device)
        self._temporaries = {
            layer: sizes[layer.piece].temporaries for layer in graph.layers if layer.piece in sizes
        }

        given = load_arrays(loaders, device, progress)
        arrays = [given[value] for value in graph.whole.inputs]
        self._feed = Feed(arrays, graph.whole)
        self._counts: Counts = {}
        self._exact_counts: Counts = {}
        if programs.counter:
            self._count(graph, arrays, cut)
        else:
            self._cuts = with_choices(graph, self._cuts, {})
        programs, counts, cuts = self._programs, self._counts, self._cuts
        self._unknown = cuts.unknown_layers(graph)

        self.whole_model = Stopwatch(
            programs.model, sampling, counts_page_faults=counts_page_faults(device)
        )
        self._in_model, self._alone = None, None
        if sampling.in_model:
            self._in_model = InModelTimer(graph, self._feed, counts, cuts, device, sampling)
        if sampling.alone:
            self._alone = AloneTimer(graph, given, programs.steps, counts, cuts, device, sampling)
        self._probes = [
            (Stopwatch(program, sampling), _feed_of_ones(job, device))
            for job, program in programs.probes
        ]
        self._outputs: OutputCheck | None = None
        self._values = LayerValues(keeps_values)
        self._power: PowerReading | None = None
        self._model_s = 0.0
        self._start = time.perf_counter()

    def _choose_cuts(self, graph: LayerGraph, counted: Cuts) -> Cuts:
        """Only the kernels' times say how to scale a short call up to a whole one."""
        if not self._sampling.in_model:
            return counted
        return choose_cuts(graph, self._device.platform == "cpu", counted)

    def _count(self, graph: LayerGraph, arrays: list[Any], cut: ExitStack) -> None:
        """Counts the branches, and cuts the loops anew: only a run shows how long they are."""

        def run_counter() -> Counts:
            self._progress("Counting iterations", 0.0)
            programs = self._programs
            assert programs.counter
            return count_branches(graph, programs.counting, programs.counter.run, arrays)

        ops, counts = graph.whole.ops, run_counter()
        counted, whole = self._cuts.with_counts(ops, counts), counts
        if counted.loops:
            whole = self._count_conds(graph, arrays, cut)
            counted = with_whole_counts(graph, counted, whole)
        self._cuts = with_choices(graph, self._choose_cuts(graph, counted), whole)
        if self._cuts.loops != counted.loops or self._cuts.choices:
            self._compile(graph, cut)
        if self._cuts.choices:
            self._cuts = self._cuts.with_short_counts(ops, run_counter())
        if counted.loops and not self._cuts.loops:  # The first iterations misled, or the guess did.
            counts = whole = run_counter()
            self._cuts = self._cuts.with_counts(ops, counts)
        elif counted.loops:
            counts = {**self._cuts.whole_counts(ops), **whole}
        self._counts = counts
        self._exact_counts = counts if self._cuts.are_counts_exact else whole

    def _count_conds(self, graph: LayerGraph, arrays: list[Any], cut: ExitStack) -> Counts:
        """The counts in a whole call, of those conds for which they are cheap."""
        if not (conds := countable_conds(graph, self._device.platform == "cpu")):
            return {}
        steering = Steering(graph, conds)
        cut.close()
        with self._device.mesh_context():
            found = np.asarray(jax.jit(steering)(*arrays)).tolist()
        cut.enter_context(cutting(graph, self._cuts))
        return dict(zip(steering.branches, found, strict=True))

    def _compile(self, graph: LayerGraph, cut: ExitStack) -> Programs:
        cut.close()
        cut.enter_context(cutting(graph, self._cuts))
        on_progress = partial(self._progress, "Compiling")
        self._programs = Programs(graph, self._device, self._sampling.alone, on_progress)
        return self._programs

    def run(self, first: Callable[[Feed], None] | None) -> None:
        self._first = first
        while not turns.all_are_done(self._is_done()):
            if not self.whole_model.bursts:
                self._start = time.perf_counter()
            self._show_progress(len(self.whole_model.bursts))
            self._run_round(len(self.whole_model.bursts))
        if self._sampling.reads_power:
            turns.pass_on()
            whole = self.whole_model.executable
            self._power = read_power(self._device, whole, self._feed, self._alone, self._progress)

    def measurement(self, interrupted: bool) -> Measurement:
        floor, calibration = (probe.timing() for probe, _ in self._probes)
        whole_model = self.whole_model.timing()
        in_model = self._in_model.result() if self._in_model else None
        if self._cuts.loops and in_model and not self._cuts.unknown_conds():
            call_ms = in_model.breakdown.brackets[CALL_ROW].time_ms or 0.0
            whole_model = stretched(whole_model, call_ms, in_model.stretch)
        elif self._cuts.loops:
            whole_model = Timing()
        unknown = dict.fromkeys(self._unknown, Timing())
        on_device = self._alone.device_timings() if self._alone else None
        return Measurement(
            alone=self._alone.host_timings() | unknown if self._alone else {},
            alone_on_device=on_device | unknown if on_device else None,
            in_model=in_model,
            whole_model=whole_model,
            dispatch_floor=floor,
            calibration=calibration,
            outputs=self._outputs,
            values=self._values,
            program=self._programs.model,
            memory=self._memory,
            temporaries=self._temporaries,
            power=self._power,
            warnings=[*self._tracing_failures(in_model), *self._unknown_branches()],
            counts=self._exact_counts,
            interrupted=interrupted,
        )

    def _run_round(self, number: int) -> None:
        warm_s = self.whole_model.warm_up(self._feed)
        self._model_s = self._model_s or warm_s or 0.0
        if number == 0:
            self._after_first_calls()
            if self._first:
                self._first(self._feed)
                self.whole_model.warm_up(self._feed)
        size = self._sampling.burst_size(number, self._model_s)
        expected = self._time_whole_model(number, size)
        for probe, operands in self._probes:
            probe.warm_up(operands)
            probe.burst(operands, size)

        if self._alone:
            watch = self._values.watch if number == 0 else None
            chained = self._alone.run_round(size, partial(self._before_a_layer, number), watch)
            if not self._outputs:
                self._outputs = check_outputs(chained, expected)
        elif not self._outputs:  # The outputs have nothing to be compared with, but may hold NaN.
            self._outputs = replace(check_outputs(expected, expected), error=None)

    def _before_a_layer(self, number: int, done: float) -> None:
        self._show_progress(number + done)
        turns.pass_on()

    def _after_first_calls(self) -> None:
        if self._memory and (peak := peak_bytes(self._device)) != self._earlier_peak:
            self._memory = replace(self._memory, device_peak=peak)  # The counter cannot be reset.
        if self._in_model:
            start = time.perf_counter()
            self._in_model.prepare(self._programs, self.whole_model, self._model_s)
            self._start += time.perf_counter() - start  # Compiling is not sampling.
            if self._model_s < _SHORT_CALL_S:
                self.whole_model.warm_up(self._feed)

    def _time_whole_model(self, number: int, size: int) -> list[Any]:
        """Times untraced and traced calls in turn. Returns the outputs, if yet to be checked."""
        turn = self._in_model.calls_in_a_turn(self._model_s, size) if self._in_model else size
        outputs: list[Any] = []
        try:
            for done in range(0, size, turn):
                if turns.pass_on() and self._model_s < _SHORT_CALL_S:
                    self.whole_model.warm_up(self._feed)
                outputs = self.whole_model.burst(self._feed, min(turn, size - done))
                if self._outputs or done + turn < size:
                    outputs.clear()
                if self._in_model:
                    self._in_model.turn(min(turn, size - done), number)
        finally:
            self.whole_model.merge_bursts(number)
        if self._in_model:
            if self._in_model.failure and not self._alone and number == 0:
                raise self._in_model.failure
            self._in_model.end_round(size, number)
        if self._feed.donated and not self._outputs:
            return self._feed.first_outputs(self.whole_model.executable.run)
        return outputs

    def _show_progress(self, rounds: float) -> None:
        self._progress("Timing", self._sampling.progress(rounds, time.perf_counter() - self._start))

    def _is_done(self) -> bool:
        stopwatches = self._alone.stopwatches.values() if self._alone else ()
        layers = [stopwatch.bursts for stopwatch in stopwatches]
        seconds = time.perf_counter() - self._start
        traced = self._in_model.paired_calls if self._in_model else ()
        return self._sampling.is_done(seconds, self.whole_model.bursts, layers, traced)

    def _unknown_branches(self) -> list[Notice]:
        if not (conds := self._cuts.unknown_conds()):
            return []
        layers = tuple(dict.fromkeys(layer.label for layer in self._unknown))
        message = (
            f"The times of the whole model and of {first_few(layers)} are unknown: only the first "
            "iterations of a long loop were run, and later ones may take another branch of "
            f"{first_few(list(dict.fromkeys(map(describe_loop, conds))))}."
        )
        advice = (
            "On a CPU, `jaxprof run` traces inside the real call. --no-in-model times whole calls."
        )
        return [Notice("unknown-branches", message, advice, layers=layers)]

    def _tracing_failures(self, in_model: InModel | None) -> list[Notice]:
        notices = []
        if self._in_model and (failure := self._in_model.failure):
            loss = "Tracing stopped early." if in_model else "There are no in-model times."
            notices.append(Notice("no-trace", f"{loss} {failure.cause}", failure.fix))
        if self._alone and (failure := self._alone.device_clock_failure):
            message = "The Alone times use the host's clock, and include each launch and wait."
            notices.append(Notice("host-clock", f"{message} {failure.cause}", failure.fix))
        elif self._alone and (lost := self._alone.layers_without_device_time()):
            message = f"The Alone time of {first_few(lost)} is unknown: the trace lost its events."
            advice = "The profiler's buffers may be full: lower --runs."
            notices.append(Notice("lost-events-alone", message, advice, layers=tuple(lost)))
        return notices
