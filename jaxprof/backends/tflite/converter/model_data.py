"""Converts a traced model, with the data to check and to calibrate it on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.applying_rules import apply_rules
from jaxprof.backends.tflite.converter.conversion import MODEL, Conversion
from jaxprof.backends.tflite.converter.convert import (
    USUAL_ERROR,
    ConversionInput,
    convert,
    is_key,
    outputs_of,
)
from jaxprof.backends.tflite.converter.example_data import (
    DataOrigin,
    ExampleInput,
    calibration_batches,
    choose_examples,
    read_calibration,
)
from jaxprof.backends.tflite.converter.float_parts import FloatParts, float_parts, precision_of
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.interpreting import to_input_type
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model
from jaxprof.data.calibration import CalibrationData
from jaxprof.errors import OutOfMemory, RequestError, first_few
from jaxprof.free_memory import require_memory
from jaxprof.graph import internals
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import describe_mesh
from jaxprof.options.groups import EdgeOptions
from jaxprof.results.profile import Case, Notice
from jaxprof.sources.notation import TRAINING_SWITCHES
from jaxprof.sources.tracing.departures import departure
from jaxprof.sources.tracing.static_case import static_case
from jaxprof.sources.tracing.tracer import TracedModel


def convert_model(
    traced: TracedModel,
    quantize: str | None,
    calibration: CalibrationData,
    edge: EdgeOptions,
    keeps_float_model: bool = False,
) -> Deployable:
    if traced.is_train_step:
        cause = f"{traced.name} takes a gradient, and TFLite only runs a forward pass."
        raise RequestError(cause, "Give the model itself, or use --device cpu or gpu.")
    dropped = list(_dropped_shardings(traced))
    original, rules = traced, edge.rules
    if rules:
        traced = apply_rules(traced, rules)
    names = [layer.name for layer in traced.graph.layers]
    precision = precision_of(edge, quantize, names)
    _check_memory(traced.graph)
    chosen = choose_examples(traced, calibration)
    inputs, examples = {v: each.array for v, each in chosen.items()}, list(chosen.values())
    batches = calibration_batches(examples) if quantize == "int8" else []
    weights = load_weights(traced, inputs)
    folder, conversion = convert(
        ConversionInput(
            graph=traced.graph,
            weights=weights,
            inputs=inputs,
            examples=batches,
            quantize=quantize,
            precision=precision,
            keeps_float_model=keeps_float_model,
            expected=outputs_of(original.graph, load_weights(original, inputs), inputs)
            if rules
            else (),
        )
    )
    file = read_model(folder / MODEL)
    graph, case = Graph(file.model), replace(static_case(traced), quantize=quantize)
    warnings = [*case.warnings, *dropped, *_data_warnings(case, examples)]
    warnings += [*_conversion_warnings(case, graph, conversion), *_training_mode_warnings(traced)]
    notes = [*case.notes, *_notes(case, examples, float_parts(case, graph, conversion))]
    own_errors = dict(zip(names, conversion.own_errors, strict=True))
    rows = [replace(row, own_error=own_errors.get(row.layer)) for row in case.rows]
    fed = [
        to_input_type(graph, t, x)
        for t, x in zip(graph.subgraph.inputs, inputs.values(), strict=True)
    ]
    read = read_calibration(traced, calibration)
    warnings += read.warnings
    case = replace(
        case, rows=rows, warnings=warnings, notes=notes, preprocessing=read.preprocessing
    )
    return Deployable(file=file, graph=graph, inputs=fed, case=case, conversion=conversion)


def load_weights(traced: TracedModel, inputs: Collection[Value]) -> dict[Value, Any]:
    """All that the graph reads besides these inputs."""
    return {
        value: load() if is_key(value) else np.asarray(load(), value.aval.dtype)
        for value, load in traced.loaders().items()
        if value not in inputs
    }


def _training_mode_warnings(traced: TracedModel) -> Iterator[Notice]:
    name, is_training = traced.switch or (None, traced.model.mode == "training")
    calls = {"nnx": "model.eval()", "equinox": "eqx.nn.inference_mode(model)"}
    call = calls.get(traced.model.framework, "it in that mode")
    if is_training:
        fix = f"For inference, call {call} first."
        if name:
            fix = f"For inference, pass --call-arg {name}={not TRAINING_SWITCHES[name]}."
        yield Notice(
            "training-mode",
            f"{traced.name} is in training mode, and so is the file: batch norms use the batch's "
            "own statistics, and dropout drops the same values in every call.",
            fix,
        )


def _dropped_shardings(traced: TracedModel) -> Iterator[Notice]:
    if not (shardings := traced.graph.shardings):
        return
    mesh = describe_mesh(shardings.mesh)
    if any(internals.has_shard_map(op.equation) for op in traced.graph.whole.ops):
        raise RequestError(
            f"{traced.name} has a shard_map or a pmap over {mesh}, and TFLite runs on one device.",
            "Give a version of the model that runs on one device.",
        )
    yield departure(
        "shardings",
        f"TFLite runs it on one device, without its shardings over {mesh}.",
        "The times are for the unsharded arrays, and include no communication.",
    )


def _check_memory(graph: LayerGraph) -> None:
    """Checking a conversion holds every layer's output at once, in JAX and again in TFLite."""
    made = sum(v.nbytes * layer.calls for layer in graph.layers for v in layer.piece.outputs)
    try:
        require_memory(sum(value.nbytes for value in graph.whole.inputs) + 2 * made)
    except MemoryError as error:
        cause = f"This machine has too little memory to convert the model: {error}"
        raise OutOfMemory(cause, "Lower --batch or --size.") from None


