"""Two fixed models that are timed in every round: a call that does nothing, and a known load."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

# Runs are compared by this kernel's time, so it may never change.
_ROWS, _WIDTH = 64, 256


def probes() -> list[tuple[Any, Any]]:
    """Each model with its input."""
    floor = _one_op("ADD", [1], np.ones([1], "<f4"), schema.AddOptionsT())
    weights = np.full([_WIDTH, _WIDTH], 1 / _WIDTH, "<f4")
    load = _one_op("FULLY_CONNECTED", [_ROWS, _WIDTH], weights, schema.FullyConnectedOptionsT())
    return [(floor, np.ones([1], "<f4")), (load, np.ones([_ROWS, _WIDTH], "<f4"))]


def _one_op(kind: str, shape: Sequence[int], weights: Any, options: Any) -> Any:
    model, subgraph = schema.ModelT(), schema.SubGraphT()
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
    operator.inputs, operator.outputs = [0, 1] if kind == "ADD" else [0, 1, -1], [2]
    operator.builtinOptions = options
    operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    subgraph.tensors = [schema.TensorT() for _ in range(3)]
    for tensor, each in zip(subgraph.tensors, (shape, weights.shape, shape), strict=True):
        tensor.shape = list(each)
    subgraph.tensors[1].buffer = 1
    subgraph.operators, subgraph.inputs, subgraph.outputs = [operator], [0], [2]
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [subgraph]
    model.buffers = [schema.BufferT(), schema.BufferT()]
    model.buffers[1].data = weights.reshape(-1).view(np.uint8)
    return model
