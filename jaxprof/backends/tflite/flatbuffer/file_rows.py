"""The rows of a .tflite file that has no JAX source: one for each op that runs in a call."""

import math
import re
from collections import Counter

from jaxprof.backends.tflite.flatbuffer import op_costs
from jaxprof.backends.tflite.flatbuffer.cutting import reachable
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph
from jaxprof.backends.tflite.flatbuffer.slices import stored_as, unpacked_weights
from jaxprof.results.profile import Row

# TensorFlow ends a name with its own op's name, which is no part of the layer's name.
_TENSORFLOW_OP = re.compile(
    r"(/(Conv2D|depthwise|MatMul|BiasAdd|ReadVariableOp|resource|FusedBatchNorm(V3)?|Relu6?"
    r"|AvgPool|MaxPool|Mean|Reshape|Softmax|Sigmoid|Pad)\d*)+$"
)
_SAME = 0  # in the schema's Padding


def running_ops(graph: Graph) -> list[int]:
    return sorted(set(graph.ops) - set(unpacked_weights(graph).values()))


def file_rows(graph: Graph, shape: op_costs.Shapes) -> list[Row]:
    unpackers, rows = unpacked_weights(graph), []
    occurrences: Counter[str] = Counter()
    counted: set[tuple[int, int]] = set()
    for index, op in enumerate(running_ops(graph)):
        reads, writes = [stored_as(graph, t, unpackers) for t in graph.reads(op)], graph.writes(op)
        inner = [Graph(graph.model, each) for each in reachable(graph, [op])]
        weights = _weights(graph, op, reads)
        for body in inner:
            for each in body.ops:
                weights |= _weights(body, each, body.reads(each))
        name = layer_name(graph.name(writes[0]) if writes else "") or graph.kind(op).lower()
        occurrences[name] += 1
        rows.append(
            Row(
                index,
                name if occurrences[name] == 1 else f"{name}#{occurrences[name]}",
                graph.kind(op).lower(),
                path=name.split("/"),
                occurrence=occurrences[name],
                input_shapes=[shape(t) for t in reads if not graph.is_stored(t)],
                output_shapes=[shape(t) for t in writes],
                compute_dtype=graph.main_dtype(writes or reads),
                params=sum(weights[key] for key in weights.keys() - counted),
                flops=op_costs.flops(graph, op, shape),
                bytes=op_costs.bytes_moved(graph, op, reads, writes, shape),
                mnk=_matrix_sizes(graph, op, shape),
                settings=_settings(graph, op, shape),
                weight_bytes=op_costs.size_of(graph, filter(graph.is_stored, reads), shape),
                output_bytes=op_costs.size_of(graph, writes, shape),
            )
        )
        counted.update(weights)
    return rows


def _weights(graph: Graph, op: int, reads: list[int]) -> dict[tuple[int, int], int]:
    """The sizes of the op's weights, by subgraph and tensor.

    Wide integers are shapes, axes and paddings, except for a quantised op's bias.
    """
    biases = reads[1:] if graph.kind(op) in CONTRACTIONS else []
    return {
        (graph.index, tensor): math.prod(graph.shape(tensor))
        for tensor in reads
        if graph.data(tensor) is not None
        and (tensor in biases or graph.dtype(tensor) not in ("int32", "int64", "bool"))
    }


def layer_name(tensor_name: str) -> str:
    """A fused op's name lists several layers, and some that only share a constant with it.

    The op's own layer is listed most often, or else last.
    """
    parts = [part.strip("/ ") for part in tensor_name.split(";") if part.strip("/ ")]
    # PyTorch's converter tells equal names apart by a number after the last semicolon.
    parts = [part for part in parts if not part.isdecimal()] or parts
    scopes = [re.sub(r":\d+$", "", _TENSORFLOW_OP.sub("", part)) for part in reversed(parts)]
    name = max(scopes, key=scopes.count, default="")
    # Names in brackets are jaxprof's own rows, and # counts a name's occurrences.
    return f"_{name}" if name.startswith("(") else name.replace("#", "_")


def _matrix_sizes(graph: Graph, op: int, shape: op_costs.Shapes) -> list[int] | None:
    """M, N and K of the op as a matmul, as a JAX layer's row has them."""
    kind = graph.kind(op)
    work = op_costs.flops(graph, op, shape) if kind in CONTRACTIONS else None
    if not work or not (columns := math.prod(shape(graph.writes(op)[0])[-1:])):
        return None
    outputs, weights = (math.prod(shape(t)) for t in (graph.writes(op)[0], graph.reads(op)[1]))
    depth = work // (2 * outputs) if kind == "BATCH_MATMUL" else weights // columns
    return [work // (2 * columns * depth), columns, depth] if depth else None


def _settings(graph: Graph, op: int, shape: op_costs.Shapes) -> dict[str, list[int]]:
    try:
        return _read_settings(graph, op, shape)
    except (IndexError, AttributeError, ValueError):  # The op is malformed.
        return {}


def _read_settings(graph: Graph, op: int, shape: op_costs.Shapes) -> dict[str, list[int]]:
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
    found["padding"] = [(each + 1) // 2 if options.padding == _SAME else 0 for each in needed]
    if "POOL" in kind:
        return found
    groups = channels if kind == "DEPTHWISE_CONV_2D" else 1
    return found | {"out_channels": shape(graph.writes(op)[0])[-1:], "groups": [groups]}
