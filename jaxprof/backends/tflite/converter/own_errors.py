"""The error that each layer causes in the model's output when it alone is quantised.

The float model is run an op at a time from that layer on, with the quantised model's ops in the
layer's place. It runs in the converter's process.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.backends.tflite.flatbuffer.cutting import cut
from jaxprof.backends.tflite.flatbuffer.interpreting import as_fed
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.slices import unpacked_weights, unpacking
from jaxprof.backends.tflite.flatbuffer.writer import content_of
from jaxprof.results.profile import most

# The work grows with the square of the model. The layers that are not reached stay unknown.
_BUDGET_S = 20.0

Values = Callable[[int], Any]


def own_errors(
    plain: Graph,
    quantized: Graph,
    twins: Mapping[int, int],
    layers: Mapping[int, int],
    known: Values,
) -> dict[int, float]:
    """By layer. `twins` has the quantised op for each of `plain`'s, `layers` has each one's layer,
    and `known` gives a tensor's values in a run of `plain`.
    """
    floats, others = _Ops(plain, plain), _Ops(quantized, plain)
    ops_of: dict[int, set[int]] = {}
    for op in sorted(layers.keys() & twins.keys()):
        own = ops_of.setdefault(layers[op], set())
        if _types(plain, op) != _types(quantized, twins[op]):
            own.add(op)
    last_reader = {tensor: op for op in plain.ops for tensor in plain.reads(op)}
    outputs = plain.subgraph.outputs

    def error_with(replaced: set[int]) -> float | None:
        changed: dict[int, Any] = {}

        def values(tensor: int) -> Any:
            return changed[tensor] if tensor in changed else known(tensor)

        for op in plain.ops[min(replaced) :]:
            if op in replaced:
                changed |= others.run(twins[op], op, values)
            elif not changed.keys().isdisjoint(plain.reads(op)):
                changed |= floats.run(op, op, values)
            for tensor in set(plain.reads(op)).difference(outputs):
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


class _Ops:
    """Runs single ops of `graph`, each on the values of its twin in `plain`."""

    def __init__(self, graph: Graph, plain: Graph) -> None:
        self._graph, self._plain, self._unpackers = graph, plain, unpacked_weights(graph)
        self._float_loaded = cache(self._loaded)

    def run(self, op: int, twin: int, values: Values) -> dict[int, Any]:
        graph, plain = self._graph, self._plain
        read = dict(zip(graph.reads(op), plain.reads(twin), strict=True))
        inputs = tuple(t for t in read if not (graph.is_stored(t) or t in self._unpackers))
        interpreter = (self._float_loaded if graph is plain else self._loaded)(op, inputs)
        for tensor, detail in zip(inputs, interpreter.get_input_details(), strict=True):
            if 0 not in graph.shape(tensor):
                interpreter.set_tensor(detail["index"], as_fed(graph, tensor, values(read[tensor])))
        interpreter.invoke()
        made = zip(
            graph.writes(op), plain.writes(twin), interpreter.get_output_details(), strict=True
        )
        return {
            theirs: self._real(ours, interpreter.get_tensor(detail["index"]))
            for ours, theirs, detail in made
            if 0 not in graph.shape(ours)
        }

    def _real(self, tensor: int, array: Any) -> Any:
        scaling = self._graph.quantization(tensor)
        return (array.astype(np.float32) - scaling[1]) * scaling[0] if scaling else array

    def _loaded(self, op: int, inputs: Sequence[int]) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        graph = self._graph
        ops = sorted({op, *unpacking(graph, graph.reads(op), self._unpackers)})
        content = content_of(cut(graph, ops, inputs, graph.writes(op)))
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        return interpreter
