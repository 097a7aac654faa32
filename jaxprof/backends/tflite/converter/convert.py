"""Exports a layer graph with JAX's values for it, and has the converter's process convert it."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxprof.backends.branch_counts import count_branches
from jaxprof.backends.tflite.converter import cache, failures
from jaxprof.backends.tflite.converter.conversion import Conversion, ConversionJob, Precision
from jaxprof.backends.tflite.converter.lowering.flat_model import FlatModel
from jaxprof.data.array_files import save_rows
from jaxprof.errors import RequestError, RunError, first_line
from jaxprof.graph.counting import CountingModel
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.results.machine import installed_version
from jaxprof.version import __version__

# Float32 rounding stays below the first, and nothing but a fault reaches the second.
USUAL_ERROR, _WRONG_ERROR = 1e-4, 1e-2
_MOST_BYTES = 2**31 - 2**24
_TOOLS = ("litert-converter", "ai-edge-quantizer", "ai-edge-litert", "jax")


@dataclass(frozen=True)
class ConversionInput:
    graph: LayerGraph
    weights: Mapping[Value, Any]  # all that is fixed in the file
    inputs: Mapping[Value, Any]
    examples: Sequence[Any] = ()  # for each input, batches to calibrate on
    quantize: str | None = None
    precision: Precision = field(default_factory=Precision)
    keeps_float_model: bool = False
    expected: Sequence[Any] = ()  # if rules made the graph, the outputs of the model as written


def convert(source: ConversionInput) -> tuple[Path, Conversion]:
    """Returns the folder that holds the converted file, and the conversion's record."""
    if not installed_version("litert-converter"):
        raise RequestError(
            "Converting to TFLite needs litert-converter, which is not installed.",
            'Run: pip install "jaxprof[edge]". It has wheels for Python 3.11 to 3.14, on x86-64 '
            "Linux and ARM macOS. Elsewhere, give a .tflite file that `jaxprof convert` wrote.",
        )
    if (size := sum(value.nbytes for value in source.weights)) > _MOST_BYTES:
        raise RequestError(
            f"The weights take {size / 1e9:.1f} GB, and a .tflite file holds at most 2.1 GB.",
            "Profile fewer of the model's blocks, or use --device cpu.",
        )
    with on_one_cpu(source.weights) as weights:
        source = replace(source, weights=weights)
        folder, conversion = cache.get_or_convert(
            _cache_key(source), lambda result: _convert_into(source, result)
        )
    if (conversion.float_error or 0) > _WRONG_ERROR:
        raise _wrong_output_error(source.graph, conversion)
    return folder, conversion


@contextmanager
def on_one_cpu(weights: Mapping[Value, Any]) -> Iterator[dict[Value, Any]]:
    """Runs JAX with no mesh, since the converter cannot read shardings. Yields weights to suit."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        cause = "A conversion is checked on the CPU, but JAX's CPU backend is disabled."
        raise RequestError(cause, "Add cpu to JAX_PLATFORMS, or unset it.") from error
    with jax.default_device(cpu), jax.set_mesh(None):
        yield {value: _copy_off_mesh(x) if is_key(value) else x for value, x in weights.items()}


def _copy_off_mesh(keys: Any) -> Any:
    data = jax.numpy.asarray(np.asarray(jax.random.key_data(keys)))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(keys))


def _wrong_output_error(graph: LayerGraph, conversion: Conversion) -> RunError:
    error = conversion.float_error or 0
    how = "is not finite" if math.isinf(error) else f"is off by {error:.0%} of its range"
    where = conversion.first_unmatched
    after = "" if where is None else f" The first layer that differs is {graph.layers[where].name}."
    return RunError(
        f"The converted model does not compute what JAX does: its output {how}.{after}",
        failures.REWRITE_ADVICE,
    )


def _cache_key(source: ConversionInput) -> str:
    """A digest of all that the result depends on, this back end's own code included."""
    flat = FlatModel(source.graph, quantize=source.quantize)
    values = [*source.weights, *source.inputs]

    def model(*arrays: Any) -> list[Any]:
        return flat.evaluate(dict(zip(values, arrays, strict=True)), list(source.inputs))

    shapes = [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in values]
    with jax.default_matmul_precision(None):
        text = jax.jit(model).lower(*shapes).as_text()
    names = [layer.name for layer in source.graph.layers]
    facts = [text, flat.calls, names, source.quantize, source.precision, source.keeps_float_model]
    facts += [__version__, *map(installed_version, _TOOLS)]
    digest = hashlib.sha256(repr(facts).encode(errors="replace"))
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    for array in chain(source.weights.values(), source.inputs.values(), *source.examples):
        holds_keys = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
        plain = np.ascontiguousarray(jax.random.key_data(array) if holds_keys else array)
        digest.update(plain.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]


