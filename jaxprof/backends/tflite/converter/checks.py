"""The error of a converted file's outputs against JAX's, with the data that it was measured on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxprof.backends.tflite.converter.convert import on_one_cpu
from jaxprof.backends.tflite.converter.example_data import (
    DataOrigin,
    ExampleInput,
    calibration_batches,
    choose_examples,
    input_types,
)
from jaxprof.backends.tflite.converter.lowering.flat_model import FlatModel
from jaxprof.backends.tflite.converter.model_data import load_weights
from jaxprof.backends.tflite.converter.references import OutputErrors
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.interpreting import invoke, run_once, without_native_log
from jaxprof.backends.tflite.judging import Judge, Reference
from jaxprof.data.calibration import CalibrationData
from jaxprof.errors import RunError, first_line
from jaxprof.graph.ops import Value
from jaxprof.options.groups import EdgeOptions
from jaxprof.sources.tracing.tracer import TracedModel

_DATA = {
    DataOrigin.GIVEN: "the given input",
    DataOrigin.CALIBRATION: "the first batch of the calibration data",
    DataOrigin.DATA: "one batch of the data",
    DataOrigin.RANDOM: "random data",
    DataOrigin.PLACEHOLDER: "random data in place of a constant input",
}


@dataclass(frozen=True)
class OutputCheck:
    data: str
    error: float | None  # as in the tables: the RMS of the difference over that of JAX's values


def check_outputs(
    traced: TracedModel, deployable: Deployable, calibration: CalibrationData
) -> list[OutputCheck]:
    """Checks on all of --data and --calibration, if given, and on the input that the tables use."""
    assert deployable.conversion
    examples = choose_examples(traced, calibration)
    checks = [OutputCheck(_describe(list(examples.values())), deployable.conversion.rms_error)]
    if calibration and not calibration.is_sample:
        checks.insert(0, _check_on_calibration_data(traced, deployable, examples))
    if quality := deployable.case.quality:
        error = quality.error if quality.is_finite else math.inf
        checks.insert(0, OutputCheck(f"all of {quality.data}", error))
    return checks


def judge_of_model(traced: TracedModel, edge: EdgeOptions) -> Judge:
    """For --data, with JAX's outputs as those of the float model."""
    examples = choose_examples(traced, CalibrationData())
    given = [x.array if x.origin is DataOrigin.GIVEN else None for x in examples.values()]
    return Judge(edge, input_types(traced), given, _in_jax(traced, list(examples)))


def _in_jax(traced: TracedModel, inputs: Sequence[Value]) -> Reference:
    """The weights are loaded for the first call."""
    flat = FlatModel(traced.graph, as_written=True)

    @cache
    def weights() -> dict[Value, Any]:
        with on_one_cpu(load_weights(traced, inputs)) as loaded:
            return {value: jax.device_put(array) for value, array in loaded.items()}

    @jax.jit
    def model(*arrays: Any) -> list[Any]:
        return flat.evaluate(dict(zip([*weights(), *inputs], arrays, strict=True)), list(inputs))

    def call(arrays: Sequence[Any]) -> list[Any]:
        with on_one_cpu({}):
            return list(map(np.asarray, model(*weights().values(), *arrays)))

    return call


def _describe(examples: Sequence[ExampleInput]) -> str:
    names: dict[DataOrigin, list[str]] = {}
    for position, example in enumerate(examples):
        names.setdefault(example.origin, []).append(f"input_{position}")
    if len(names) == 1:
        return _DATA[examples[0].origin]
    return " and ".join(f"{_DATA[origin]} ({', '.join(each)})" for origin, each in names.items())


def _check_on_calibration_data(
    traced: TracedModel, deployable: Deployable, examples: Mapping[Value, ExampleInput]
) -> OutputCheck:
    in_jax, errors = _in_jax(traced, list(examples)), OutputErrors(deployable.graph)
    stacks = calibration_batches(list(examples.values()))
    with without_native_log():
        interpreter = run_once(deployable.file.path, deployable.graph, deployable.inputs)
    for number, batch in enumerate(zip(*stacks, strict=True)):
        try:
            invoke(interpreter, deployable.graph, batch)
        except RuntimeError as error:
            raise RunError(
                f"The int8 model fails on batch {number} of the calibration data: "
                f"{first_line(error)}",
                "Name that op's layer with --keep-float, or try --quantize dynamic.",
            ) from error
        errors.add(interpreter, in_jax(batch))
    return OutputCheck("all of the calibration data", errors.largest("rms"))
