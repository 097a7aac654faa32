"""Reads from a converted model what its inputs and outputs are, and what converting cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from jaxprof.backends.tflite.converter.checks import OutputCheck
from jaxprof.backends.tflite.converter.convert import is_key
from jaxprof.backends.tflite.converter.float_parts import float_parts
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer import copies, op_costs
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.op_versions import newer_ops
from jaxprof.converting.result import AddedCopy, Port, Signature, State
from jaxprof.results.profile import LAYOUT_ROW
from jaxprof.sources.tracing.carried_state import carried_state
from jaxprof.sources.tracing.tracer import TracedModel


def signature_of(traced: TracedModel, made: Deployable, checks: Sequence[OutputCheck]) -> Signature:
    graph, conversion = made.graph, made.conversion
    assert conversion
    weights, values = traced.model.weights.items, traced.graph.block.inputs
    names = ["/".join((each.collection, *each.path)) for each in weights] + [*traced.inputs.names]
    # For each input of the file, its position among the graph's.
    given = [at for at in range(len(weights), len(values)) if not is_key(values[at])]
    successors = carried_state(traced, is_near=lambda *_: False).successors
    pairs = {at: successors[own] for at, own in enumerate(given) if own in successors}
    pairs |= {old: new for old, new in copies.written_inputs(graph) if new not in pairs.values()}

    paths = traced.output_skeleton.paths if traced.output_skeleton else []
    meanings = {at: "/".join(("result", *path)) for at, path in enumerate(paths)}
    for old, new in successors.items():
        if old < len(weights):
            meanings.setdefault(new, f"updated state {names[old]}, a constant in the file")
    inputs = [
        _port(graph, f"input_{at}", names[own], tensor)
        for at, (own, tensor) in enumerate(zip(given, graph.subgraph.inputs, strict=True))
    ]
    outputs = [
        _port(graph, f"output_{at}", meanings.get(at, "updated state"), tensor)
        for at, tensor in enumerate(graph.subgraph.outputs)
    ]
    states = []
    for old, new in sorted(pairs.items()):
        tensors = graph.subgraph.inputs[old], graph.subgraph.outputs[new]
        states.append(State(inputs[old], outputs[new], copies.is_updated_in_place(graph, *tensors)))
    outside = conversion.builtin_ops
    return Signature(
        inputs=inputs,
        outputs=outputs,
        states=states,
        checks=checks,
        op_count=len(graph.ops),
        outside_xnnpack=None if outside is None else list(map(graph.kind, outside)),
        added_copies=list(_added_copies(traced, made)),
        float_parts=float_parts(made.case, graph, conversion),
        quality=made.case.quality,
        preprocessing=made.case.preprocessing,
        needs_litert_for=sorted(set(map(graph.kind, newer_ops(graph)))),
    )


def _port(graph: Graph, name: str, meaning: str, tensor: int) -> Port:
    shape, dtype = graph.shape(tensor), graph.dtype(tensor)
    return Port(name, meaning, shape, dtype, graph.quantization(tensor), _bytes(graph, tensor))


def _bytes(graph: Graph, tensor: int) -> int:
    size = op_costs.size_of(graph, [tensor], graph.shape)
    assert size is not None  # A converted model holds only numbers.
    return size


def _added_copies(traced: TracedModel, made: Deployable) -> Iterator[AddedCopy]:
    """A copy is the model's own if the model has that operation on so many values.

    The converter moves transposes from layer to layer, so the whole model is counted at once.
    """
    graph, conversion = made.graph, made.conversion
    assert conversion
    own: Counter[tuple[str | None, int]] = Counter()
    for layer in traced.graph.layers:
        for op in layer.piece.primitive_ops:
            if op.outputs and not op.outputs[0].weights:
                own[op.primitive, op.outputs[0].size] += layer.calls
    for index in copies.copying_ops(graph):
        result, owner = graph.writes(index)[0], conversion.op_layers[index]
        key = copies.PRIMITIVES[graph.kind(index)], prod(graph.shape(result))
        if own[key]:
            own[key] -= 1
        else:
            name = LAYOUT_ROW if owner is None else made.case.rows[owner].layer
            yield AddedCopy(graph.kind(index), name, _bytes(graph, result))
