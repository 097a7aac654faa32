"""Splits the time of a kernel that holds several heavy layers.

The shares come from a second program, which has optimization barriers ("fences") between them.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from jaxprof.attribution.credit import Credits, KernelCredit
from jaxprof.attribution.hlo import CONTAINERS, Instruction
from jaxprof.attribution.slowdown import fit_gaps_and_kernels
from jaxprof.attribution.tally import KernelSource
from jaxprof.backends.xla.compiling.compiler import CompileJob
from jaxprof.backends.xla.profiling.profiled_calls import KernelTimes
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.scoped import ScopedModel

_PASSES = "xla_disable_hlo_passes"
# CPU passes: the first removes barriers (jax 0.10), and the second makes a small loop one kernel.
_MERGING_PASSES = ("cse_barrier_expander", "small-while-loop-hoisting")


def layers_to_fence(kernels: KernelTimes) -> set[Layer]:
    return {
        layer for credit in _shared_kernels(kernels).values() for layer in _heavy_layers(credit)
    }


def job_with_fences(graph: LayerGraph, layers: Collection[Layer], platform: str) -> CompileJob:
    options = dict(graph.compiler_options)
    if platform == "cpu":
        options[_PASSES] = ",".join(filter(None, [options.get(_PASSES), *_MERGING_PASSES]))
    return CompileJob(graph.whole, ScopedModel(graph, fenced=layers), options)


def with_fenced_times(real: KernelTimes, fenced: KernelTimes) -> Credits[Layer]:
    """A kernel whose layers the fences did not part stays shared by FLOPs."""
    shared, credits = _shared_kernels(real), dict(real.credits)
    if any(map(_is_loop, shared)):  # A loop's parts are short, so tracing slows them.
        everything = [None, *fenced.typical.times]
        fenced = fenced.scaled(fit_gaps_and_kernels(fenced.typical, everything, real.typical.total))
    inside = _time_by_layer(fenced, {})
    inside.subtract(_time_by_layer(real, shared))
    work: Counter[Layer] = sum((Counter(credit.members) for credit in shared.values()), Counter())
    unparted = {layer for credit in fenced.credits.values() for layer in credit.shares}
    for source, credit in shared.items():
        own = {x: max(inside[x], 0) * credit.members[x] / (work[x] or 1) for x in credit.members}
        times = _times_by_host(source, credit, own)
        if all(layer in times and layer not in unparted for layer in credit.products):
            if _is_loop(source):  # Only a loop's proportions were measured.
                scale = real.typical.times.get(source, 0.0) / sum(times.values())
                times = {layer: scale * ms for layer, ms in times.items()}
            credits[source] = replace(credit, fenced_ms=times)
    return credits


def _times_by_host(
    source: KernelSource, credit: KernelCredit[Layer], own: Mapping[Layer, float]
) -> dict[Layer, float]:
    """A light layer's time joins a heavy layer's, except in a loop, where each runs by itself."""
    apart = [layer for layer in (own if _is_loop(source) else _heavy_layers(credit)) if own[layer]]
    times: Counter[Layer] = Counter()
    for member, host in credit.hosts([*credit.products, *apart]).items():
        times.update({host: own[member]})
    return dict(+times)


def _shared_kernels(kernels: KernelTimes) -> dict[KernelSource, KernelCredit[Layer]]:
    return {source: credit for source, credit in kernels.credits.items() if credit.shares}


def _is_loop(source: KernelSource) -> bool:
    return isinstance(source, Instruction) and source.opcode in CONTAINERS


def _heavy_layers(credit: KernelCredit[Layer]) -> list[Layer]:
    return [layer for layer in credit.members if any(op.is_heavy for op in layer.piece.ops)]


def _time_by_layer(kernels: KernelTimes, left_out: Credits[Layer]) -> Counter[Layer]:
    """Each layer's kernels, with the copies made for it, which a larger kernel makes itself."""
    times: Counter[Layer] = Counter()
    for source, credit in kernels.credits.items():
        owners = [credit.layer] if credit.layer else list(credit.serves)
        if source not in left_out and len(owners) == 1:
            times.update({owners[0]: kernels.typical.times.get(source, 0.0)})
    return times
