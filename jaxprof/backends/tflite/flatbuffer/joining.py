"""Joins models into one with a signature for each, and stores equal weights once."""

import copy
import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.cutting import renumber_calls


def join(models: Mapping[str, Any]) -> Any:
    """Takes models that jaxprof converted, by their signatures' new names. Changes none of them."""
    first = next(iter(models.values()))
    joined = schema.ModelT()
    joined.version, joined.description = first.version, first.description
    joined.subgraphs, joined.operatorCodes, joined.buffers, joined.signatureDefs = [], [], [], []
    joined.metadata = list(map(copy.copy, first.metadata or ()))
    for name, model in models.items():
        offset = len(joined.subgraphs)
        places = {index: offset + index for index in range(len(model.subgraphs))}
        codes = [_place_of(code, joined.operatorCodes) for code in model.operatorCodes]
        for subgraph in map(copy.copy, model.subgraphs):
            subgraph.tensors = list(map(copy.copy, subgraph.tensors))
            subgraph.operators = list(map(copy.copy, subgraph.operators))
            for tensor in subgraph.tensors:
                tensor.buffer += len(joined.buffers)
            for operator in subgraph.operators:
                operator.opcodeIndex = codes[operator.opcodeIndex]
                operator.builtinOptions = renumber_calls(operator.builtinOptions, places)
                operator.builtinOptions2 = renumber_calls(operator.builtinOptions2, places)
            joined.subgraphs.append(subgraph)
        joined.buffers += model.buffers
        (signature,) = map(copy.copy, model.signatureDefs)
        signature.signatureKey, signature.subgraphIndex = name.encode(), offset
        joined.subgraphs[offset].name = name.encode()
        joined.signatureDefs.append(signature)
    share_buffers(joined)
    return joined


def _place_of(code: Any, codes: list[Any]) -> int:
    """Adds the op code to `codes` if it is new. Its version is part of it."""
    known = list(map(vars, codes))
    if vars(code) not in known:
        codes.append(code)
        return len(codes) - 1
    return known.index(vars(code))


def share_buffers(model: Any) -> None:
    """Gives tensors with the same bytes one buffer, and drops the buffers that nothing reads."""
    places: dict[bytes, int] = {}
    new_places: dict[int, int] = {}
    buffers = [schema.BufferT()]
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    for holder in (*(model.metadata or ()), *tensors):
        buffer = model.buffers[holder.buffer]
        if buffer.data is not None and holder.buffer not in new_places:
            digest = hashlib.sha256(buffer.data).digest()
            new_places[holder.buffer] = places.setdefault(digest, len(buffers))
            if places[digest] == len(buffers):
                buffers.append(buffer)
        holder.buffer = new_places.get(holder.buffer, 0)
    model.buffers = buffers


def shared_bytes(model: Any) -> int:
    """The size of the buffers that more than one signature reads."""
    readers: Counter[int] = Counter()
    for signature in model.signatureDefs:
        readers.update({each.buffer for each in model.subgraphs[signature.subgraphIndex].tensors})
    return _size(model, {buffer for buffer, count in readers.items() if count > 1})


def float_bytes(model: Any) -> int:
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return _size(model, {x.buffer for x in tensors if x.type == schema.TensorType.FLOAT32})


def _size(model: Any, buffers: set[int]) -> int:
    held = (model.buffers[index].data for index in buffers)
    return sum(int(data.size) for data in held if data is not None)
