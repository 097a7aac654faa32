"""Models of one op each, which show what a TFLite device can do."""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.writer import parts_of
from jaxprof.backends.tflite.timing.probes import one_op

_WIDTH, _CHANNELS, _ROW = 256, 128, 1024
# Weights above this size are not sent, and the agent makes them up.
_MOST_SENT = 2**12


class PeakModel(NamedTuple):
    work: int  # FLOPs or bytes
    request: dict[str, Any]  # for edge/kernels.py


def matmuls(dtype: str) -> Iterator[PeakModel]:
    """Each is larger than the last."""
    for rows in (16, 128, 1024):
        shapes = [rows, _WIDTH], [_WIDTH, _WIDTH], [rows, _WIDTH]
        yield _model(2 * rows * _WIDTH**2, "FULLY_CONNECTED", shapes, dtype)


def convolutions(dtype: str) -> Iterator[PeakModel]:
    for side in (4, 12, 28):
        image, kernel = [1, side, side, _CHANNELS], [_CHANNELS, 3, 3, _CHANNELS]
        yield _model(2 * side**2 * math.prod(kernel), "CONV_2D", (image, kernel, image), dtype)


def streams(size: int) -> Iterator[PeakModel]:
    """One reads its weights, and one reads and writes activations."""
    rows = size // (4 * _ROW)
    yield _model(size, "FULLY_CONNECTED", ([1, _ROW], [rows, _ROW], [1, rows]), "float32")
    yield _model(size, "ADD", ([rows // 2, _ROW], [1], [rows // 2, _ROW]), "float32")


def _model(work: int, kind: str, shapes: Sequence[Sequence[int]], dtype: str) -> PeakModel:
    options = {"ADD": schema.AddOptionsT, "FULLY_CONNECTED": schema.FullyConnectedOptionsT}
    settings = options.get(kind, schema.Conv2DOptionsT)()
    constants = [np.ones(shapes[1], dtype)]
    if kind == "CONV_2D":
        settings.strideH = settings.strideW = 1
        constants.append(np.ones(shapes[1][:1], "int32" if dtype == "int8" else dtype))
    model = one_op(kind, shapes[0], constants, shapes[2], settings)
    for tensor in model.subgraphs[0].tensors if dtype == "int8" else ():
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [1.0], [0]
    parts = [
        len(part) if len(part) > _MOST_SENT else base64.b64encode(bytes(part)).decode()
        for part in parts_of(model)
    ]
    return PeakModel(work, {"parts": parts, "shape": list(shapes[0]), "dtype": dtype})
