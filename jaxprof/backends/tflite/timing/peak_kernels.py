"""Has an agent time models of one op each, which show its machine's peak rates."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.writer import parts_of
from jaxprof.backends.tflite.timing.probes import one_op
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind

# A larger kernel gains nothing once a call takes this long.
_LONG_ENOUGH_S = 0.002
_COMPUTE_S, _MEMORY_S = 0.05, 0.02
# Past every cache. A larger kernel could take more memory than a board has.
_LARGEST = 2**26
_WIDTH, _CHANNELS, _ROW = 256, 128, 1024
# Weights above this size are not sent, and the agent makes them up.
_MOST_SENT = 2**12


class PeakModel(NamedTuple):
    work: int  # FLOPs or bytes
    request: dict[str, Any]  # for edge/kernels.py


class AgentKernels:
    least_size = 2**20

    def __init__(self, agent: Agent, identity: Sequence[object]) -> None:
        self._agent, self.identity = agent, identity

    def flops_per_s(self, dtype: str) -> float | None:
        if dtype not in ("float32", "int8"):
            return None
        series = matmuls(dtype), convolutions(dtype)
        return max(self._best_of(models, _COMPUTE_S, _LONG_ENOUGH_S) for models in series) or None

    def bytes_per_s(self, size: int) -> float | None:
        if size > _LARGEST:
            return None
        return self._best_of(streams(size), _MEMORY_S, float("inf")) or None

    def _best_of(self, models: Iterable[PeakModel], budget_s: float, enough_s: float) -> float:
        """The best rate of work. It stops after a model whose call takes over `enough_s`."""
        best = 0.0
        for model in models:
            try:
                seconds = self._agent.ask("kernel", float, budget_s=budget_s, **model.request)
            except AgentFault as fault:
                if fault.kind not in (FaultKind.MODEL, FaultKind.OUT_OF_MEMORY) or fault.death:
                    raise
                break
            if seconds > 1e-9:
                best = max(best, model.work / seconds)
            if seconds > enough_s:
                break
        return best


def matmuls(dtype: str) -> Iterator[PeakModel]:
    """Matrix products of growing size."""
    for rows in (16, 128, 1024):
        shapes = [rows, _WIDTH], [_WIDTH, _WIDTH], [rows, _WIDTH]
        yield _model(2 * rows * _WIDTH**2, "FULLY_CONNECTED", shapes, dtype)


def convolutions(dtype: str) -> Iterator[PeakModel]:
    for side in (4, 12, 28):
        image, kernel = [1, side, side, _CHANNELS], [_CHANNELS, 3, 3, _CHANNELS]
        yield _model(2 * side**2 * math.prod(kernel), "CONV_2D", (image, kernel, image), dtype)


def streams(size: int) -> Iterator[PeakModel]:
    """A model that reads its weights, and a model that reads and writes activations."""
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
    if dtype == "int8":
        for tensor in model.subgraphs[0].tensors:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [1.0], [0]
    parts = [
        len(part) if len(part) > _MOST_SENT else base64.b64encode(bytes(part)).decode()
        for part in parts_of(model)
    ]
    return PeakModel(work, {"parts": parts, "shape": list(shapes[0]), "dtype": dtype})
