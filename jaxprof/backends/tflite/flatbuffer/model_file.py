"""Reads a .tflite file, leaving its weights on the disk."""

import math
import mmap
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.errors import RequestError
from jaxprof.results.profile import check_layer_count

IDENTIFIER = b"TFL3"
CONTRACTIONS = frozenset(
    {"CONV_2D", "CONV_3D", "CONV_3D_TRANSPOSE", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
    | {"FULLY_CONNECTED", "BATCH_MATMUL"}
)
CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")  # The quantiser puts these between other ops.
_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_WHAT_TO_GIVE = "Give a whole .tflite file, such as one that `jaxprof convert` wrote."


@dataclass(frozen=True)
class Graph:
    """One subgraph. Ops and tensors are known by their positions in it."""

    model: Any
    index: int = 0

    @property
    def subgraph(self) -> Any:
        return self.model.subgraphs[self.index]

    @property
    def ops(self) -> range:
        return range(len(self.subgraph.operators))

    def kind(self, op: int) -> str:
        code = self.model.operatorCodes[self.subgraph.operators[op].opcodeIndex]
        if code.customCode:
            return str(code.customCode.decode(errors="replace"))
        number = max(code.builtinCode, code.deprecatedBuiltinCode)  # Old files set only the latter.
        return str(_KINDS.get(number, f"OP_{number}"))

    def reads(self, op: int) -> list[int]:
        return [tensor for tensor in self.subgraph.operators[op].inputs if tensor >= 0]

    def writes(self, op: int) -> list[int]:
        return [tensor for tensor in self.subgraph.operators[op].outputs if tensor >= 0]

    def name(self, tensor: int) -> str:
        return (self.subgraph.tensors[tensor].name or b"").decode(errors="replace")

    def shape(self, tensor: int) -> list[int]:
        return list(self.subgraph.tensors[tensor].shape)

    def dtype(self, tensor: int) -> str:
        return str(_DTYPES.get(self.subgraph.tensors[tensor].type, "unknown"))

    def main_dtype(self, tensors: Iterable[int]) -> str | None:
        """A float type if any of the tensors has one, since counters and masks are not the work."""
        dtypes = list(map(self.dtype, tensors))
        return next((each for each in dtypes if "float" in each), dtypes[-1] if dtypes else None)

    def data(self, tensor: int) -> Any:
        """The bytes of a weight or another constant, and None for any other tensor."""
        return self.model.buffers[self.subgraph.tensors[tensor].buffer].data

    def is_stored(self, tensor: int) -> bool:
        """Whether the model itself supplies the tensor: a constant, or a recurrent state."""
        if self.data(tensor) is not None or self.subgraph.tensors[tensor].isVariable:
            return True
        # An empty constant, such as the shape of a scalar, has no bytes to be known by.
        if 0 not in self.shape(tensor) or tensor in self.subgraph.inputs:
            return False
        return not any(tensor in self.writes(op) for op in self.ops)

    def quantization(self, tensor: int) -> tuple[float, float] | None:
        """The scale and the zero point, where the whole tensor has one of each."""
        found = self.subgraph.tensors[tensor].quantization
        if found is None or found.scale is None or len(found.scale) != 1:
            return None
        zeros = [] if found.zeroPoint is None else list(found.zeroPoint)
        scale = float(found.scale[0])
        is_usable = math.isfinite(scale) and scale > 0 and "int" in self.dtype(tensor)
        return (scale, float(zeros[0]) if zeros else 0.0) if is_usable else None

    def scales(self, tensor: int) -> list[int]:
        """The tensors that hold a tensor's scales and zero points, if it is quantised by block."""
        details = block_details(self.subgraph.tensors[tensor])
        return [t for t in (details.scales, details.zeroPoints) if t >= 0] if details else []

    def called(self, op: int) -> Iterator[int]:
        """The subgraphs that a loop, a branch or a composite runs."""
        operator = self.subgraph.operators[op]
        for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
            for name in subgraph_fields(options):
                yield from np.ravel(getattr(options, name)).tolist()


def block_details(tensor: Any) -> Any:
    """The details of blockwise or multi-axis quantisation, which hold indices of tensors."""
    details = tensor.quantization.details if tensor.quantization else None
    return details if hasattr(details, "scales") else None


def subgraph_fields(options: Any) -> list[str]:
    return [
        name
        for name, value in vars(options).items()
        if value is not None and ("subgraph" in name.lower() or name == "calledComputations")
    ]


@dataclass(frozen=True)
class ModelFile:
    path: Path
    model: Any
    content: Any  # the whole file, of which each buffer's data is a view

    def offset_of(self, data: Any) -> int:
        return int(data.ctypes.data - self.content.ctypes.data)

    def signatures(self) -> dict[str, Graph]:
        """Each signature's subgraph. A file with no signatures has one, with an empty name."""
        named = {
            (each.signatureKey or b"").decode(errors="replace"): each.subgraphIndex
            for each in self.model.signatureDefs or ()
        }
        return {name: Graph(self.model, index) for name, index in (named or {"": 0}).items()}


def read_model(path: Path, limit_ops: bool = False) -> ModelFile:
    try:
        with path.open("rb") as file:
            if file.read(8)[4:] != IDENTIFIER:
                raise RequestError(f"{path} is not a TFLite model.", _WHAT_TO_GIVE)
            if path.stat().st_size > 2**31:
                fix = "Convert a part of the model, or quantize it."
                raise RequestError(f"{path} is over 2 GB, the most that jaxprof takes.", fix)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", _WHAT_TO_GIVE) from error
    try:
        if limit_ops:  # before parsing, which takes seconds for so many
            count = schema.Model.GetRootAs(content).Subgraphs(0).OperatorsLength()
            check_layer_count(str(path), count, "Convert a part of the model.")
        model = parse(content)
    except (struct.error, ValueError, TypeError, IndexError, AttributeError) as error:
        cause = f"{path} is not a whole TFLite model: it is damaged or cut short."
        raise RequestError(cause, _WHAT_TO_GIVE) from error
    # Older releases of the schema lack the field.
    if any(getattr(t, "externalBuffer", 0) for each in model.subgraphs for t in each.tensors):
        fix = "Convert it again with the weights inside the file."
        raise RequestError(f"{path} keeps its weights in another file.", fix)
    return ModelFile(path, model, np.frombuffer(content, np.uint8))


def parse(content: Any) -> Any:
    """Parses and checks a model. Each array of indices becomes a list, and buffers get data."""
    model = schema.ModelT.InitFromPackedBuf(content)
    model.buffers = model.buffers or [schema.BufferT()]
    for buffer in model.buffers:
        if buffer.offset > 1:  # These weights lie after the flatbuffer.
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
        if buffer.data is not None and not buffer.data.size:
            buffer.data = None
        buffer.offset = buffer.size = 0
    for subgraph in model.subgraphs:
        subgraph.tensors, subgraph.operators = subgraph.tensors or [], subgraph.operators or []
        for tensor in subgraph.tensors:
            tensor.shape = _listed(tensor.shape)
            _check([tensor.buffer], len(model.buffers))
            _check(tensor.shape, 2**31, least=-1)
            if details := block_details(tensor):
                _check([details.scales, details.zeroPoints], len(subgraph.tensors), least=-1)
        for holder in (subgraph, *subgraph.operators):
            holder.inputs, holder.outputs = _listed(holder.inputs), _listed(holder.outputs)
            least = 0 if holder is subgraph else -1  # -1 is an optional tensor, left out.
            _check(holder.inputs + holder.outputs, len(subgraph.tensors), least)
        for operator in subgraph.operators:
            _check([operator.opcodeIndex], len(model.operatorCodes))
            _check(_listed(operator.intermediates), len(subgraph.tensors))
            if (offset := operator.largeCustomOptionsOffset) > 1:  # after the flatbuffer
                size = operator.largeCustomOptionsSize
                operator.customOptions = np.frombuffer(content, np.uint8, size, offset)
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
    _check([each.buffer for each in model.metadata or ()], len(model.buffers))
    graphs = [Graph(model, index) for index in range(len(model.subgraphs))]
    called = [index for graph in graphs for op in graph.ops for index in graph.called(op)]
    _check([0, *called, *(each.subgraphIndex for each in model.signatureDefs or ())], len(graphs))
    for signature in model.signatureDefs or ():
        ends = [each.tensorIndex for each in (signature.inputs or []) + (signature.outputs or [])]
        _check(ends, len(model.subgraphs[signature.subgraphIndex].tensors))
    return model


def _listed(numbers: Any) -> list[int]:
    return [] if numbers is None else [int(number) for number in numbers]


def _check(indices: list[int], count: int, least: int = 0) -> None:
    if not all(least <= index < count for index in indices):
        raise ValueError("an index is out of range")
