"""Each layer's time inside the compiled model: from traced calls, and from what corrects them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxprof.attribution.breakdown import Breakdown, InModelPart, break_down, timeline_of, timing_of
from jaxprof.attribution.devices import mesh_devices
from jaxprof.attribution.slowdown import Sources, time_in
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_one
from jaxprof.backends.xla.compiling.programs import Programs
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.profiling import tracing_overhead
from jaxprof.backends.xla.profiling.fenced import (
    job_with_fences,
    layers_to_fence,
    with_fenced_times,
)
from jaxprof.backends.xla.profiling.loops import describe_loop, loop_in
from jaxprof.backends.xla.profiling.profiled_calls import KernelTimes
from jaxprof.backends.xla.profiling.profiled_model import ProfiledModel, as_profiler_error
from jaxprof.backends.xla.profiling.recorder import ProfilerError
from jaxprof.backends.xla.profiling.whole_loops import as_whole_call, stretched
from jaxprof.backends.xla.timing.feed import Feed
from jaxprof.backends.xla.timing.stopwatch import Stopwatch
from jaxprof.backends.xla.timing.untraced import EmptyCall, LoopTimer, UntracedPace
from jaxprof.graph import cost
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Counts, Op, nested_ops
from jaxprof.graph.scoped import outermost_loops
from jaxprof.graph.shortening import Cuts
from jaxprof.results.communication import MeshDevice
from jaxprof.results.profile import CALL_ROW, IDLE_ROW, Excerpt, Loop, Notice, Tracing
from jaxprof.results.resources import Peaks
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Burst, Timing

# A CPU's speed drifts within a second, so turns are short. But each trace takes some ms to end.
_SHORTEST_TURN_S = 0.03
# Only proportions are taken from the fenced program, so it gets this part of the calls.
_FENCED_PART = 0.4


@dataclass(frozen=True)
class InModel:
    breakdown: Breakdown[Layer]  # with a part for every layer
    tracing: Tracing  # whose spans number the layers, then the bracketed rows
    loops: list[Loop]
    warnings: list[Notice]
    members: list[MeshDevice]  # if there are several devices; their spans are numbered likewise
    stated_peaks: Peaks | None
    stretch: float = 1.0  # how many times as long a whole call's kernels take as those traced


class InModelTimer:
    def __init__(
        self,
        graph: LayerGraph,
        feed: Feed,
        counts: Counts,
        cuts: Cuts,
        device: Device,
        sampling: Sampling,
    ) -> None:
        self._cuts, self._unknown_conds = cuts, cuts.unknown_conds()
        self._graph, self._feed, self._counts = graph, feed, counts
        self._device, self._sampling = device, sampling
        self._real: ProfiledModel | None = None
        self._fenced: ProfiledModel | None = None
        self._loops: dict[int, LoopTimer] = {}
        self._pace: UntracedPace | None = None
        self._warnings: list[Notice] = []
        self.failure: ProfilerError | None = None

    def prepare(self, programs: Programs, untraced: Stopwatch, model_s: float) -> None:
        """Traces a first call, and compiles whatever else the trace shows to be needed."""
        graph, device, sampling = self._graph, self._device, self._sampling
        self._empty_call = EmptyCall(programs.empty, untraced, self._feed.given, device)
        try:
            real = self._profile(programs.job, programs.model)
            first = _no_slower_than(real.calls.kernels_of(real.first_call), 1000 * model_s)
            loops = outermost_loops(graph)
            with as_profiler_error():
                self._loops = {
                    number: LoopTimer(graph, loops[number], self._feed.given, device, sampling)
                    for number in tracing_overhead.short_loops(first)
                    if device.platform == "cpu"
                }
        except ProfilerError as failure:
            self.failure = failure
            return
        self._real = real
        if device.platform == "cpu" and tracing_overhead.has_short_kernels(first, self._loops):
            self._pace = UntracedPace(programs.model)
        if layers := layers_to_fence(first):
            parted = job_with_fences(graph, layers, device.platform)
            try:
                with as_profiler_error():
                    program = compile_one(parted, device)
                self._fenced = self._profile(parted, program)
            except ProfilerError as failure:
                self._drop_fences(failure)

    def _profile(self, job: CompileJob, compiled: Executable) -> ProfiledModel:
        graph, device, sampling = self._graph, self._device, self._sampling
        return ProfiledModel(graph, self._counts, job, compiled, self._feed, device, sampling)

    @property
    def paired_calls(self) -> list[Burst]:
        """The traced calls, if their kernels share the speed of the host's untraced calls."""
        is_one_cpu = self._device.platform == "cpu" and not self._device.shardings
        is_plain = is_one_cpu and not (self._cuts.loops or self.failure)
        return self._real.stopwatch.bursts if self._real and is_plain else []

    def calls_in_a_turn(self, model_s: float, size: int) -> int:
        """How many of a round's calls to time untraced, and then traced, before changing over."""
        if self._device.platform != "cpu" or not model_s:
            return size
        return min(math.ceil(_SHORTEST_TURN_S / model_s), size)

    def turn(self, size: int, round_number: int) -> None:
        """Times empty calls, then traced calls. It must come straight after untraced calls."""
        if self.failure or not self._real:
            return
        self._empty_call.turn(size, round_number)
        if self._pace:
            self._pace.turn(self._feed)
        for loop in self._loops.values():
            loop.turn(size)
        try:
            self._real.turn(size, round_number)
        except ProfilerError as failure:
            self.failure = failure

    def end_round(self, size: int, round_number: int) -> None:
        if self._fenced and not self.failure:
            try:
                self._fenced.turn(math.ceil(_FENCED_PART * size), round_number)
            except ProfilerError as failure:
                self._drop_fences(failure)

    def _drop_fences(self, failure: ProfilerError) -> None:
        message = (
            "The model failed with barriers between its fused layers, so shared kernels are "
            f"split by FLOPs. {failure.cause}"
        )
        self._warnings.append(
            Notice("no-fences", message, "Use the Alone column for those layers.")
        )
        self._fenced = None

    def result(self) -> InModel | None:
        if not (self._real and len(self._real.calls)):
            return None
        corrected = self._correct_overhead(self._real.calls.kernels())
        kernels = corrected.kernels
        if self._fenced and len(self._fenced.calls):
            fenced = self._fenced.calls.kernels()
            if fenced.is_complete:
                kernels = replace(kernels, credits=with_fenced_times(kernels, fenced))
        short, excerpt = kernels.typical, None
        if cuts := self._cuts.loops:
            kernels, scaled = as_whole_call(kernels, self._real.calls.program, self._cuts)
            corrected.kernels = kernels
            corrected.estimates.update(scaled)
            ops = self._graph.whole.ops
            excerpt = Excerpt(0, self._cuts.size(ops, is_short=True) / self._cuts.size(ops))
        stretch = kernels.typical.total / short.total if cuts and short.total else 1.0
        labels = [each.label for each in self._device.members]
        call = self._empty_call.stopwatch.timing()
        dispatch = InModelPart(call.median_ms, Timing.of(call.bursts))
        found = in_model_of(self._graph, kernels, self._counts, labels, corrected.estimates)
        found.breakdown.layers.update(
            dict.fromkeys(self._cuts.unknown_layers(self._graph), InModelPart())
        )
        if self._unknown_conds:  # The branches have copies and gaps too.
            found.breakdown.brackets.update(dict.fromkeys(found.breakdown.brackets, InModelPart()))
        found.breakdown.brackets[CALL_ROW] = dispatch
        traced = self._real.stopwatch.timing()
        if self._unknown_conds:
            traced = Timing()
        elif cuts:
            traced = stretched(traced, call.median_ms or 0, stretch)
        tracing = replace(
            found.tracing,
            whole_model=traced,
            excerpt=excerpt,
            is_complete=found.tracing.is_complete and not self._unknown_conds,
            timeline_is_cut=found.tracing.timeline_is_cut or bool(cuts),
            changed_settings=dict(self._real.changed_settings),
            slowdown=corrected.traced_ms / corrected.untraced_ms if corrected.untraced_ms else None,
            untraced_error_ms=stretch * corrected.error_ms,
            is_paired=bool(self.paired_calls) and not corrected.estimates,
        )
        loops = [
            self._loop(op, number, corrected)
            for number, op in enumerate(outermost_loops(self._graph))
            # A rule's own loop is not counted.
            if (op.primitive == "while" and op.branches) or loop_in(op) in self._cuts.loops
        ]
        return replace(
            found,
            tracing=tracing,
            loops=loops,
            warnings=[*found.warnings, *self._warnings],
            stated_peaks=self._real.stated_peaks,
            stretch=stretch,
        )

    def _correct_overhead(self, kernels: KernelTimes) -> tracing_overhead.Corrected:
        if not kernels.is_complete:
            return tracing_overhead.Corrected(kernels)
        # A TPU runs a whole program from one launch, so tracing does not widen its gaps.
        if self._device.platform == "gpu":
            return tracing_overhead.correct_on_gpu(kernels, self._empty_call.launching())
        loops = {number: loop.timing() for number, loop in self._loops.items()}
        return tracing_overhead.correct_on_cpu(kernels, loops, self._pace)

    def _loop(self, op: Op, number: int, corrected: tracing_overhead.Corrected) -> Loop:
        kernels, op = corrected.kernels, loop_in(op)
        if op.primitive == "scan":
            loop = Loop(describe_loop(op), iterations := op.repeats)
        else:
            iterations = self._counts[op.branches[1]]
            loop = Loop(
                self._graph.layer_of(op).label, iterations if self._cuts.are_counts_exact else None
            )
        if any(each in self._unknown_conds for each in nested_ops([op])):
            return loop
        if not (iterations and kernels.is_complete and (sources := kernels.loops.get(number))):
            return loop
        each = timing_of(kernels.bursts, lambda call: time_in(call, sources) / iterations)
        return replace(loop, each=each, is_estimate=not corrected.estimates.isdisjoint(sources))


