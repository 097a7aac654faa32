"""Makes a model of some of a graph's ops, with every index in them renumber."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.model_file import Graph, block_details, subgraph_fields

# This entry lets XNNPACK compute in float16.
_KEPT_METADATA = b"reduced_precision_support"
_NO_DEBUG_DATA = -1


def cut(graph: Graph, ops: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    """A model of `ops`, which shares the original's weights and has no signature."""
    source, called = graph.model, sorted(reachable(graph, ops))
    model = schema.ModelT()
    model.version, model.operatorCodes = source.version, source.operatorCodes
    model.subgraphs = [_subgraph(graph, ops, inputs, outputs)]
    for inner in (Graph(source, index) for index in called):
        ends = inner.subgraph.inputs, inner.subgraph.outputs
        model.subgraphs.append(_subgraph(inner, inner.ops, *ends))
    places = {index: place for place, index in enumerate(called, start=1)}
    for operator in (each for subgraph in model.subgraphs for each in subgraph.operators):
        operator.builtinOptions = renumber_calls(operator.builtinOptions, places)
        operator.builtinOptions2 = renumber_calls(operator.builtinOptions2, places)

    model.metadata = [copy.copy(m) for m in source.metadata or () if m.name == _KEPT_METADATA]
    kept: dict[int, int] = {}
    for holder in (*model.metadata, *(t for each in model.subgraphs for t in each.tensors)):
        has_data = source.buffers[holder.buffer].data is not None
        holder.buffer = kept.setdefault(holder.buffer, len(kept) + 1) if has_data else 0
    model.buffers = [schema.BufferT(), *(source.buffers[index] for index in kept)]
    return model


def whole_model(graph: Graph) -> Any:
    """A model with `graph` as its first subgraph, since only that runs when a file is invoked."""
    return cut(graph, graph.ops, graph.subgraph.inputs, graph.subgraph.outputs)


def add_fences(graph: Graph, after: Iterable[int]) -> tuple[Any, list[int]]:
    """The whole model with a fence after each op in `after`, and the fences' positions.

    A fence is an op that no delegate takes. The profiler names each fence, so its other events
    fall into known stretches of the graph.
    """
    model, ends = whole_model(graph), set(after)
    subgraph, code = model.subgraphs[0], schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.RANK
    model.operatorCodes = [*model.operatorCodes, code]
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = np.zeros(4, np.uint8)

    def new_scalar(buffer: int = 0) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.type = b"fence", [], schema.TensorType.INT32
        tensor.buffer = buffer
        subgraph.tensors.append(tensor)
        return len(subgraph.tensors) - 1

    constant, operators, fences = new_scalar(len(model.buffers) - 1), [], []
    for op, operator in enumerate(subgraph.operators):
        operators.append(operator)
        if op in ends:
            fence = schema.OperatorT()
            fence.opcodeIndex = len(model.operatorCodes) - 1
            fence.inputs, fence.outputs = [constant], [new_scalar()]
            fences.append(len(operators))
            operators.append(fence)
    subgraph.operators = operators
    return model, fences


def reachable(graph: Graph, ops: Sequence[int]) -> set[int]:
    """The subgraphs that these ops run, however deep."""
    found: set[int] = set()
    waiting = [index for op in ops for index in graph.called(op)]
    while waiting:
        inner = Graph(graph.model, waiting.pop())
        if inner.index not in found:
            found.add(inner.index)
            waiting += [index for op in inner.ops for index in inner.called(op)]
    return found


def _subgraph(
    graph: Graph, ops: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]
) -> Any:
    numbers: dict[int, int] = {}
    made = schema.SubGraphT()
    made.tensors = []

    def renumber(tensors: Iterable[int]) -> list[int]:
        return [-1 if tensor < 0 else number_of(int(tensor)) for tensor in tensors]

    def number_of(index: int) -> int:
        if index not in numbers:
            numbers[index] = len(numbers)
            tensor = copy.copy(graph.subgraph.tensors[index])
            tensor.name = b"%d" % numbers[index]  # LiteRT finds inputs and outputs by name.
            made.tensors.append(tensor)
            if block_details(tensor):
                tensor.quantization = copy.deepcopy(tensor.quantization)
                details = block_details(tensor)
                details.scales, details.zeroPoints = renumber([details.scales, details.zeroPoints])
        return numbers[index]

    made.inputs, made.outputs = renumber(inputs), renumber(outputs)
    made.operators = [copy.copy(graph.subgraph.operators[op]) for op in ops]
    for operator in made.operators:
        operator.inputs, operator.outputs = map(renumber, (operator.inputs, operator.outputs))
        operator.debugMetadataIndex = _NO_DEBUG_DATA
        if operator.intermediates is not None:
            operator.intermediates = renumber(operator.intermediates)
    return made


def renumber_calls(options: Any, places: dict[int, int]) -> Any:
    """A copy of the options that calls each subgraph at its new place."""
    if options is None:
        return None
    options = copy.copy(options)
    for name in subgraph_fields(options):
        old = getattr(options, name)
        setattr(options, name, [places[int(i)] for i in old] if np.ndim(old) else places[old])
    return options
