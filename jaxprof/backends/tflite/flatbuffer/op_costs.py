"""An op's FLOPs and bytes from its shapes, by the conventions in docs/method.md."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from jaxprof.backends.tflite.flatbuffer.model_file import Graph

Shapes = Callable[[int], list[int]]


def _kinds(names: str, in_stablehlo: str = "") -> frozenset[str]:
    return frozenset([*names.split(), *(f"STABLEHLO_{name}" for name in in_stablehlo.split())])


MOVES = _kinds(
    """
    ASSIGN_VARIABLE BATCH_TO_SPACE_ND BITCAST BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST
    CONCAT_EMBEDDINGS CONCATENATION DENSIFY DEPTH_TO_SPACE DEQUANTIZE DILATE DYNAMIC_UPDATE_SLICE
    EMBEDDING_LOOKUP EXPAND_DIMS FILL GATHER GATHER_ND HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT
    HASHTABLE_LOOKUP HASHTABLE_SIZE IMAG MATRIX_DIAG MATRIX_SET_DIAG MIRROR_PAD ONE_HOT PACK PAD
    PADV2 QUANTIZE RANGE RANK READ_VARIABLE REAL RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE
    REVERSE_V2 SELECT SELECT_V2 SHAPE SKIP_GRAM SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH
    SPARSE_TO_DENSE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK VAR_HANDLE WHERE
    ZEROS_LIKE
    """,
    """
    BROADCAST_IN_DIM CONCATENATE CONVERT DYNAMIC_SLICE DYNAMIC_UPDATE_SLICE GATHER IOTA PAD RESHAPE
    SELECT SLICE TRANSPOSE
    """,
)
_LOGIC = _kinds(
    "BITWISE_XOR LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY RIGHT_SHIFT",
    "AND OR SHIFT_LEFT",
)
_ELEMENTWISE = _kinds(
    """
    ABS ADD ATAN2 CEIL COS CUMSUM DIV EQUAL EXP FLOOR FLOOR_MOD GREATER GREATER_EQUAL LESS
    LESS_EQUAL LOG LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE SUB TANH
    """,
    """
    ABS ADD CBRT CLAMP COMPARE COSINE DIVIDE EXPONENTIAL FLOOR LOG LOGISTIC MAXIMUM MINIMUM MULTIPLY
    NEGATE POWER REMAINDER RSQRT SUBTRACT TANH
    """,
)
# For each output, the elementwise steps of its usual formula.
_STEPS = {
    **dict.fromkeys(_ELEMENTWISE, 1),
    **dict.fromkeys(("ELU", "FLOOR_DIV", "LEAKY_RELU", "PRELU", "SQUARED_DIFFERENCE"), 2),
    "L2_NORMALIZATION": 3,  # a square, a sum and a division
    **dict.fromkeys(("COMPLEX_ABS", "FAKE_QUANT", "HARD_SWISH"), 4),
    **dict.fromkeys(("LOG_SOFTMAX", "SOFTMAX"), 5),  # maximum, subtract, exp, sum, divide
    "GELU": 8,
    "RESIZE_BILINEAR": 8,  # a multiply-add for each of four neighbours
}
_REDUCTIONS = _kinds(
    """
    ARG_MAX ARG_MIN MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SEGMENT_SUM SUM UNSORTED_SEGMENT_MAX
    UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM
    """,
    "REDUCE",
)
_RECURRENT = _kinds(
    """
    BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF
    UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN
    """
)
# The ops whose FLOPs are unknown.
UNKNOWN = _kinds(
    """
    BUCKETIZE CALL CUSTOM DELEGATE IF LSH_PROJECTION MULTINOMIAL NON_MAX_SUPPRESSION_V4
    NON_MAX_SUPPRESSION_V5 RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RFFT2D TOPK_V2 UNIQUE WHILE
    """,
    "CASE COMPOSITE CUSTOM_CALL RNG_BIT_GENERATOR SORT WHILE",
)


def flops(graph: Graph, op: int, shape: Shapes) -> int | None:
    kind, operator = graph.kind(op), graph.subgraph.operators[op]
    if kind in MOVES or kind in _LOGIC:
        return 0
    try:
        reads, outputs = list(map(shape, graph.reads(op))), math.prod(shape(graph.writes(op)[0]))
        if kind in _RECURRENT:  # Each step multiplies by each of its matrices once.
            matrices = [shape(t) for t in graph.reads(op)[1:] if graph.data(t) is not None]
            weights = sum(math.prod(each) for each in matrices if len(each) == 2)
            return 2 * math.prod(reads[0][:-1]) * weights or None
        if kind == "REDUCE_WINDOW":
            window = graph.data(graph.reads(op)[2]).view("<i8")
            return outputs * math.prod(window.tolist())
        count = _count(kind, operator.builtinOptions or operator.builtinOptions2, reads, outputs)
    except (IndexError, AttributeError, TypeError, ValueError, ZeroDivisionError):
        return None  # The op is malformed.
    return None if count is None else max(int(count), 0)


def _count(kind: str, options: Any, reads: list[list[int]], outputs: int) -> int | None:
    match kind:
        case "CONV_2D" | "FULLY_CONNECTED":
            return 2 * outputs * math.prod(reads[1][1:])
        case "DEPTHWISE_CONV_2D" | "CONV_3D":
            return 2 * outputs * math.prod(reads[1][:-1])
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE":
            return 2 * math.prod(reads[2][:-1]) * math.prod(reads[1])
        case "STABLEHLO_CONVOLUTION":
            channels: int = reads[1][options.kernelOutputFeatureDimension]
            return 2 * outputs * math.prod(reads[1]) // channels
        case "BATCH_MATMUL":
            return 2 * outputs * reads[0][-2 if options and options.adjX else -1]
        case "STABLEHLO_DOT_GENERAL":
            return (
                2 * outputs * math.prod(reads[0][int(i)] for i in options.lhsContractingDimensions)
            )
        case "AVERAGE_POOL_2D" | "MAX_POOL_2D" | "L2_POOL_2D":
            steps = 2 if kind == "L2_POOL_2D" else 1
            return outputs * int(options.filterHeight * options.filterWidth) * steps
        case "STABLEHLO_REDUCE_WINDOW":
            return outputs * math.prod(map(int, options.windowDimensions))
        case "LOCAL_RESPONSE_NORMALIZATION":  # a square, a window's sum, and four steps to scale
            return outputs * (2 * int(options.radius) + 6)
        case "ADD_N":
            return outputs * (len(reads) - 1)
        case "SCATTER_ND" | "STABLEHLO_SCATTER":
            return math.prod(reads[1 if kind == "SCATTER_ND" else 2])
        case "EMBEDDING_LOOKUP_SPARSE":
            return 2 * reads[0][0] * math.prod(reads[4][1:])
    if kind in _REDUCTIONS:
        return math.prod(reads[0])
    return outputs * _STEPS[kind] if kind in _STEPS else None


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