def _data_warnings(case: Case, examples: Sequence[ExampleInput]) -> Iterator[Notice]:
    drawn = [f"input_{i}" for i, each in enumerate(examples) if each.is_calibrated_at_random]
    random = {}
    if case.quantize and case.weights == "random":
        random["weights"] = "--weights PATH"
    if case.quantize == "int8" and len(drawn) == len(examples):
        random["calibration data"] = "--calibration FILE.npy"
    elif case.quantize == "int8" and drawn:
        random[f"calibration data for {first_few(drawn)}"] = "a --calibration file for each input"
    if random:
        yield Notice(
            "random-quantization",
            f"The errors of this {case.quantize} model mean little: its {' and its '.join(random)} "
            "are random. Its times are still valid.",
            f"For errors that you can act on, pass {' and '.join(random.values())}.",
        )
    if case.quantize == "int8" and not drawn and all(x.calibration is None for x in examples):
        yield Notice(
            "calibrated-on-input",
            "The model was calibrated on the one input that it is checked on, so its errors look "
            "smaller than they are.",
            "Pass --calibration FILE.npy with a hundred or so real examples.",
        )


def _notes(case: Case, examples: Sequence[ExampleInput], floats: FloatParts) -> Iterator[str]:
    replaced = [f"input_{i}" for i, x in enumerate(examples) if x.origin is DataOrigin.PLACEHOLDER]
    if replaced:
        yield f"Random data replaced {first_few(replaced)}, whose values were all the same."
    if floats.weight_bytes and case.quantize != "int8":  # For int8, the table names the layers.
        yield f"The weights of these layers stayed float: {first_few(list(floats.weight_bytes))}."


def _conversion_warnings(case: Case, graph: Graph, conversion: Conversion) -> Iterator[Notice]:
    error = conversion.float_error
    if error is None:
        yield Notice(
            "unchecked-conversion",
            "The conversion could not be checked: JAX's own output is not finite, or is all zero.",
            "Give real data with --input FILE.npy, and trained weights with --weights.",
        )
    elif error > USUAL_ERROR:
        yield Notice(
            "conversion-differs",
            f"In float32, TFLite's output differs from JAX's by {error:.1e} of its range.",
            "The model may amplify rounding errors. The Error column shows where they grow.",
        )
    newer = {op: graph.kind(op) for op in graph.ops if graph.kind(op).startswith("STABLEHLO")}
    layers = [case.rows[i].layer for op in newer if (i := conversion.op_layers[op]) is not None]
    if newer:
        yield Notice(
            "needs-litert",
            f"{first_few(list(dict.fromkeys(layers))) or 'The model'} became "
            f"{first_few(sorted(set(newer.values())))}, which tflite-runtime cannot load.",
            "Use ai-edge-litert on the board, or rewrite that layer with other operations.",
        )
