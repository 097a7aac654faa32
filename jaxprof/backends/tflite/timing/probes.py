"""Fixed models that are timed in every round: calls that do next to nothing, and a known load."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

# Runs are compared by this kernel's time, so it may never change.
_ROWS, _WIDTH = 64, 256
_ONE_PIXEL = (1, 1, 1, 4)


def probes() -> dict[str, tuple[Any, Any]]:
    """Each model with its input, by its name in the plan."""
    floor = one_op("ADD", [1], [np.ones([1], "<f4")], [1], schema.AddOptionsT())
    floor.subgraphs[0].operators, floor.subgraphs[0].outputs = [], [0]
    weights, shape = np.full([_WIDTH, _WIDTH], 1 / _WIDTH, "<f4"), [_ROWS, _WIDTH]
    load = one_op("FULLY_CONNECTED", shape, [weights], shape, schema.FullyConnectedOptionsT())
    return {
        "no_op": (floor, np.ones([1], "<f4")),
        "least_op": (small_sum(), np.ones(_ONE_PIXEL, "<f4")),
        "calibration": (load, np.ones(shape, "<f4")),
    }


def small_sum() -> Any:
    """A model that adds an amount that float16 would round away from 1."""
    addend = np.full(_ONE_PIXEL, 1e-4, "<f4")
    return one_op("ADD", _ONE_PIXEL, [addend], _ONE_PIXEL, schema.AddOptionsT())


def one_op(
    kind: str,
    input_shape: Sequence[int],
    constants: Sequence[Any],
    output_shape: Sequence[int],
    options: Any,
) -> Any:
    """A model of one op, whose input and output have the type of the first constant."""
    model, subgraph = schema.ModelT(), schema.SubGraphT()
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
    operator.builtinOptions = options
    operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    model.buffers, subgraph.tensors = [schema.BufferT()], []
    for shape, array in [
        (input_shape, None),
        *((x.shape, x) for x in constants),
        (output_shape, None),
    ]:
        tensor, dtype = schema.TensorT(), (constants[0] if array is None else array).dtype
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.name.upper())
        if array is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = array.reshape(-1).view(np.uint8)
        subgraph.tensors.append(tensor)
    last = len(constants) + 1
    operator.inputs = list(range(last))
    if kind == "FULLY_CONNECTED":
        operator.inputs.append(-1)  # no bias
    operator.outputs = subgraph.outputs = [last]
    subgraph.operators, subgraph.inputs = [operator], [0]
    model.version, model.operatorCodes, model.subgraphs = 3, [code], [subgraph]
    return model
