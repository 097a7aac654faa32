"""The bytes of tensors, and of what an op moves, by the conventions in docs/method.md."""

import math
import re
from collections.abc import Iterable

from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.op_flops import Shapes

# The position of the table among each lookup's operands.
_LOOKUPS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1, "SLICE": 0, "STRIDED_SLICE": 0}


def bytes_moved(
    graph: Graph, op: int, reads: Iterable[int], writes: Iterable[int], shape: Shapes
) -> int | None:
    """A table that `op` only looks up in counts as what is read."""
    elements = {tensor: math.prod(shape(tensor)) for tensor in (*reads, *writes)}
    position, operands = _LOOKUPS.get(graph.kind(op)), graph.reads(op)
    if position is not None and position < len(operands) and graph.writes(op):
        table, result = operands[position], graph.writes(op)[0]
        if table in elements:
            elements[table] = min(elements[table], math.prod(shape(result)))
    return _bytes_of(graph, elements)


def size_of(graph: Graph, tensors: Iterable[int], shape: Shapes) -> int | None:
    return _bytes_of(graph, {tensor: math.prod(shape(tensor)) for tensor in tensors})


def _bytes_of(graph: Graph, elements: dict[int, int]) -> int | None:
    """A handle is no data. A weight comes with the scales of the blocks that are counted."""
    elements = {t: count for t, count in elements.items() if graph.dtype(t) != "resource"}
    for tensor, count in list(elements.items()):
        for scale in filter(graph.is_stored, graph.scales(tensor)):
            whole = math.prod(graph.shape(tensor)) or 1
            elements[scale] = math.prod(graph.shape(scale)) * count // whole
    bits = [re.search(r"\d+|bool", graph.dtype(tensor)) for tensor in elements]
    sizes = [int(found[0].replace("bool", "8")) for found in bits if found]
    if len(sizes) < len(elements):
        return None
    return max(sum(n * size for n, size in zip(elements.values(), sizes, strict=True)) // 8, 0)
