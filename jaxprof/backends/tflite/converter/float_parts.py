"""What a quantised model still computes or stores in float32, by layer."""

import math
from collections import Counter
from dataclasses import dataclass

from jaxprof.backends.tflite.converter.conversion import Conversion
from jaxprof.backends.tflite.flatbuffer.model_file import CONVERSIONS, Graph
from jaxprof.results.profile import LAYOUT_ROW, Case


@dataclass(frozen=True)
class FloatParts:
    ops: dict[str, list[str]]  # their kinds; only for int8, since the other modes compute in float
    weight_bytes: dict[str, int]  # the largest first


def float_parts(case: Case, graph: Graph, conversion: Conversion) -> FloatParts:
    ops: dict[str, list[str]] = {}
    weight_bytes: Counter[str] = Counter()
    counted: set[int] = set()
    for op, layer in enumerate(conversion.op_layers if case.quantize else ()):
        name, kind = LAYOUT_ROW if layer is None else case.rows[layer].layer, graph.kind(op)
        floats = {t for t in graph.reads(op) + graph.writes(op) if graph.dtype(t) == "float32"}
        if case.quantize == "int8" and floats and kind not in (*CONVERSIONS, *ops.get(name, ())):
            ops.setdefault(name, []).append(kind)
        for tensor in floats - counted:
            if graph.data(tensor) is not None and not _is_bias_or_scale(graph, op, tensor):
                weight_bytes[name] += graph.data(tensor).size
                counted.add(tensor)
    return FloatParts(ops, dict(weight_bytes.most_common()))


def _is_bias_or_scale(graph: Graph, op: int, tensor: int) -> bool:
    """These have at most a value for each channel, and are float in any model with float values."""
    lengths = [length for result in graph.writes(op) for length in graph.shape(result)]
    return math.prod(graph.shape(tensor)) <= max(lengths, default=1)
