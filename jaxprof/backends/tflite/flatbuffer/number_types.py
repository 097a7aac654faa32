"""How a file is quantised, read from the types of its tensors."""

import math
from collections import Counter

from jaxprof.backends.tflite.flatbuffer.cutting import reachable
from jaxprof.backends.tflite.flatbuffer.file_rows import running_ops
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, CONVERSIONS, Graph
from jaxprof.backends.tflite.flatbuffer.slices import stored_as, unpacked_weights

_LEAST_SHARE = 0.01  # of the values, for a type to be named


def describe_quantization(graph: Graph) -> str | None:
    """As in "int8 weights, float32 activations". None for a file that is float32 throughout."""
    weights: Counter[str] = Counter()
    activations: Counter[str] = Counter()
    inner = [Graph(graph.model, index) for index in sorted(reachable(graph, graph.ops))]
    for each in (graph, *inner):
        ops, unpackers = running_ops(each), unpacked_weights(each)
        read = {stored_as(each, t, unpackers) for op in ops for t in _matrices(each, op)}
        weights += _values_by_type(each, {t for t in read if each.data(t) is not None})
        computing = [op for op in ops if each.kind(op) not in CONVERSIONS]
        activations += _values_by_type(each, {t for op in computing for t in each.writes(op)})
    if {*weights, *activations} <= {"float32"}:
        return None
    parts = {"weights": weights, "activations": activations}
    return ", ".join(f"{_shares(counts)} {name}" for name, counts in parts.items() if counts)


def _matrices(graph: Graph, op: int) -> list[int]:
    """What the op reads, but for a bias or a scale, which has a type of its own."""
    reads = graph.reads(op)
    if graph.kind(op) in CONTRACTIONS:
        return reads[:2]
    return [t for t in reads if sum(length > 1 for length in graph.shape(t)) > 1]


def _values_by_type(graph: Graph, tensors: set[int]) -> Counter[str]:
    """Integers with no scale are indices, shapes and counts."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        details = graph.subgraph.tensors[tensor].quantization
        is_scaled = details is not None and (details.scale is not None or graph.scales(tensor))
        if "float" in graph.dtype(tensor) or (is_scaled and graph.dtype(tensor) != "int32"):
            counts[graph.dtype(tensor)] += max(math.prod(graph.shape(tensor)), 1)
    return counts


def _shares(counts: Counter[str]) -> str:
    shares = {name: count / counts.total() for name, count in counts.most_common()}
    named = {name: share for name, share in shares.items() if share >= _LEAST_SHARE}
    if len(named) == 1:
        return next(iter(named))
    return " and ".join(f"{share:.0%} {name}" for name, share in named.items())
