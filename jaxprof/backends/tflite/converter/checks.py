"""The error of a converted file's outputs against JAX's, with the data that it was measured on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from jaxprof.backends.tflite.converter.convert import on_one_cpu
from jaxprof.backends.tflite.converter.example_data import (
    DataOrigin,
    ExampleInput,
    calibration_batches,
    choose_examples,
)
from jaxprof.backends.tflite.converter.lowering.flat_model import FlatModel
from jaxprof.backends.tflite.converter.model_data import load_weights
from jaxprof.backends.tflite.converter.references import OutputErrors
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.flatbuffer.interpreting import invoke, run_once
from jaxprof.errors import RunError, first_line
from jaxprof.graph.ops import Value
from jaxprof.sources.tracing.tracer import TracedModel

_DATA = {
    DataOrigin.GIVEN: "the given input",
    DataOrigin.CALIBRATION: "the first batch of the calibration data",
    DataOrigin.RANDOM: "random data",
    DataOrigin.PLACEHOLDER: "random data in place of a constant input",
}


@dataclass(frozen=True)
class OutputCheck:
    data: str
    error: float | None  # as in the tables: the RMS of the difference over that of JAX's values


def check_outputs(
    traced: TracedModel, deployable: Deployable, calibration: Sequence[Any]
) -> list[OutputCheck]:
    """Checks on all of the calibration data, if any, and on the input that the tables use."""
    assert deployable.conversion
    examples = choose_examples(traced, calibration)
    checks = [OutputCheck(_describe(list(examples.values())), deployable.conversion.rms_error)]
    if calibration:
        checks.insert(0, _check_on_calibration_data(traced, deployable, examples))
    return checks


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
    flat, errors = FlatModel(traced.graph, as_written=True), OutputErrors(deployable.graph)
    stacks = calibration_batches(list(examples.values()))
    with _without_native_log():
        interpreter = run_once(deployable.file.path, deployable.graph, deployable.inputs)
    with on_one_cpu(load_weights(traced, examples)) as weights:

        @jax.jit
        def model(*arrays: Any) -> list[Any]:
            given = dict(zip([*weights, *examples], arrays, strict=True))
            return flat.evaluate(given, list(examples))

        on_device = jax.device_put(list(weights.values()))
        for number, batch in enumerate(zip(*stacks, strict=True)):
            try:
                invoke(interpreter, deployable.graph, batch)
            except RuntimeError as error:
                raise RunError(
                    f"The int8 model fails on batch {number} of the calibration data: "
                    f"{first_line(error)}",
                    "Name that op's layer with --keep-float, or try --quantize dynamic.",
                ) from error
            errors.add(interpreter, model(*on_device, *batch))
    return OutputCheck("all of the calibration data", errors.largest("rms"))


@contextmanager
def _without_native_log() -> Iterator[None]:
    """The runtime announces its delegate on standard error, and has no setting against that."""
    usual, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(usual, 2)
        os.close(usual)
        os.close(nowhere)
