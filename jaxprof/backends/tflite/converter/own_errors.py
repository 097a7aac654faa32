"""The error that each layer causes in the model's output when it alone is quantised.

The float model is run an op at a time from that layer on, with the quantised model's ops in the
layer's place. This module runs in the converter's process.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.tflite.flatbuffer.cutting import cut
from jaxprof.backends.tflite.flatbuffer.interpreting import to_input_type
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.slices import unpacked_weights, unpacking_ops
from jaxprof.backends.tflite.flatbuffer.writer import content_of
from jaxprof.results.profile import most

# The work grows with the square of the model. The layers that are not reached stay unknown.
_BUDGET_S = 20.0

Values = Callable[[int], Any]


def own_errors(
    float_graph: Graph,
    quantized: Graph,
    twins: Mapping[int, int],
    layers: Mapping[int, int],
    known: Values,
) -> dict[int, float]:
    """The errors by layer.

    For each op of `float_graph`, `twins` has the quantised op and `layers` has the layer. `known`
    gives a tensor's values in a run of `float_graph`.
    """
    float_runner, quantized_runner = (
        _OpRunner(float_graph, float_graph),
        _OpRunner(quantized, float_graph),
    )
    ops_of: dict[int, set[int]] = {}
    for op in sorted(layers.keys() & twins.keys()):
        own = ops_of.setdefault(layers[op], set())
        if _types(float_graph, op) != _types(quantized, twins[op]):
            own.add(op)
    last_reader = {tensor: op for op in float_graph.ops for tensor in float_graph.reads(op)}
    outputs = float_graph.subgraph.outputs

    def error_with(replaced: set[int]) -> float | None:
        changed: dict[int, Any] = {}

        def values(tensor: int) -> Any:
            return changed[tensor] if tensor in changed else known(tensor)

        for op in float_graph.ops[min(replaced) :]:
            if op in replaced:
                changed |= quantized_runner.run(twins[op], op, values)
            elif not changed.keys().isdisjoint(float_graph.reads(op)):
                changed |= float_runner.run(op, op, values)
            for tensor in set(float_graph.reads(op)).difference(outputs):
                if last_reader[tensor] == op:
                    changed.pop(tensor, None)
        found = [deviation.deviation(values(tensor), known(tensor)) for tensor in outputs]
        return most(each["rms"] for each in found) if all(x["finite"] for x in found) else None

    errors = {layer: 0.0 for layer, ops in ops_of.items() if not ops}
    deadline = time.monotonic() + _BUDGET_S
    for layer, ops in ops_of.items():
        with suppress(RuntimeError, ValueError):  # An op that does not run by itself.
            if ops and time.monotonic() < deadline and (error := error_with(ops)) is not None:
                errors[layer] = error
    return errors


def _types(graph: Graph, op: int) -> list[tuple[str, bool]]:
    """A weight that is unpacked to float is no longer a constant."""
    return [(graph.dtype(t), graph.is_stored(t)) for t in graph.reads(op) + graph.writes(op)]


class _OpRunner:
    """Runs single ops of `graph`, each on the values of its twin in `float_graph`."""

    def __init__(self, graph: Graph, float_graph: Graph) -> None:
        self._graph, self._float_graph, self._unpackers = (
            graph,
            float_graph,
            unpacked_weights(graph),
        )
        # Each float op runs again for every layer before it, and each quantised op only once.
        self._interpreter = cache(self._load) if graph is float_graph else self._load

    def run(self, op: int, twin: int, values: Values) -> dict[int, Any]:
        graph, float_graph = self._graph, self._float_graph
        read = dict(zip(graph.reads(op), float_graph.reads(twin), strict=True))
        inputs = tuple(t for t in read if not (graph.is_stored(t) or t in self._unpackers))
        interpreter = self._interpreter(op, inputs)
        for tensor, detail in zip(inputs, interpreter.get_input_details(), strict=True):
            if 0 not in graph.shape(tensor):
                interpreter.set_tensor(
                    detail["index"], to_input_type(graph, tensor, values(read[tensor]))
                )
        interpreter.invoke()
        made = zip(
            graph.writes(op),
            float_graph.writes(twin),
            interpreter.get_output_details(),
            strict=True,
        )
        return {
            theirs: self._dequantize(ours, interpreter.get_tensor(detail["index"]))
            for ours, theirs, detail in made
            if 0 not in graph.shape(ours)
        }

    def _dequantize(self, tensor: int, array: Any) -> Any:
        scaling = self._graph.quantization(tensor)
        return (array.astype(np.float32) - scaling[1]) * scaling[0] if scaling else array

    def _load(self, op: int, inputs: Sequence[int]) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        graph = self._graph
        ops = sorted({op, *unpacking_ops(graph, graph.reads(op), self._unpackers)})
        content = content_of(cut(graph, ops, inputs, graph.writes(op)))
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        return interpreter
