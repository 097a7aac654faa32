"""A user's .tflite file, with inputs for each of its signatures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.analysis.roofline import main_dtype
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.file_rows import file_rows
from jaxprof.backends.tflite.flatbuffer.interpreting import to_input_type
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, ModelFile, read_model
from jaxprof.backends.tflite.flatbuffer.number_types import describe_quantization
from jaxprof.errors import RequestError, did_you_mean, plural
from jaxprof.results.profile import Case, check_layer_count, format_shape
from jaxprof.sources import batch_axis, notation
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.npy import is_npy, read_npy

_MOST_INPUT_VALUES = 2**29


def signatures_of(path: Path, wanted: str | None) -> list[str]:
    """The signatures to measure. A file with no signatures has one entry, with an empty name."""
    graphs = read_model(path, limit_ops=wanted is None).signatures()
    if wanted is not None and wanted not in graphs:
        known = (
            f"It has: {', '.join(graphs)}."
            if any(graphs)
            else "The file has no signatures, so drop --method."
        )
        cause = f"{path} has no signature '{wanted}'."
        raise RequestError(cause, did_you_mean(wanted, graphs) + known)
    return list(graphs) if wanted is None else [wanted]


def with_inputs(
    file: ModelFile, signature: str, given: Sequence[Any], variant: Variant
) -> Deployable:
    """`given` holds arrays, or texts as --input takes them."""
    graphs = file.signatures()
    graph = graphs[signature]
    shown = signature if len(graphs) > 1 else None
    if not graph.ops:
        raise RequestError(
            f"{file.path} has no ops to time.",
            "Give a model with at least one op that depends on its input.",
        )
    check_layer_count(str(file.path), len(graph.ops), "Convert a part of the model.")
    inputs = _inputs(graph, given, variant.batch, variant.size)
    case, quantization = _case(graph, inputs), describe_quantization(graph)
    return Deployable(file, graph, inputs, case, signature=shown, quantization=quantization)


def _case(graph: Graph, inputs: Sequence[Any]) -> Case:
    rows = file_rows(graph, graph.shape)
    given = _with_axes(graph, [x.shape for x in inputs])
    examples = batch_axis.batched_inputs(list(given.values()))
    # Axis 0 of a fixed matrix need not be a batch.
    is_sure = any(
        len(x.shape) > 2 or _shape_signature(graph, tensor)[0] in (-1, 1)
        for tensor, x in given.items()
        if x in examples
    )
    images = [x.shape[1:3] for x in examples if len(x.shape) == 4]
    return Case(
        rows,
        batch=batch_axis.batch_of(list(given.values())) if is_sure else None,
        size=format_shape(images[0]) if images else None,
        dtype=main_dtype(rows),
        framework="tflite",
        weights="model",
        inputs=[f"{format_shape(x.shape)}:{graph.dtype(t)}" for t, x in _paired(graph, inputs)],
    )


def _with_axes(graph: Graph, shapes: Sequence[Sequence[int]]) -> dict[int, batch_axis.InputArray]:
    updates = (graph.reads(op) for op in graph.ops if "DYNAMIC_UPDATE_SLICE" in graph.kind(op))
    caches = (x[0] for x in updates if len(x) > 1 and graph.shape(x[1])[:1] < graph.shape(x[0])[:1])
    roles = dict.fromkeys(caches, batch_axis.CACHE)
    return {
        tensor: batch_axis.InputArray(
            graph.name(tensor), tuple(shape), graph.dtype(tensor), roles.get(tensor)
        )
        for tensor, shape in _paired(graph, shapes)
        if len(shape)
    }


def _paired(graph: Graph, values: Sequence[Any]) -> list[tuple[int, Any]]:
    return list(zip(graph.subgraph.inputs, values, strict=True))


def _inputs(
    graph: Graph, given: Sequence[Any], batch: int | None, size: notation.Size | None
) -> list[Any]:
    count = len(graph.subgraph.inputs)
    if given and len(given) != count:
        wanted = ", ".join(_pattern(graph, tensor) for tensor in graph.subgraph.inputs)
        cause = f"The model takes {plural(count, 'input')}, not {len(given)}."
        raise RequestError(cause, f"Give one --input for each of: {wanted}.")
    generator, arrays, was_resized = np.random.default_rng(0), [], False
    read = list(map(_read_input, given)) if given else [None] * count
    shapes = [
        list(each if isinstance(each, tuple) else getattr(each, "shape", graph.shape(tensor)))
        for tensor, each in _paired(graph, read)
    ]
    current_batch = None
    if batch and any(len(shape) > 1 for shape in shapes):
        current_batch = batch_axis.batch_to_resize(list(_with_axes(graph, shapes).values()))
    for (tensor, each), shape in zip(_paired(graph, read), shapes, strict=True):
        lengths = {}  # the new length of each axis that is resized
        if batch and len(shape) > 1 and shape[0] == current_batch:
            lengths[0] = batch
        if size and len(shape) in (2, 3, 4):
            lengths[1] = size[0]
        if size and len(shape) == 4:
            lengths[2] = size[-1]
        was_resized |= bool(lengths)
        shape = [lengths.get(axis, max(length, 0)) for axis, length in enumerate(shape)]
        _check_shape(graph, tensor, shape)
        if hasattr(each, "__array__"):
            for axis, length in lengths.items():
                each = np.asarray(each).take(np.arange(length), axis, mode="wrap")
            arrays.append(to_input_type(graph, tensor, each))
        else:
            arrays.append(_make_up_input(graph, tensor, shape, generator))
    if (batch or size) and not was_resized:
        raise RequestError("The model has no input to resize.", "Drop --batch and --size.")
    return arrays


def _read_input(given: Any) -> Any:
    """An array, or the shape that a text gives."""
    if not isinstance(given, str):
        return given
    return read_npy(given) if is_npy(given) else notation.parse_input(given)[0]


def _shape_signature(graph: Graph, tensor: int) -> list[int]:
    """The tensor's shape, with -1 for each axis that may have any length."""
    signature = graph.subgraph.tensors[tensor].shapeSignature
    return graph.shape(tensor) if signature is None or not len(signature) else list(signature)


