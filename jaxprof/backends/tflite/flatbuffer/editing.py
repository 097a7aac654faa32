"""Adds tensors and ops to a parsed model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.model_file import Graph


def add_tensor(graph: Graph, name: str, shape: Sequence[int], dtype: str) -> int:
    tensor = schema.TensorT()
    tensor.name, tensor.shape = name.encode(), list(shape)
    tensor.type = getattr(schema.TensorType, dtype.upper())
    graph.subgraph.tensors.append(tensor)
    return len(graph.subgraph.tensors) - 1


def add_constant(graph: Graph, integers: Any) -> int:
    """An int32 tensor, such as a shape or a padding."""
    values, buffer = np.asarray(integers, "<i4"), schema.BufferT()
    buffer.data = values.reshape(-1).view(np.uint8)
    index = add_tensor(graph, "constant", values.shape, "int32")
    graph.subgraph.tensors[index].buffer = len(graph.model.buffers)
    graph.model.buffers.append(buffer)
    return index


def new_operator(graph: Graph, kind: str, inputs: Sequence[int], output: int) -> Any:
    """With default options. The caller puts it in its place among the subgraph's operators."""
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
