"""The rows of a .tflite file that has no JAX source: one for each op that runs in a call."""

import math
import re
from collections import Counter

from jaxprof.backends.tflite.flatbuffer import op_bytes, op_flops, op_settings
from jaxprof.backends.tflite.flatbuffer.cutting import reachable
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph
from jaxprof.backends.tflite.flatbuffer.slices import stored_as, unpacked_weights
from jaxprof.results.profile import Row

# TensorFlow ends a name with its own op's, which is no part of the layer's.
_TENSORFLOW_OP = re.compile(
    r"(/(Conv2D|depthwise|MatMul|BiasAdd|ReadVariableOp|resource|FusedBatchNorm(V3)?|Relu6?"
    r"|AvgPool|MaxPool|Mean|Reshape|Softmax|Sigmoid|Pad)\d*)+$"
)


def running_ops(graph: Graph) -> list[int]:
    return sorted(set(graph.ops) - set(unpacked_weights(graph).values()))


def file_rows(graph: Graph, shape: op_flops.Shapes) -> list[Row]:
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
                flops=op_flops.flops(graph, op, shape),
                bytes=op_bytes.bytes_moved(graph, op, reads, writes, shape),
                mnk=op_settings.matrix_sizes(graph, op, shape),
                settings=op_settings.settings_of(graph, op, shape),
                weight_bytes=op_bytes.size_of(graph, filter(graph.is_stored, reads), shape),
                output_bytes=op_bytes.size_of(graph, writes, shape),
            )
        )
        counted.update(weights)
    return rows


def _weights(graph: Graph, op: int, reads: list[int]) -> dict[tuple[int, int], int]:
    """Their sizes. Wide integers are shapes, axes and paddings, except a quantised op's bias."""
    biases = reads[1:] if graph.kind(op) in CONTRACTIONS else []
    return {
        (graph.index, tensor): math.prod(graph.shape(tensor))
        for tensor in reads
        if graph.data(tensor) is not None
        and (tensor in biases or graph.dtype(tensor) not in ("int32", "int64", "bool"))
    }


def layer_name(tensor_name: str) -> str:
    """A fused op's name lists several layers, and some that only share a constant with it.

    Its own is listed most often, or else last.
    """
    parts = [part.strip("/ ") for part in tensor_name.split(";") if part.strip("/ ")]
    # PyTorch's converter tells equal names apart by a number after the last semicolon.
    parts = [part for part in parts if not part.isdecimal()] or parts
    scopes = [re.sub(r":\d+$", "", _TENSORFLOW_OP.sub("", part)) for part in reversed(parts)]
    name = max(scopes, key=scopes.count, default="")
    # Names in brackets are jaxprof's own rows, and # counts a name's occurrences.
    return f"_{name}" if name.startswith("(") else name.replace("#", "_")
