"""What stays in float32 in a quantised model: the layers that are named, and what is found."""

import difflib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jaxprof.backends.tflite.converter.conversion import Conversion, Precision
from jaxprof.backends.tflite.flatbuffer.model_file import CONVERSIONS, Graph
from jaxprof.backends.tflite.runtime import has_ranges
from jaxprof.errors import RequestError
from jaxprof.options.groups import EdgeOptions
from jaxprof.results.profile import LAYOUT_ROW, Case
from jaxprof.sources.notation import INPUT_TENSORS, MIN_MAX, OUTPUT_TENSORS


def precision_of(edge: EdgeOptions, quantize: str | None, names: Sequence[str]) -> Precision:
    """What the options ask of one mode. `names` are the layers'."""
    if not quantize:
        return Precision()
    ends = INPUT_TENSORS, OUTPUT_TENSORS
    parts = [
        part.strip()
        for given in edge.keep_float
        for part in ([given] if given in names else given.split(","))
    ]
    wide = kept_layers(edge.keep_int16, names, "--keep-int16") if quantize == "int8" else []
    is_narrowed = edge.ranges and edge.ranges != MIN_MAX and has_ranges(quantize, edge.ranges)
    return Precision(
        float_layers=kept_layers([part for part in parts if part not in ends], names),
        int16_layers=wide,
        has_float_inputs=INPUT_TENSORS in parts,
        has_float_outputs=OUTPUT_TENSORS in parts,
        ranges=edge.ranges if is_narrowed else None,
    )


def kept_layers(
    patterns: Sequence[str], names: Sequence[str], flag: str = "--keep-float"
) -> list[int]:
    """The positions in `names` of the layers that the option `flag` names.

    A pattern is a layer's name or a module's, with * and ? as wildcards.
    """
    kept: set[int] = set()
    for given in patterns:
        for pattern in [given] if given in names else given.split(","):
            found = _matching(pattern.strip().rstrip("/"), names)
            if not found:
                nearest = difflib.get_close_matches(pattern, dict.fromkeys(names), n=5, cutoff=0)
                raise RequestError(
                    f"{flag} '{pattern}' matches no layer.",
                    f"The nearest are: {', '.join(nearest)}. `jaxprof summary` lists them all.",
                )
            kept.update(found)
    return sorted(kept)


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    """The pattern is first tried as a plain name, since a name may hold brackets."""
    exact = [i for i, name in enumerate(names) if f"{name}/".startswith(f"{pattern}/")]
    wild = pattern, f"{pattern}/*"
    return exact or [i for i, name in enumerate(names) if any(fnmatchcase(name, x) for x in wild)]


@dataclass(frozen=True)
class FloatParts:
    """What a quantised model still computes or stores in float32, by layer."""

    ops: dict[str, list[str]]  # the ops' kinds; only for int8, as other modes compute in float
    weight_bytes: dict[str, int]  # the largest first


def float_parts(case: Case, graph: Graph, conversion: Conversion) -> FloatParts:
    if not case.quantize:
        return FloatParts(ops={}, weight_bytes={})
    ops: dict[str, list[str]] = {}
    weight_bytes: Counter[str] = Counter()
    counted: set[int] = set()
    for op, layer in enumerate(conversion.op_layers):
        name = LAYOUT_ROW if layer is None else case.rows[layer].layer
        kind = graph.kind(op)
        floats = {t for t in graph.reads(op) + graph.writes(op) if graph.dtype(t) == "float32"}
        if case.quantize == "int8" and floats and kind not in (*CONVERSIONS, *ops.get(name, ())):
            ops.setdefault(name, []).append(kind)
        for tensor in floats - counted:
            if graph.data(tensor) is not None and not _is_bias_or_scale(graph, op, tensor):
                weight_bytes[name] += graph.data(tensor).size
                counted.add(tensor)
    return FloatParts(ops, dict(weight_bytes.most_common()))


def _is_bias_or_scale(graph: Graph, op: int, tensor: int) -> bool:
    """A bias or a scale has at most a value for each channel, and is float beside float values."""
    lengths = [length for result in graph.writes(op) for length in graph.shape(result)]
    return math.prod(graph.shape(tensor)) <= max(lengths, default=1)
