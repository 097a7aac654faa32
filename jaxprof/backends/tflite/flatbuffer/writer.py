"""Writes a model as a small flatbuffer followed by its weights, which are then never copied.

To a reader the weights are ordinary vectors, since runtime 2.13 cannot load outside buffers.
"""

import copy
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.model_file import IDENTIFIER

_ALIGNMENT = 64
_DATA_FIELD = 4  # where a buffer's table says how to find its data


def parts_of(model: Any) -> Iterator[Any]:
    """Yields new bytes, and the buffers' own arrays, in the order of the file."""
    skeleton = copy.copy(model)
    skeleton.buffers = [schema.BufferT() for _ in model.buffers]
    held = {i: buffer.data for i, buffer in enumerate(model.buffers) if buffer.data is not None}
    for index in held:
        skeleton.buffers[index].data = np.zeros(1, np.uint8)
    builder = flatbuffers.Builder()
    builder.Finish(skeleton.Pack(builder), file_identifier=IDENTIFIER)
    head = bytearray(builder.Output())

    root, end, rest = schema.Model.GetRootAs(head), len(head), []
    for index, data in held.items():
        padding = -(end + 4) % _ALIGNMENT
        table = root.Buffers(index)._tab
        field = table.Pos + table.Offset(_DATA_FIELD)
        struct.pack_into("<I", head, field, end + padding - field)
        rest += [bytes(padding) + struct.pack("<I", data.size), data]
        end += padding + 4 + data.size
    # XNNPACK may read a little past the end of an array.
    yield from (bytes(head), *rest, bytes(_ALIGNMENT))


def content_of(model: Any) -> bytes:
    return b"".join(map(bytes, parts_of(model)))


def write_model(model: Any, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(parts_of(model))
