"""Quantises a converted model. It runs in the converter's process."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.flatbuffer.model_file import Graph

SIGNATURE = "serving_default"
# Attention hides a score with this or less, beside values that are far smaller in size.
_MASK, _BESIDE_A_MASK = -1e9, 1e-3


def quantized(
    path: Path,
    graph: Graph,
    mode: str,
    examples: Sequence[Any],
    values_of: Callable[[int], Any],
    in_float: Collection[int],
) -> bytes:
    """`graph` is that of the file. `examples` holds a stack of batches for each input.

    `values_of` gives a tensor's values in a run of the float model. The ops `in_float` stay so.
    """
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer, recipe

    algorithms, kinds = algorithm_manager.AlgorithmName, qtyping.TFLOperationName
    recipes = {"int8": recipe.static_wi8_ai8, "dynamic": recipe.dynamic_wi8_afp32}
    recipes["int4"] = recipe.dynamic_wi4_afp32
    job = quantizer.Quantizer(path, recipes[mode]() if mode in recipes else None)
    if mode == "fp16":
        casting = algorithms.FLOAT_CASTING
        job.add_weight_only_config(".*", kinds.ALL_SUPPORTED, 16, algorithm_key=casting)
    # On a matmul's left, the runtime gives zeros for a scale per channel, and takes no int8 beside
    # a float on the right.
    for scope in _with_weights_on_the_left(graph):
        if mode == "int8":
            job.add_static_config(
                scope, kinds.BATCH_MATMUL, 8, 8, qtyping.QuantGranularity.TENSORWISE
            )
        elif mode != "fp16":
            job.update_quantization_recipe(scope, kinds.BATCH_MATMUL, None, algorithms.NO_QUANTIZE)
    for op in filter(graph.writes, graph.ops):
        tensors = graph.reads(op) + graph.writes(op) if mode == "int8" else []
        if op in in_float or any(_has_no_range(graph, t, values_of) for t in tensors):
            job.update_quantization_recipe(
                _pattern_for(graph, op), kinds.ALL_SUPPORTED, None, algorithms.NO_QUANTIZE
            )
    batches = [
        {f"input_{position}": np.asarray(array) for position, array in enumerate(arrays)}
        for arrays in zip(*examples, strict=True)
    ]
    ranges = job.calibrate({SIGNATURE: batches}) if job.need_calibration else None
    done = job.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
    return bytes(done.quantized_model)


def _has_no_range(graph: Graph, tensor: int, values_of: Callable[[int], Any]) -> bool:
    """The quantiser fails on an empty tensor. A mask's scale would round all else to zero."""
    if 0 in graph.shape(tensor):
        return True
    if graph.dtype(tensor) != "float32":
        return False
    values = values_of(tensor)
    lowest = float(values.min())
    return lowest <= _MASK and float(values.max()) < -lowest * _BESIDE_A_MASK


def _pattern_for(graph: Graph, op: int) -> str:
    """The quantiser finds an op by its outputs' names."""
    return f"^{re.escape(graph.name(graph.writes(op)[0]))}(;|$)"


def _with_weights_on_the_left(graph: Graph) -> list[str]:
    return [
        _pattern_for(graph, op)
        for op in graph.ops
        if graph.kind(op) == "BATCH_MATMUL" and graph.data(graph.reads(op)[0]) is not None
    ]
