"""Calibrates and quantises a converted model.

The quantiser's own calibration is not used: it keeps a moving average, which clips, and it hides
the masks that decide which ops must stay float.
"""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.conversion import Precision
from jaxprof.backends.tflite.converter.graph_edits import INNER_TENSOR
from jaxprof.backends.tflite.flatbuffer.interpreting import invoke, without_native_log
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
    ranges: dict[int, Range]  # for the float tensors that int8 can hold, other than constants
    float_tensors: set[int]  # the tensors that int8 cannot hold
    float_ops: set[int]  # the ops that touch such a tensor, other than to pad for a maximum
    # By the name of a method, the narrower ranges that it gives to some of the tensors.
    narrowed: dict[str, dict[int, Range]] = field(default_factory=dict)


def keeping_all_tensors(path: Path) -> Any:
    """An interpreter that has each tensor's values after a call."""
    from ai_edge_litert.interpreter import Interpreter

    with without_native_log(), warnings.catch_warnings(action="ignore"):  # about its memory
        interpreter = Interpreter(model_path=str(path), experimental_preserve_all_tensors=True)
        interpreter.allocate_tensors()
    return interpreter


def calibrate(path: Path, graph: Graph, batches: Iterable[Sequence[Any]]) -> Calibration:
    """Finds each tensor's range over the batches, and the ops that no range can serve.

    `graph` is the float model in the file at `path`. A batch has an array for each input.
    """
    interpreter = keeping_all_tensors(path)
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
    # A constant may be NaN without harm: `jnp.take` has a NaN for indices that are out of bounds.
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


def quantize(
    path: Path,
    graph: Graph,
    mode: str,
    calibration: Calibration | None,
    precision: Precision,
    kept: Collection[int],
    wide: Collection[int],
) -> bytes:
    """`graph` is the model at `path`. Only int8 is calibrated.

    The ops in `kept` stay float, and those in `wide` get 16-bit activations.
    """
    from ai_edge_quantizer import algorithm_manager, qtyping, quantizer, recipe

    algorithms, kinds = algorithm_manager.AlgorithmName, qtyping.TFLOperationName
    recipes = {"int8": recipe.static_wi8_ai8, "dynamic": recipe.dynamic_wi8_afp32}
    recipes["int4"] = recipe.dynamic_wi4_afp32
    job = quantizer.Quantizer(path, recipes[mode]() if mode in recipes else None)
    if mode == "int4" and precision.ranges:
        for kind in (kinds.FULLY_CONNECTED, kinds.CONV_2D, kinds.EMBEDDING_LOOKUP):
            job.add_dynamic_config(".*", kind, 4, algorithm_key=algorithms.OCTAV)
    for op in filter(graph.writes, wide):
        job.add_static_config(_scope_of(graph, op), kinds.ALL_SUPPORTED, 16, 8)
    if mode == "fp16":
        casting = algorithms.FLOAT_CASTING
        job.add_weight_only_config(".*", kinds.ALL_SUPPORTED, 16, algorithm_key=casting)

    def keep_float(scope: str, kind: Any = kinds.ALL_SUPPORTED) -> None:
        job.update_quantization_recipe(scope, kind, None, algorithms.NO_QUANTIZE)

    # The runtime's BATCH_MATMUL gives zeros for weights with a scale per channel. It also takes no
    # int8 on the left beside a float on the right.
    one_scale = qtyping.QuantGranularity.TENSORWISE
    for op in graph.ops:
        if graph.kind(op) != "BATCH_MATMUL":
            continue
        left, right = map(graph.is_stored, graph.reads(op))
        if mode == "int8" and (left or right):
            bits = 16 if op in wide else 8
            job.add_static_config(_scope_of(graph, op), kinds.BATCH_MATMUL, bits, 8, one_scale)
        elif left:
            keep_float(_scope_of(graph, op))
        elif mode == "dynamic" and right:
            job.add_dynamic_config(_scope_of(graph, op), kinds.BATCH_MATMUL, 8, one_scale)

    if mode == "int8":  # A tied table, which gets a scale for each row as its dense layer does.
        job.add_dynamic_config(".*", kinds.EMBEDDING_LOOKUP, 8)
    keep_float(f"^{re.escape(INNER_TENSOR)}:")
    float_ops = {*kept, *calibration.float_ops} if calibration else set(kept)
    for op in filter(graph.writes, float_ops):
        keep_float(_scope_of(graph, op))
    ranges = None
    if calibration:
        # The quantiser takes all of the inputs for one op, and all of the outputs for another.
        ends = {kinds.INPUT: graph.subgraph.inputs, kinds.OUTPUT: graph.subgraph.outputs}
        asked = precision.has_float_inputs, precision.has_float_outputs
        for (kind, tensors), is_asked in zip(ends.items(), asked, strict=True):
            if is_asked or not calibration.float_tensors.isdisjoint(tensors):
                keep_float(".*", kind)
        # 16 bits have steps to spare, so nothing is gained by clipping there.
        whole = {tensor for op in wide for tensor in (*graph.reads(op), *graph.writes(op))}
        narrowed = calibration.narrowed[precision.ranges] if precision.ranges else {}
        chosen = calibration.ranges | {t: x for t, x in narrowed.items() if t not in whole}
        ranges = {
            graph.name(tensor): {
                "min": np.full([1] * len(graph.shape(tensor)), found.lowest, np.float32),
                "max": np.full([1] * len(graph.shape(tensor)), found.highest, np.float32),
            }
            for tensor, found in chosen.items()
        }
    with warnings.catch_warnings(action="ignore"):  # of its interpreter
        done = job.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
    return bytes(done.quantized_model)


def _scope_of(graph: Graph, op: int) -> str:
    """The quantiser finds an op by its outputs' names."""
    return f"^{re.escape(graph.name(graph.writes(op)[0]))}(;|$)"
