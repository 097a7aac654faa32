"""A converted model just before it is quantised. `tune` quantises it again in many ways."""

import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec

from jaxprof.backends.tflite.converter.conversion import Precision
from jaxprof.backends.tflite.converter.quantizing import Calibration, quantize
from jaxprof.backends.tflite.converter.ranges import with_narrow_ranges
from jaxprof.backends.tflite.flatbuffer.model_file import CONVERSIONS, Graph, read_model

_MODEL, _RECORD = "float.tflite", "float.json"
_Record = tuple[dict[int, int], dict[int, list[int]], Calibration | None]


@dataclass(frozen=True)
class FloatModel:
    path: Path
    op_layers: dict[int, int]  # the layer that each op is credited to, if any
    op_ends: dict[int, list[int]]  # the layers whose work an op finishes
    calibration: Calibration | None  # for int8

    @cached_property
    def graph(self) -> Graph:
        return Graph(read_model(self.path).model)

    def save(self, folder: Path) -> None:
        shutil.copyfile(self.path, folder / _MODEL)
        record = self.op_layers, self.op_ends, self.calibration
        (folder / _RECORD).write_bytes(msgspec.json.encode(record))

    @classmethod
    def load(cls, folder: Path) -> Self:
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=_Record)
        return cls(folder / _MODEL, *record)

    def ready_for(self, precision: Precision, batches: Iterable[Sequence[Any]]) -> Self:
        """With the narrow ranges, if `precision` needs them. `batches` calibrated the model."""
        if not (precision.ranges and self.calibration) or self.calibration.narrowed:
            return self
        narrowed = with_narrow_ranges(self.path, self.graph, self.calibration, batches)
        return replace(self, calibration=narrowed)

    def quantize(self, mode: str, precision: Precision) -> bytes:
        kept, wide = map(self._ops_of, (precision.float_layers, precision.int16_layers))
        return quantize(self.path, self.graph, mode, self.calibration, precision, kept, wide)

    def _ops_of(self, layers: Collection[int]) -> set[int]:
        """The layers' ops, and the ops of no layer that would round what passes between those."""
        graph = self.graph
        own = {op for op, layer in self.op_layers.items() if layer in layers}
        own |= {op for op, ended in self.op_ends.items() if not set(ended).isdisjoint(layers)}

        def reached(
            order: Iterable[int],
            takes: Callable[[int], list[int]],
            gives: Callable[[int], list[int]],
        ) -> set[int]:
            tensors, ops = set[int](), set[int]()
            for op in order:
                if op in own or (op not in self.op_layers and tensors.intersection(takes(op))):
                    ops.add(op)
                    tensors.update(gives(op))
            return ops

        downstream = reached(graph.ops, graph.reads, graph.writes)
        upstream = reached(reversed(graph.ops), graph.writes, graph.reads)
        return downstream & upstream


def pair_ops(final: Graph, float_graph: Graph) -> dict[int, int]:
    """The float op for each final op. The quantiser adds conversions, and keeps the ops' order."""
    final_ops, float_ops = (
        [op for op in graph.ops if graph.kind(op) not in CONVERSIONS]
        for graph in (final, float_graph)
    )
    return dict(zip(final_ops, float_ops, strict=True))
