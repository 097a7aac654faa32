"""Small TFLite models, converted once or built by hand."""

import flax.linen as nn
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.writer import write_model

SMALL = """
import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True, name="bn")(nn.Conv(8, (3, 3), name="conv1")(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.leaky_relu(nn.Conv(8, (3, 3), name="conv2")(x))
        x = nn.avg_pool(x, (4, 4))
        return nn.Dense(4, name="head")(x.reshape(len(x), -1))
"""
SMALL_ARGS = ["small.py:Net", "--input", "1x8x8x3"]


class Wrapped(nn.Module):
    """`function` as the layer `odd`, between two dense ones."""

    function: object

    @nn.compact
    def __call__(self, x):
        import jax

        x = nn.Dense(8, name="first")(x)
        return nn.Dense(4, name="last")(jax.named_call(self.function, name="odd")(x))


class Builder:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.operatorCodes, self.model.buffers = [], [schema.BufferT()]
        self.graph.tensors, self.graph.operators = [], []

    def tensor(self, name, shape, dtype="FLOAT32", data=None, free_batch=False):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name.encode(), list(shape)
        tensor.type = getattr(schema.TensorType, dtype)
        tensor.shapeSignature = [-1, *shape[1:]] if free_batch else None
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.asarray(data, dtype.lower()).reshape(-1).view(np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def op(self, kind, inputs, outputs, options=None, **settings):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, outputs
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")()
            vars(operator.builtinOptions).update(settings)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)

    def write(self, path, inputs, outputs):
        self.graph.inputs, self.graph.outputs = inputs, outputs
        write_model(self.model, path)
        return str(path)


def dense_chain(path, layers=3, width=16, rows=1, name="dense{}"):
    """Needs neither JAX nor the converter, and so is quick."""
    built = Builder()
    tensors = [built.tensor("input", [rows, width], free_batch=True)]
    weights = built.tensor("weights", [width, width], data=np.full([width, width], 1 / width))
    for index in range(layers):
        tensors.append(built.tensor(name.format(index), [rows, width]))
        built.op(
            "FULLY_CONNECTED", [tensors[-2], weights, -1], tensors[-1:], "FullyConnectedOptions"
        )
    return built.write(path, tensors[:1], tensors[-1:])


def with_an_lrn(path, before=1, after=3):
    """The GPU takes each tanh, and not the LRN between them."""
    built, shape = Builder(), [1, 8, 8, 4]
    names = [*(f"before{i}" for i in range(before)), "lrn", *(f"after{i}" for i in range(after))]
    tensors = [built.tensor(name, shape) for name in ("input", *names)]
    for name, read, made in zip(names, tensors, tensors[1:], strict=False):
        if name == "lrn":
            options = "LocalResponseNormalizationOptions"
            built.op("LOCAL_RESPONSE_NORMALIZATION", [read], [made], options, radius=1, bias=1.0)
        else:
            built.op("TANH", [read], [made])
    return built.write(path, tensors[:1], tensors[-1:])
