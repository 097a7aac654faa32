"""Each layer's time in one long call, from the windows that were traced inside the call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.excerpts import Excerpts
from jaxprof.attribution.hlo import HloProgram
from jaxprof.attribution.slowdown import time_in
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.backends.xla.profiling.in_model import InModel, in_model_of
from jaxprof.backends.xla.profiling.loops import describe_loop, loop_in
from jaxprof.backends.xla.profiling.profiled_calls import KernelTimes, ProfiledCalls
from jaxprof.errors import RunError, first_few
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.scoped import outermost_loops
from jaxprof.job.tables.call_windows import CallExcerpt
from jaxprof.protos import XSpace
from jaxprof.results.profile import Excerpt, Loop, Notice
from jaxprof.results.timing import Timing

_NOTABLE_LOOP = 0.05
_FEWEST_ITERATIONS = 3  # A window's first and last iterations may be only parts.
_ONE_KERNEL = (
    "None of its kernels began and ended inside a trace window, as when XLA compiles a small loop "
    "to one kernel. `jaxprof layers --script` times its layers."
)


def windows_of(excerpt: CallExcerpt, program: HloProgram) -> list[list[KernelEvent]]:
    """The program's events in each window, on its first device. Raises RunError if it has none."""
    traces = [read_trace(XSpace.FromString(content)).events for content in excerpt.traces]
    events = (event for trace in traces for own in trace.values() for event in own)
    first = next((event for event in events if event.module == program.name), None)
    if first is None or (excerpt.has_only_fused_loops and not excerpt.is_whole):
        raise RunError(_ONE_KERNEL)
    return [
        [x for x in trace.get(first.device, []) if x.program_id == first.program_id]
        for trace in traces
    ]


def in_long_call(
    graph: LayerGraph,
    program: HloProgram,
    windows: Sequence[Sequence[KernelEvent]],
    excerpt: CallExcerpt,
    call_ms: float,
) -> InModel:
    """`call_ms` is for how long the call ran, whether or not it ended."""
    seen = Excerpts(windows, program)
    whole = seen.whole_call(call_ms, excerpt.has_ended)
    example = max(seen.joined, key=len)
    labels = [example[0][0].device]
    kernels = ProfiledCalls(graph, program, {}, labels).kernels_of_estimate(whole, example)
    found = in_model_of(graph, kernels, {}, labels, estimates={None, *whole.times})
    part = Excerpt(
        windows=len(seen.joined),
        share=min(seen.traced.launches.total() / whole.launches.total(), 1.0),
        stopped_after_ms=None if excerpt.has_ended else round(call_ms, 3),
    )
    return replace(
        found,
        tracing=replace(found.tracing, calls=None, timeline_is_cut=True, excerpt=part),
        loops=list(_loops(graph, kernels, seen, excerpt.is_whole)),
        warnings=list(_unseen_notices(kernels)),
    )


def _loops(
    graph: LayerGraph, kernels: KernelTimes, seen: Excerpts, is_whole: bool
) -> Iterator[Loop]:
    """A scan states its length. A while loop's is known only if one window holds the whole call."""
    for number, op in enumerate(outermost_loops(graph)):
        loop, sources = loop_in(op), kernels.loops.get(number, [])
        loop_ms = time_in(kernels.typical, sources)
        if not sources or loop_ms < _NOTABLE_LOOP * kernels.typical.total:
            continue
        runs = seen.iterations_seen(sources)
        iterations = loop.repeats if loop.primitive == "scan" else runs if is_whole else 0
        each_ms = None
        if iterations:
            each_ms = loop_ms / iterations
        elif runs >= _FEWEST_ITERATIONS:
            each_ms = time_in(seen.traced, sources) / runs
        each = Timing(median_ms=each_ms)
        yield Loop(describe_loop(loop), iterations or None, each, is_estimate=True)


def _unseen_notices(kernels: KernelTimes) -> Iterator[Notice]:
    if labels := tuple(dict.fromkeys(layer.label for layer in kernels.unknown)):
        yield Notice(
            "outside-windows",
            f"The trace windows missed some kernels of {first_few(labels)}, whose time is unknown.",
            "`jaxprof layers --script` times every layer.",
            layers=labels,
        )
