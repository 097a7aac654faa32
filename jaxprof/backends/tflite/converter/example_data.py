"""Chooses the data that a conversion is checked on, and the data that calibrates int8."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.convert import is_key
from jaxprof.errors import RequestError
from jaxprof.graph.ops import Value
from jaxprof.results.profile import format_shape
from jaxprof.sources.npy import read_npy
from jaxprof.sources.stand_ins import random_input
from jaxprof.sources.tracing.tracer import TracedModel

_RANDOM_BATCHES = 4


class Origin(enum.Enum):
    GIVEN = enum.auto()
    CALIBRATION = enum.auto()
    RANDOM = enum.auto()  # Only a shape was given.
    PLACEHOLDER = enum.auto()  # Random too: what was given holds one value throughout.


@dataclass(frozen=True)
class Example:
    """One input of the file."""

    array: Any  # what the conversion is checked on, and the tables' errors are measured on
    origin: Origin
    calibration: Any = None  # a stack of batches, if the user gave one

    @property
    def is_calibrated_at_random(self) -> bool:
        """An input of zeros, such as a first state, has no range of its own to calibrate on."""
        is_real = self.origin is Origin.GIVEN and not _is_float_zeros(self.array)
        return self.calibration is None and not is_real


def choose_examples(traced: TracedModel, calibration: Sequence[Any]) -> dict[Value, Example]:
    """Each input gets the real data that was given for it, or else calibration data, or noise."""
    values = traced.graph.block.inputs[len(traced.model.weights.items) :]
    arrays = {
        value: np.asarray(array, value.aval.dtype)
        for value, array in zip(values, traced.inputs.data(), strict=True)
        if not is_key(value)
    }
    if not arrays:
        raise RequestError("The model has no array input, so it is a constant.", "Give it --input.")
    given = {values[position] for position in traced.inputs.originals}
    placeholders = _placeholders(arrays, given)
    stacks = dict(zip(arrays, _read(calibration, list(arrays.values())), strict=False))

    examples, generator = {}, np.random.default_rng(0)
    for value, array in arrays.items():
        if value in given and value not in placeholders:
            examples[value] = Example(array, Origin.GIVEN, stacks.get(value))
        elif value in stacks:  # Random data would not be what the model was calibrated for.
            examples[value] = Example(stacks[value][0], Origin.CALIBRATION, stacks[value])
        elif value in placeholders:
            examples[value] = Example(random_input(value.aval, generator), Origin.PLACEHOLDER)
        else:
            examples[value] = Example(array, Origin.RANDOM)
    return examples


def calibration_batches(examples: Sequence[Example]) -> list[Any]:
    """For each input, a stack of batches. A shorter stack is repeated, so none loses a batch."""
    lengths = [len(each.calibration) for each in examples if each.calibration is not None]
    count, generator = max(lengths, default=_RANDOM_BATCHES), np.random.default_rng(1)
    stacks = []
    for example in examples:
        if example.is_calibrated_at_random:
            draws = [random_input(example.array, generator) for _ in range(max(count - 1, 1))]
            stack = np.stack([example.array, *draws])[-count:]
        else:
            stack = example.array[None] if example.calibration is None else example.calibration
        stacks.append(_repeated(stack, count))
    return stacks


def _placeholders(arrays: Mapping[Value, Any], given: set[Value]) -> set[Value]:
    """The inputs that only show a shape, as `jnp.zeros(shape)` and `jnp.ones(shape)` usually do.

    The first input decides, since beside real data a state of zeros is real too. A mask of ones
    and an index of zero mean something, and so does a single value other than zero.
    """
    first, array = next(iter(arrays.items()))
    if first not in given or not array.size or (array != array.flat[0]).any():
        return set()
    found = {value for value in given.intersection(arrays) if _is_float_zeros(arrays[value])}
    return found | {first} if array.size > 1 or not array.any() else found


def _is_float_zeros(array: Any) -> bool:
    """A scalar is left out: that is a setting, such as a rate of dropout."""
    return bool(array.dtype.kind == "f" and array.ndim and array.size and not array.any())


def _repeated(array: Any, length: int) -> Any:
    return array if len(array) == length else array.take(np.arange(length), 0, mode="wrap")


def _read(calibration: Sequence[Any], inputs: Sequence[Any]) -> Iterator[Any]:
    """For each of the first inputs, a stack of batches of its shape."""
    if len(calibration) > len(inputs):
        cause = f"There are {len(calibration)} calibration files, and the model has fewer inputs."
        raise RequestError(cause, "Give one for each input, with all of its examples on axis 0.")
    for source, like in zip(calibration, inputs, strict=False):
        is_array = hasattr(source, "__array__")
        data = np.asarray(source) if is_array else read_npy(str(source), "calibration data")
        name = "The calibration data" if is_array else str(source)
        if data.size and like.ndim and data.shape[1:] == like.shape[1:] and data.ndim == like.ndim:
            wanted = math.ceil(len(data) / len(like)) * len(like)
            data = _repeated(data, wanted).reshape(-1, *like.shape)
        if data.shape[1:] != like.shape or not data.size or not data.ndim:
            raise RequestError(
                f"{name} is {format_shape(data.shape)}, "
                f"and the input is {format_shape(like.shape)}.",
                f"Stack the examples on axis 0, as in {format_shape([100, *like.shape[1:]])}.",
            )
        if (data.dtype.kind == "f") != (like.dtype.kind == "f") or not np.isfinite(data).all():
            found = data.dtype if np.isfinite(data).all() else "NaN or infinity"
            raise RequestError(
                f"{name} holds {found}, and the model takes finite {like.dtype}.",
                "Save the examples as the model gets them, after any preprocessing.",
            )
        yield data.astype(like.dtype, copy=False)