def _no_slower_than(call: KernelTimes, model_ms: float) -> KernelTimes:
    """Scales a call down to the model's untraced time.

    One delay in the first traced call would make its short kernels pass for long ones.
    """
    factor = min(model_ms / call.typical.total, 1.0) if call.typical.total else 1.0
    return call.scaled(dict.fromkeys([None, *call.typical.times], factor))


def in_model_of(
    graph: LayerGraph,
    kernels: KernelTimes,
    counts: Counts,
    devices: Sequence[str],
    estimates: Sources = (),
) -> InModel:
    """All that traced calls show without corrections. `devices` has the devices' labels."""
    breakdown = layer_parts(graph, kernels, counts, estimates)
    origin = min((event.start for event, _ in kernels.example), default=0)
    calls = [[pair for pair in kernels.example if pair[0].device == x] for x in devices]
    timelines = [timeline_of(call, kernels.credits, breakdown, origin) for call in calls]
    members = mesh_devices(devices, kernels.loads, [spans for spans, _ in timelines])
    tracing = Tracing(
        sum(map(len, kernels.bursts)),
        timeline=[] if members else timelines[0][0],
        timeline_is_cut=any(is_cut for _, is_cut in timelines),
        is_complete=kernels.is_complete,
    )
    return InModel(
        breakdown=breakdown,
        tracing=tracing,
        loops=[],
        warnings=kernels.warnings,
        members=members,
        stated_peaks=None,
    )


def layer_parts(
    graph: LayerGraph, kernels: KernelTimes, counts: Counts, estimates: Sources = ()
) -> Breakdown[Layer]:
    mesh = graph.shardings.axes if graph.shardings else None
    found = break_down(kernels.bursts, kernels.credits, lambda x: x.label, estimates, mesh)
    parts = {
        layer: found.layers.get(layer) or _part_without_kernel(layer, counts)
        for layer in graph.layers
    }
    parts |= dict.fromkeys(kernels.unknown, InModelPart())
    brackets = dict(found.brackets)
    if not kernels.is_complete:  # A lost kernel would pass for a gap.
        brackets[IDLE_ROW] = InModelPart()
    return Breakdown(parts, brackets)


def _part_without_kernel(layer: Layer, counts: Counts) -> InModelPart:
    """Zero for a layer with no arithmetic, such as a reshape. Otherwise the time is unknown."""
    calls = layer.total_calls(counts)
    if calls is not None and cost.flops(layer.piece.ops, calls, counts) == 0:
        return InModelPart(0.0)
    return InModelPart()
