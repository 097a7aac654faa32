"""Quantises a converted model. It runs in the converter's process."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.ranges import Calibration
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# The name of every tensor in a subgraph that an op calls, such as the body of a reduction.
INNER = "(inner)"


def quantize(
    path: Path, graph: Graph, mode: str, calibration: Calibration | None, kept: Collection[int]
) -> bytes:
    """`graph` is that of the file, and the ops in `kept` stay float. Only int8 is calibrated."""
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer, recipe

    algorithms, kinds = algorithm_manager.AlgorithmName, qtyping.TFLOperationName
    recipes = {"int8": recipe.static_wi8_ai8, "dynamic": recipe.dynamic_wi8_afp32}
    recipes["int4"] = recipe.dynamic_wi4_afp32
    job = quantizer.Quantizer(path, recipes[mode]() if mode in recipes else None)
    if mode == "fp16":
        casting = algorithms.FLOAT_CASTING
        job.add_weight_only_config(".*", kinds.ALL_SUPPORTED, 16, algorithm_key=casting)

    def keep_float(scope: str, kind: Any = kinds.ALL_SUPPORTED) -> None:
        job.update_quantization_recipe(scope, kind, None, algorithms.NO_QUANTIZE)

    # The runtime's BATCH_MATMUL gives zeros for weights with a scale per channel. It also takes no
    # int8 on the left beside a float on the right.
    one_scale = qtyping.QuantGranularity.TENSORWISE
    for op in graph.ops:
        if graph.kind(op) != "BATCH_MATMUL":
            continue
        left, right = map(graph.is_stored, graph.reads(op))
        if mode == "int8" and (left or right):
            job.add_static_config(_scope_of(graph, op), kinds.BATCH_MATMUL, 8, 8, one_scale)
        elif left:
            keep_float(_scope_of(graph, op))
        elif mode == "dynamic" and right:
            job.add_dynamic_config(_scope_of(graph, op), kinds.BATCH_MATMUL, 8, one_scale)

    keep_float(f"^{re.escape(INNER)}:")
    for op in filter(graph.writes, {*kept, *(calibration.float_ops if calibration else ())}):
        keep_float(_scope_of(graph, op))
    ranges = None
    if calibration:
        # The quantiser takes all of the inputs for one op, and all of the outputs for another.
        ends = {kinds.INPUT: graph.subgraph.inputs, kinds.OUTPUT: graph.subgraph.outputs}
        for kind, tensors in ends.items():
            if not calibration.float_tensors.isdisjoint(tensors):
                keep_float(".*", kind)
        ranges = {
            graph.name(tensor): {
                "min": np.full([1] * len(graph.shape(tensor)), found.lowest, np.float32),
                "max": np.full([1] * len(graph.shape(tensor)), found.highest, np.float32),
            }
            for tensor, found in calibration.ranges.items()
        }
    done = job.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
    return bytes(done.quantized_model)


def _scope_of(graph: Graph, op: int) -> str:
    """The quantiser finds an op by its outputs' names."""
    return f"^{re.escape(graph.name(graph.writes(op)[0]))}(;|$)"
