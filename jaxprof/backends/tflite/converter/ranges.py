"""Finds the range of each tensor over the calibration data, and the ops that no range can serve.

It runs in the converter's process. The quantiser's own calibration is not used: it keeps a moving
average, which clips, and it hides the masks that decide which ops must stay float.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxprof.backends.tflite.flatbuffer.interpreting import invoke
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# Attention hides a score with a value of this size or more, beside values that are far smaller.
_MASK, _BESIDE_A_MASK = 1e9, 1e-3
# Each value that these ops give is one of their inputs' values.
_SELECTIONS = ("MAX_POOL_2D", "MAXIMUM", "RESHAPE", "SLICE", "STRIDED_SLICE", "TRANSPOSE")
_PASS_A_MASK_ON = ("ADD", "BROADCAST_TO", "MUL", "RESHAPE", "SELECT", "SELECT_V2", "TRANSPOSE")


@dataclass(frozen=True)
class Range:
    lowest: float
    highest: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.lowest) and math.isfinite(self.highest)

    @property
    def holds_a_mask(self) -> bool:
        """A scale that covered the mask would round every other value to zero."""
        size = max(-self.lowest, self.highest)
        other_end = min(-self.lowest, self.highest)
        return math.isinf(size) or (size >= _MASK and other_end < size * _BESIDE_A_MASK)


@dataclass(frozen=True)
class Calibration:
    ranges: dict[int, Range]  # of the float tensors that int8 can hold, other than constants
    float_tensors: set[int]  # those that int8 cannot hold
    float_ops: set[int]  # those that touch such a tensor, other than to pad for a maximum


def calibrate(path: Path, graph: Graph, batches: Iterable[Sequence[Any]]) -> Calibration:
    """`graph` is that of the float model in the file. A batch has an array for each input."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(path), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    tensors_of = {op: {*graph.reads(op), *graph.writes(op)} for op in graph.ops}
    tensors = set(graph.subgraph.inputs).union(graph.subgraph.outputs, *tensors_of.values())
    empty = {tensor for tensor in tensors if 0 in graph.shape(tensor)}  # The quantiser fails there.
    floats = {tensor for tensor in tensors - empty if graph.dtype(tensor) == "float32"}
    constants = set(filter(graph.is_stored, floats))

    ranges: dict[int, Range] = {}
    for batch in batches:
        invoke(interpreter, graph, batch)
        for tensor in floats - constants:
            ranges[tensor] = _widen(ranges.get(tensor), interpreter.get_tensor(tensor))
    unfit = {t for t, found in ranges.items() if found.holds_a_mask or not found.is_finite}
    # A constant may be NaN without harm: `jnp.take` has one for indices that are out of bounds.
    masks = {t for t in constants if _widen(None, interpreter.get_tensor(t)).holds_a_mask}
    # The calibration data may hide no score, as when no example is padded, and later data may.
    for op in graph.ops:
        if graph.kind(op) in _PASS_A_MASK_ON and masks.intersection(graph.reads(op)):
            masks |= floats.intersection(graph.writes(op))
    unfit |= masks

    paddings = set()
    for op in graph.ops:
        if padded := _padded_for_a_maximum(graph, op, ranges, unfit):
            lowest = ranges[graph.reads(op)[0]].lowest
            ranges |= {tensor: replace(ranges[tensor], lowest=lowest) for tensor in padded}
            unfit -= padded
            paddings.add(op)
    float_tensors = empty | unfit
    return Calibration(
        {tensor: found for tensor, found in ranges.items() if tensor not in unfit},
        float_tensors,
        {op for op in graph.ops if tensors_of[op] & float_tensors} - paddings,
    )


def _widen(so_far: Range | None, values: Any) -> Range:
    """A NaN among the values makes both ends NaN, and they stay so."""
    start = so_far or Range(math.inf, -math.inf)
    return Range(float(values.min(initial=start.lowest)), float(values.max(initial=start.highest)))


def _padded_for_a_maximum(
    graph: Graph, op: int, ranges: Mapping[int, Range], unfit: set[int]
) -> set[int]:
    """The tensors that hold the minus infinity that `op` pads with, if only maxima read them.

    int8 stores that padding as its own lowest value, which a maximum discards just the same.
    """
    if graph.kind(op) != "PADV2" or graph.reads(op)[0] not in ranges or graph.reads(op)[0] in unfit:
        return set()
    padded = {t for t in unfit.intersection(graph.writes(op)) if ranges[t].lowest <= -_MASK}
    for later in graph.ops[op + 1 :]:
        masked = unfit.intersection(graph.reads(later))
        if masked & padded:
            if graph.kind(later) not in _SELECTIONS or masked - padded:
                return set()
            padded |= unfit.intersection(graph.writes(later))
    return padded if padded.isdisjoint(graph.subgraph.outputs) else set()
