"""JAX's own values, which a device compares its tensors with."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.results.profile import most

# References go to the board once. Past this many values in all, each tensor gives an even sample.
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


class OutputErrors:
    """How far a model's outputs are from JAX's, over any number of calls."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._deviations = [deviation.Deviation() for _ in graph.subgraph.outputs]

    def add(self, interpreter: Any, expected: Sequence[Any]) -> None:
        outputs = self._graph.subgraph.outputs
        for tensor, array, total in zip(outputs, expected, self._deviations, strict=True):
            actual = np.asarray(interpreter.get_tensor(tensor))
            total.add(actual, np.asarray(array), *self._graph.quantization(tensor) or ())

    def largest(self, measure: str) -> float | None:
        """The largest error among the outputs, by a measure of `Deviation`.

        Infinite if an output is wrongly not finite. None if JAX gave only zeros, which a file that
        computes something else may give too.
        """
        results = [each.result() for each in self._deviations]
        if not all(each["finite"] for each in results):
            return math.inf
        if not any(each.squared for each in self._deviations):
            return None
        return most(each[measure] for each in results)
