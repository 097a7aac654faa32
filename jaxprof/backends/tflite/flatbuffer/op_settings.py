"""An op's sizes as a matmul, and its settings, as a JAX layer's row has them."""

import math

from jaxprof.backends.tflite.flatbuffer import op_flops
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph

_SAME = 0  # in the schema's Padding


def matrix_sizes(graph: Graph, op: int, shape: op_flops.Shapes) -> list[int] | None:
    kind = graph.kind(op)
    work = op_flops.flops(graph, op, shape) if kind in CONTRACTIONS else None
    if not work or not (columns := math.prod(shape(graph.writes(op)[0])[-1:])):
        return None
    outputs, weights = (math.prod(shape(t)) for t in (graph.writes(op)[0], graph.reads(op)[1]))
    depth = work // (2 * outputs) if kind == "BATCH_MATMUL" else weights // columns
    return [work // (2 * columns * depth), columns, depth] if depth else None


def settings_of(graph: Graph, op: int, shape: op_flops.Shapes) -> dict[str, list[int]]:
    try:
        return _settings(graph, op, shape)
    except (IndexError, AttributeError, ValueError):  # The op is malformed.
        return {}


def _settings(graph: Graph, op: int, shape: op_flops.Shapes) -> dict[str, list[int]]:
    kind, options = graph.kind(op), graph.subgraph.operators[op].builtinOptions
    reads = list(map(shape, graph.reads(op)))
    if kind == "FULLY_CONNECTED":
        bias = [int(len(reads) > 2)]
        return {"bias": bias, "in_features": [reads[1][1]], "out_features": [reads[1][0]]}
    if kind not in ("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"):
        return {}
    _, height, width, channels = reads[0]
    window = [options.filterHeight, options.filterWidth] if "POOL" in kind else reads[1][1:3]
    found = {
        "input": [channels, height, width],
        "kernel_size": [max(int(length), 0) for length in window],
        "stride": [max(int(options.strideH), 0), max(int(options.strideW), 0)],
    }
    sizes = zip(
        (height, width), shape(graph.writes(op)[0])[1:3], found["stride"], window, strict=True
    )
    needed = [
        max((after - 1) * stride + length - before, 0) for before, after, stride, length in sizes
    ]
    found["padding"] = [(each + 1) // 2 * (options.padding == _SAME) for each in needed]
    if "POOL" in kind:
        return found
    groups = channels if kind == "DEPTHWISE_CONV_2D" else 1
    return found | {"out_channels": shape(graph.writes(op)[0])[-1:], "groups": [groups]}
