"""Reads the host's plan, and puts together the models and the arrays that it points to."""

import io
import json
import os
import struct
from typing import Any, Dict, Hashable, List, Sequence, Union

import numpy as np

from .wire import Message

_CHUNK = 2**20
# Axes and paddings are smaller, and weights seldom are.
_LARGEST_SETTING = 64


class PlanFiles:
    """A piece is a model in the plan: the whole, a slice, or a probe."""

    def __init__(self, paths: Dict[str, str]) -> None:
        self._paths = paths
        with open(paths["plan"]) as file:
            self.plan = json.load(file)
        self.model_bytes = os.path.getsize(paths["model"])

    def model(self, piece: Message, inputs: Sequence[Any]) -> Union[str, bytes]:
        """The path of the model's file if the piece is that file, and else the piece's bytes."""
        return self._paths["model"] if piece["parts"] is None else self.content(piece, inputs)

    def content(self, piece: Message, inputs: Sequence[Any]) -> bytes:
        """A piece's flatbuffer. Its weights are not sent again, but read from the model's file."""
        content = io.BytesIO()
        for name, offset, size in piece["parts"]:
            with open(self._paths[name], "rb") as file:
                file.seek(offset)
                for start in range(0, size, _CHUNK):
                    content.write(file.read(min(_CHUNK, size - start)))
        with content.getbuffer() as flatbuffer:
            _set_input_shapes(flatbuffer, [array.shape for array in inputs])
        return content.getvalue()

    def without_weights(self, piece: Message) -> Hashable:
        """A key that is equal for slices that differ only in their weights."""
        return tuple(
            self._read(name, offset, size) if name != "model" or size <= _LARGEST_SETTING else size
            for name, offset, size in piece["parts"]
        )

    def inputs(self, piece: Message) -> List[Any]:
        return [self.array(each) for each in piece["arrays"]]

    def array(self, where: Message) -> Any:
        data = self._read(where["file"], where["offset"], where["size"])
        return np.frombuffer(data, where["dtype"]).reshape(where["shape"])

    def _read(self, name: str, offset: int, size: int) -> bytes:
        with open(self._paths[name], "rb") as file:
            file.seek(offset)
            return file.read(size)


def _set_input_shapes(flatbuffer: memoryview, shapes: Sequence[Sequence[int]]) -> None:
    """An accelerator takes its input shapes from the file, and cannot be resized afterwards."""

    def number(at: int, form: str = "<i") -> int:
        return int(struct.unpack_from(form, flatbuffer, at)[0])

    def vector(table: int, field: int) -> int:
        at = table + number(table - number(table) + 4 + 2 * field, "<H")
        return at + number(at)

    def table_in(vector: int, position: int) -> int:
        return vector + 4 * (position + 1) + number(vector + 4 * (position + 1))

    subgraph = table_in(vector(number(0), 2), 0)
    for position, shape in enumerate(shapes):
        tensor = table_in(vector(subgraph, 0), number(vector(subgraph, 1) + 4 * (position + 1)))
        lengths = vector(tensor, 0)
        if number(lengths) == len(shape):
            struct.pack_into(f"<{len(shape)}i", flatbuffer, lengths + 4, *shape)
