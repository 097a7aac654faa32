"""The error that each layer causes in the model's output when it alone is quantised.

The float model is run an op at a time from that layer on, with the quantised model's ops in the
layer's place. This module needs no JAX.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from jaxprof.agent_code import deviation
from jaxprof.backends.tflite.flatbuffer.cutting import cut
from jaxprof.backends.tflite.flatbuffer.interpreting import (
    to_input_type,
    to_real,
    without_native_log,
)
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.slices import unpacked_weights, unpacking_ops
from jaxprof.backends.tflite.flatbuffer.writer import content_of
from jaxprof.results.profile import most

# The work grows with the square of the model. The layers that are not reached stay unknown.
_BUDGET_S = 20.0

Values = Callable[[int], Any]


class OneLayerQuantized:
    """The float model, with any one layer as it is in the quantised model."""

    def __init__(
        self,
        float_graph: Graph,
        quantized: Graph,
        twins: Mapping[int, int],
        layers: Mapping[int, int],
    ) -> None:
        """For each op of `float_graph`, `twins` has the quantised op and `layers` has the layer."""
        self._graph, self._twins = float_graph, twins
        self._float_runner = _OpRunner(float_graph, float_graph)
        self._quantized_runner = _OpRunner(quantized, float_graph)
        self._last_reader = {t: op for op in float_graph.ops for t in float_graph.reads(op)}
        self.ops_of: dict[int, set[int]] = {}  # each layer's ops that quantising changed
        for op in sorted(layers.keys() & twins.keys()):
            own = self.ops_of.setdefault(layers[op], set())
            if _types(float_graph, op) != _types(quantized, twins[op]):
                own.add(op)

    def outputs(self, layer: int, known: Values) -> list[Any] | None:
        """`known` gives a tensor's values in a float run. None if an op does not run by itself."""
        graph, replaced = self._graph, self.ops_of[layer]
        changed: dict[int, Any] = {}

        def values(tensor: int) -> Any:
            return changed[tensor] if tensor in changed else known(tensor)

        try:
            for op in graph.ops[min(replaced) :]:
                if op in replaced:
                    changed |= self._quantized_runner.run(self._twins[op], op, values)
                elif not changed.keys().isdisjoint(graph.reads(op)):
                    changed |= self._float_runner.run(op, op, values)
                for tensor in set(graph.reads(op)).difference(graph.subgraph.outputs):
                    if self._last_reader[tensor] == op:
                        changed.pop(tensor, None)
            return list(map(values, graph.subgraph.outputs))
        except (RuntimeError, ValueError):
            return None


def own_errors(
    float_graph: Graph,
    quantized: Graph,
    twins: Mapping[int, int],
    layers: Mapping[int, int],
    known: Values,
) -> dict[int, float]:
    """The errors by layer, in one run. The arguments are those of `OneLayerQuantized`."""
    model = OneLayerQuantized(float_graph, quantized, twins, layers)
    errors = {layer: 0.0 for layer, ops in model.ops_of.items() if not ops}
    deadline = time.monotonic() + _BUDGET_S
    for layer, ops in model.ops_of.items():
        if ops and time.monotonic() < deadline and (outputs := model.outputs(layer, known)):
            pairs = zip(outputs, map(known, float_graph.subgraph.outputs), strict=True)
            found = [deviation.deviation(*pair) for pair in pairs]
            error = most(each["rms"] for each in found)
            if error is not None and all(each["finite"] for each in found):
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
            theirs: to_real(graph, ours, interpreter.get_tensor(detail["index"]))
            for ours, theirs, detail in made
            if 0 not in graph.shape(ours)
        }

    def _load(self, op: int, inputs: Sequence[int]) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        graph = self._graph
        ops = sorted({op, *unpacking_ops(graph, graph.reads(op), self._unpackers)})
        content = content_of(cut(graph, ops, inputs, graph.writes(op)))
        interpreter = Interpreter(model_content=content)
        with without_native_log():
            interpreter.allocate_tensors()
        return interpreter