def _convert_into(source: ConversionInput, result: Path) -> None:
    graph, flat = source.graph, FlatModel(source.graph, quantize=source.quantize)

    def model(*arrays: Any) -> list[Any]:
        inputs = dict(zip(source.inputs, arrays, strict=True))
        return flat.evaluate({**source.weights, **inputs}, list(inputs))

    def export_alone(layer: Layer) -> bytes:
        if any(map(is_key, (*layer.piece.inputs, *layer.piece.outputs))):
            return b""  # In the whole model, what the layer draws is a constant.
        return _export(partial(FlatModel(graph).evaluate_alone, layer), layer.piece.inputs)

    with tempfile.TemporaryDirectory(prefix="work-", dir=result) as name:
        work = Path(name)
        try:
            (work / "model.stablehlo").write_bytes(_export(model, list(source.inputs)))
        except failures.EXPORT_ERRORS as error:
            raise failures.find_failing_layer(
                graph, export_alone, work, first_line(error)
            ) from error
        _save_arrays(source, work)
        ConversionJob(
            calls=flat.calls,
            output_calls=flat.output_calls,
            layer_names=[layer.name for layer in graph.layers],
            quantize=source.quantize,
            precision=source.precision,
            keeps_float_model=source.keeps_float_model,
        ).save(work)
        done = failures.run_converter(work, result)
        if done.returncode:
            raise failures.explain(graph, flat.calls, done, export_alone, work)


def outputs_of(
    graph: LayerGraph, weights: Mapping[Value, Any], inputs: Mapping[Value, Any]
) -> list[Any]:
    """JAX's outputs of the model as it is written."""
    flat = FlatModel(graph, as_written=True)
    with on_one_cpu(weights) as own:
        given = {**own, **inputs}
        model = jax.jit(lambda *x: flat.evaluate(dict(zip(given, x, strict=True)), list(inputs)))
        return list(map(np.asarray, model(*given.values())))


def is_key(value: Value) -> bool:
    return bool(jax.numpy.issubdtype(value.aval.dtype, jax.dtypes.prng_key))


def _export(function: Callable[..., Any], values: Sequence[Value]) -> bytes:
    shapes = [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in values]
    jitted = jax.jit(function, keep_unused=True)
    return bytes(jax.export.export(jitted, platforms=["cpu"])(*shapes).mlir_module_serialized)


def _save_arrays(source: ConversionInput, work: Path) -> None:
    """Saves the inputs, the calibration data, and JAX's outputs of the model and of each call."""
    flat, given = FlatModel(source.graph, as_written=True), {**source.weights, **source.inputs}

    def every_output(*arrays: Any) -> tuple[list[Any], list[list[Any]]]:
        outputs = flat.evaluate(dict(zip(given, arrays, strict=True)), list(source.inputs))
        wanted = [
            [x for x in arrays if call.varies and jax.numpy.result_type(x) == np.float32]
            for call, arrays in zip(flat.calls, flat.layer_outputs, strict=True)
        ]
        return outputs, wanted

    if (counting := CountingModel(source.graph)).loops:  # Counting stops an endless loop.
        operands = [given[value] for value in source.graph.whole.inputs]
        count_branches(source.graph, counting, jax.jit(counting), operands)
    outputs, of_calls = jax.jit(every_output)(*given.values())
    outputs = list(source.expected) or outputs
    named = {"input": source.inputs.values(), "output": outputs}
    for position, stack in enumerate(source.examples):
        save_rows(work / f"calibration-{position}.npy", stack, len(stack))
    named |= {f"layer-{number}": arrays for number, arrays in enumerate(of_calls)}
    for prefix, arrays in named.items():
        for position, array in enumerate(arrays):
            np.save(work / f"{prefix}-{position}.npy", array, allow_pickle=False)
