"""An op's FLOPs and bytes from its shapes, by the conventions in docs/method.md."""

import math
import re
from collections.abc import Callable, Iterable

from jaxprof.backends.tflite.flatbuffer.model_file import Graph

Shapes = Callable[[int], list[int]]

MOVES = frozenset(
    """
    BATCH_TO_SPACE_ND BROADCAST_TO CAST CONCATENATION DENSIFY DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP EXPAND_DIMS FILL GATHER GATHER_ND MIRROR_PAD PACK PAD PADV2 QUANTIZE RESHAPE
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SHAPE SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH
    SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
    """.split()  # noqa: SIM905
)
_ELEMENTWISE = frozenset(
    """
    ABS ADD CEIL COS DIV EQUAL EXP FLOOR GREATER GREATER_EQUAL LESS LESS_EQUAL LOG LOGISTIC MAXIMUM
    MINIMUM MUL NEG NOT_EQUAL POW RELU RELU6 RELU_N1_TO_1 ROUND RSQRT SIN SQRT SQUARE SUB TANH
    """.split()  # noqa: SIM905
)
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX", "ARG_MIN")
_LOOKUPS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1, "SLICE": 0, "STRIDED_SLICE": 0}
# A maximum, a subtraction, an exponential, a sum and a division.
_SOFTMAX_FLOPS = 5


def flops(graph: Graph, op: int, shape: Shapes) -> int | None:
    try:
        return _flops(graph, op, shape)
    except (IndexError, AttributeError, ZeroDivisionError):  # The op is malformed.
        return None


def _flops(graph: Graph, op: int, shape: Shapes) -> int | None:
    kind, options = graph.kind(op), graph.subgraph.operators[op].builtinOptions
    if kind in MOVES:
        return 0
    reads, outputs = list(map(shape, graph.reads(op))), math.prod(shape(graph.writes(op)[0]))
    match kind:
        case "CONV_2D" | "FULLY_CONNECTED":
            return 2 * outputs * math.prod(reads[1][1:])
        case "DEPTHWISE_CONV_2D" | "CONV_3D":
            return 2 * outputs * math.prod(reads[1][:-1])
        case "TRANSPOSE_CONV":
            return 2 * math.prod(reads[2][:-1]) * math.prod(reads[1])
        case "BATCH_MATMUL":
            return 2 * outputs * reads[0][-2 if options and options.adjX else -1]
        case "AVERAGE_POOL_2D" | "MAX_POOL_2D":
            return int(outputs * options.filterHeight * options.filterWidth)
        case "SOFTMAX":
            return _SOFTMAX_FLOPS * outputs
    if kind in _REDUCTIONS:
        return math.prod(reads[0])
    return outputs if kind in _ELEMENTWISE else None


def bytes_moved(
    graph: Graph, op: int, reads: Iterable[int], writes: Iterable[int], shape: Shapes
) -> int | None:
    """A table that `op` only looks up in counts as what is read."""
    elements = {tensor: math.prod(shape(tensor)) for tensor in (*reads, *writes)}
    position = _LOOKUPS.get(graph.kind(op), len(graph.reads(op)))
    for table, result in zip(graph.reads(op)[position:], graph.writes(op)[:1], strict=False):
        if table in elements:
            elements[table] = min(elements[table], math.prod(shape(result)))
    return _bytes_of(graph, elements)


def size_of(graph: Graph, tensors: Iterable[int], shape: Shapes) -> int | None:
    return _bytes_of(graph, {tensor: math.prod(shape(tensor)) for tensor in tensors})


def _bytes_of(graph: Graph, elements: dict[int, int]) -> int | None:
    bits = [re.search(r"\d+|bool", graph.dtype(tensor)) for tensor in elements]
    sizes = [int(found[0].replace("bool", "8")) for found in bits if found]
    if len(sizes) < len(elements):
        return None
    return max(sum(n * size for n, size in zip(elements.values(), sizes, strict=True)) // 8, 0)
