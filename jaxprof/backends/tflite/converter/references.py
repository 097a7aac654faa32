"""JAX's own values, which a device compares its tensors with."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# They go to the board once. Past this many values in all, each tensor gives an even sample.
_MOST_VALUES = 32 * 2**20
_NEVER_SAMPLED = 2**16


def write_references(
    path: Path, graph: Graph, held: Mapping[int, tuple[int | None, Any]]
) -> list[dict[str, Any]]:
    """Takes each tensor's layer and values, and returns where they are in the file."""
    least_stride = math.ceil(sum(array.size for _, array in held.values()) / _MOST_VALUES)
    entries = []
    with path.open("wb") as file:
        for tensor, (layer, array) in held.items():
            stride = max(least_stride, 1) if array.size > _NEVER_SAMPLED else 1
            while math.gcd(stride, array.size) > 1:  # Or it would see only some channels.
                stride += 1
            values = np.ascontiguousarray(array.reshape(-1)[::stride], "<f4")
            scale, zero = graph.quantization(tensor) or (1.0, 0.0)
            place = {"offset": file.tell(), "size": values.nbytes, "shape": [values.size]}
            meaning = {"dtype": "<f4", "stride": stride, "scale": scale, "zero": zero}
            entries.append({"tensor": tensor, "layer": layer, **place, **meaning})
            file.write(values.data)
    return entries


def largest_error(
    graph: Graph, interpreter: Any, expected: Sequence[Any], measure: str = "most"
) -> float | None:
    """Of the outputs, by a measure of `deviation`. Infinite if they are wrongly not finite."""
    errors = []
    for tensor, array in zip(graph.subgraph.outputs, expected, strict=True):
        actual = np.asarray(interpreter.get_tensor(tensor))
        found = deviation.deviation(actual, array, *graph.quantization(tensor) or ())
        errors.append(found[measure] if found["finite"] else math.inf)
    return max((error for error in errors if error is not None), default=None)