def _pattern(graph: Graph, tensor: int) -> str:
    return format_shape(_shape_signature(graph, tensor)).replace("-1", "N")


def _check_shape(graph: Graph, tensor: int, shape: list[int]) -> None:
    allowed = _shape_signature(graph, tensor)
    fits = all(own in (-1, length) for own, length in zip(allowed, shape, strict=False))
    if len(shape) != len(allowed) or not fits:
        raise RequestError(
            f"The input '{graph.name(tensor)}' is {_pattern(graph, tensor)}, and cannot be "
            f"{format_shape(shape)}.",
            "Only an axis shown as N can change. For other shapes, convert the model again.",
        )
    if np.prod(shape, dtype=float) > _MOST_INPUT_VALUES:
        cause = f"An input of {format_shape(shape)} is too large for TFLite."
        raise RequestError(
            cause, "Lower --batch or --size. If you gave neither, the file is damaged."
        )


def _make_up_input(
    graph: Graph, tensor: int, shape: list[int], generator: np.random.Generator
) -> Any:
    name = graph.dtype(tensor)
    if name == "string":
        return np.full(shape, b"jaxprof")
    if name not in np.sctypeDict or name == "bfloat16":
        cause = f"The input '{graph.name(tensor)}' is of type {name}, which Python cannot supply."
        raise RequestError(cause, "Convert the model with inputs that are plain numbers.")
    dtype = np.dtype(name)
    if dtype.kind in "fc":
        return np.asarray(generator.standard_normal(shape), dtype)
    if graph.quantization(tensor):
        return np.asarray(
            generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape), dtype
        )
    return np.ones(shape, dtype)  # Valid as a token, a length, a count, a divisor and a mask.
