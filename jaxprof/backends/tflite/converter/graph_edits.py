"""Edits to the float model that the converter gives, made in the converter's process."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# The name of every tensor in a subgraph that an op calls, such as the body of a reduction.
INNER_TENSOR = "(inner)"
_SIGNATURE = "serving_default"
# A table with larger values is a mask or the like, which no smaller type can hold.
_LARGEST = float(np.finfo(np.float16).max)


def narrow_paddings(graph: Graph) -> None:
    """Runtime 2.13 reads int64 paddings as int32."""
    for op in graph.ops:
        if graph.kind(op) in ("PAD", "PADV2"):
            paddings = graph.reads(op)[1]
            if graph.dtype(paddings) == "int64" and graph.data(paddings) is not None:
                sizes = graph.data(paddings).view("<i8").reshape(graph.shape(paddings))
                graph.subgraph.operators[op].inputs[1] = _add_constant(graph, sizes)


def name_tensors(graph: Graph, op_layers: Mapping[int, str]) -> None:
    """Names tensors after their ops' layers, for whoever opens the file.

    The quantiser needs each name to be unique.
    """
    owners = {t: layer for op, layer in op_layers.items() for t in graph.writes(op)}
    for op, layer in op_layers.items():
        constants = [t for t in graph.reads(op) if t not in owners and graph.is_stored(t)]
        owners |= dict.fromkeys(constants, f"{layer}/constant")
    owners |= dict.fromkeys(graph.subgraph.inputs, "input")
    used: Counter[str] = Counter()
    for subgraph in graph.model.subgraphs:
        for index, tensor in enumerate(subgraph.tensors):
            name = owners.get(index, "layout") if subgraph is graph.subgraph else INNER_TENSOR
            tensor.name = f"{name}:{used[name]}".encode(errors="replace")
            used[name] += 1


def add_signature(graph: Graph) -> None:
    """The converter's own signature would overwrite the name that gives the last op's layer."""

    def entries(prefix: str, tensors: Sequence[int]) -> Iterator[Any]:
        for position, tensor in enumerate(tensors):
            entry = schema.TensorMapT()
            entry.name, entry.tensorIndex = f"{prefix}_{position}".encode(), tensor
            yield entry

    signature = schema.SignatureDefT()
    signature.signatureKey, signature.subgraphIndex = _SIGNATURE.encode(), 0
    signature.inputs = list(entries("input", graph.subgraph.inputs))
    signature.outputs = list(entries("output", graph.subgraph.outputs))
    graph.model.signatureDefs = [signature]


def use_embedding_lookups(graph: Graph, only_tied: bool = False) -> None:
    """Makes each read of a table's rows an EMBEDDING_LOOKUP.

    The converter gives a GATHER_ND or a SLICE, whose table the quantiser packs only in a model that
    is int8 throughout. There it has one scale, and so is not the bytes that a dense layer tied to
    it reads, which have a scale for each row. `only_tied` changes only such tables.
    """
    dense = {graph.reads(op)[1] for op in graph.ops if graph.kind(op) == "FULLY_CONNECTED"}
    operators = []
    for op in graph.ops:
        if _reads_rows(graph, op) and (not only_tied or graph.reads(op)[0] in dense):
            operators += _lookup(graph, op)
        else:
            operators.append(graph.subgraph.operators[op])
    graph.subgraph.operators = operators


def _reads_rows(graph: Graph, op: int) -> bool:
    if graph.kind(op) not in ("GATHER_ND", "SLICE"):
        return False
    table, index = graph.reads(op)[:2]
    shape, result = graph.shape(table), graph.shape(graph.writes(op)[0])
    types = graph.dtype(table), graph.dtype(index)
    if types != ("float32", "int32") or graph.data(table) is None or len(shape) < 2 or 0 in result:
        return False
    if graph.kind(op) == "GATHER_ND":
        takes_whole_rows = graph.shape(index)[-1] == 1
    else:
        takes_whole_rows = result[1:] == shape[1:]
    values = graph.data(table).view("<f4")
    return takes_whole_rows and bool(values.min() >= -_LARGEST and values.max() <= _LARGEST)


def _lookup(graph: Graph, op: int) -> list[Any]:
    """The ops that replace `op`. EMBEDDING_LOOKUP takes only a flat list of row numbers."""
    (table, index, *_), (result,) = graph.reads(op), graph.writes(op)
    name, row_shape = graph.name(result), graph.shape(table)[1:]  # The name says whose op it is.
    count = math.prod(graph.shape(result)) // math.prod(row_shape)
    numbers = _add_tensor(graph, name, [count], "int32")
    if graph.kind(op) == "GATHER_ND":
        operators = [_reshape(graph, index, numbers)]
    else:  # `index` is the slice's first cell.
        first, steps = _add_tensor(graph, name, [1], "int32"), _add_constant(graph, range(count))
        bounds = _add_constant(graph, [0]), _add_constant(graph, [1])
        operators = [
            _new_operator(graph, "SLICE", [index, *bounds], first),
            _new_operator(graph, "ADD", [first, steps], numbers),
        ]
    rows = _add_tensor(graph, name, [count, *row_shape], "float32")
    lookup = _new_operator(graph, "EMBEDDING_LOOKUP", [numbers, table], rows)
    return [*operators, lookup, _reshape(graph, rows, result)]


def _reshape(graph: Graph, source: int, result: int) -> Any:
    return _new_operator(
        graph, "RESHAPE", [source, _add_constant(graph, graph.shape(result))], result
    )


def _add_tensor(graph: Graph, name: str, shape: Sequence[int], dtype: str) -> int:
    tensor = schema.TensorT()
    tensor.name, tensor.shape = name.encode(), list(shape)
    tensor.type = getattr(schema.TensorType, dtype.upper())
    graph.subgraph.tensors.append(tensor)
    return len(graph.subgraph.tensors) - 1


def _add_constant(graph: Graph, integers: Any) -> int:
    """Adds an int32 tensor, such as a shape or a padding."""
    values, buffer = np.asarray(integers, "<i4"), schema.BufferT()
    buffer.data = values.reshape(-1).view(np.uint8)
    index = _add_tensor(graph, "constant", values.shape, "int32")
    graph.subgraph.tensors[index].buffer = len(graph.model.buffers)
    graph.model.buffers.append(buffer)
    return index


def _new_operator(graph: Graph, kind: str, inputs: Sequence[int], output: int) -> Any:
    """An operator with default options, which the caller puts among the subgraph's operators."""
    number, codes = getattr(schema.BuiltinOperator, kind), graph.model.operatorCodes
    if number not in (code.builtinCode for code in codes):
        codes.append(schema.OperatorCodeT())
        codes[-1].builtinCode = number
        codes[-1].deprecatedBuiltinCode = min(
            number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        )
    operator = schema.OperatorT()
    operator.opcodeIndex = [code.builtinCode for code in codes].index(number)
    operator.inputs, operator.outputs = list(inputs), [output]
    return operator
