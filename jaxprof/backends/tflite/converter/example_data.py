"""Chooses the data that a conversion is checked on, and the data that calibrates int8."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.convert import is_key
from jaxprof.data.calibration import CalibrationBatches, CalibrationData
from jaxprof.data.preprocessing import InputType
from jaxprof.errors import RequestError, first_few
from jaxprof.graph.ops import Value
from jaxprof.sources.random_arrays import random_input
from jaxprof.sources.tracing.tracer import TracedModel

_RANDOM_BATCHES, _MOST_RANDOM_BATCHES = 4, 32


class DataOrigin(enum.Enum):
    GIVEN = enum.auto()
    CALIBRATION = enum.auto()
    DATA = enum.auto()
    RANDOM = enum.auto()  # Only a shape was given.
    PLACEHOLDER = enum.auto()  # Random too: what was given holds one value throughout.


@dataclass(frozen=True)
class ExampleInput:
    """One input of the file."""

    name: str  # of the model's argument
    array: Any  # what the conversion is checked on, and the tables' errors are measured on
    origin: DataOrigin
    calibration: Any = None  # a stack of batches, if the user gave any

    @property
    def is_calibrated_at_random(self) -> bool:
        """One value throughout, as in a first state or a mask of ones, shows no input's range."""
        is_uniform = self.array.size > 1 and (self.array == self.array.flat[0]).all()
        is_real = self.origin is DataOrigin.GIVEN and not (
            is_uniform or _is_float_zeros(self.array)
        )
        return self.calibration is None and not is_real

    @property
    def is_full_mask(self) -> bool:
        is_mask = self.array.dtype == bool or "mask" in self.name.lower()
        return bool(is_mask and self.array.ndim and self.array.size and (self.array == 1).all())


@dataclass(frozen=True)
class RepeatedStack:
    """A stack of batches that starts again at its end, until it has given `count`."""

    stack: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        if index >= self.count:
            raise IndexError(index)
        return self.stack[index % len(self.stack)]


def input_types(traced: TracedModel) -> list[InputType]:
    values = traced.graph.block.inputs[len(traced.model.weights.items) :]
    return [
        InputType(name, tuple(value.shape), np.dtype(value.aval.dtype))
        for value, name in zip(values, traced.inputs.names, strict=True)
        if not is_key(value)
    ]


def read_calibration(traced: TracedModel, calibration: CalibrationData) -> CalibrationBatches:
    return calibration.batches_for(input_types(traced))


def choose_examples(traced: TracedModel, calibration: CalibrationData) -> dict[Value, ExampleInput]:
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
    stacks = dict(zip(arrays, read_calibration(traced, calibration).stacks, strict=False))

    examples, generator = {}, np.random.default_rng(0)
    names = dict(zip(values, traced.inputs.names, strict=True))
    for value, array in arrays.items():
        name = names[value]
        if value in given and value not in placeholders:
            examples[value] = ExampleInput(name, array, DataOrigin.GIVEN, stacks.get(value))
        elif value in stacks:  # Random data would not be what the model was calibrated for.
            origin = DataOrigin.DATA if calibration.is_sample else DataOrigin.CALIBRATION
            examples[value] = ExampleInput(name, stacks[value][0], origin, stacks[value])
        elif value in placeholders:
            examples[value] = ExampleInput(
                name, random_input(value.aval, generator), DataOrigin.PLACEHOLDER
            )
        else:
            examples[value] = ExampleInput(name, array, DataOrigin.RANDOM)
    return examples


def require_calibration(traced: TracedModel, calibration: CalibrationData) -> None:
    """Refuses int8 for deployment if some inputs have real data and others have none.

    Such a file would pass its check and clip real inputs. A model with no real data at all is
    only for timing.
    """
    examples = list(choose_examples(traced, calibration).values())
    lacking, has_real_data = [], False
    for position, each in enumerate(examples):
        # A single value, such as a position, would be the same in all of the calibration data.
        is_single = each.calibration is None and each.array.size == 1
        if each.is_calibrated_at_random or (is_single and calibration):
            lacking.append(f"input_{position} ({each.name})")
        elif not is_single and each.array.size:
            has_real_data = True
    if lacking and has_real_data:
        raise RequestError(
            f"int8 has no calibration data for {first_few(lacking)}. A shape, or one value "
            "throughout, does not show the range of real inputs.",
            f"Give --calibration FILE.npy once for each of the {len(examples)} inputs, in their "
            "order, or use --quantize dynamic. For an input that never changes, save that value "
            "as its one example.",
        )


def calibration_batches(examples: Sequence[ExampleInput]) -> list[RepeatedStack]:
    """For each input, a stack of batches. A shorter stack is repeated, so none loses a batch."""
    lengths = [len(each.calibration) for each in examples if each.calibration is not None]
    count = max(lengths, default=_RANDOM_BATCHES)
    drawn, generator = min(count, _MOST_RANDOM_BATCHES), np.random.default_rng(1)
    stacks = []
    for example in examples:
        if example.is_calibrated_at_random:
            draws = [_draw(example, generator) for _ in range(max(drawn - 1, 1))]
            stack = np.stack([example.array, *draws])[-drawn:]
        else:
            stack = example.array[None] if example.calibration is None else example.calibration
        stacks.append(RepeatedStack(stack, count))
    return stacks


def _draw(example: ExampleInput, generator: np.random.Generator) -> Any:
    """Random data for an input. A mask is padded, and keeps at least one cell of each row."""
    like = example.array
    if not example.is_full_mask:
        return random_input(like, generator)
    lengths = generator.integers(1, like.shape[-1] + 1, (*like.shape[:-1], 1))
    return (np.arange(like.shape[-1]) < lengths).astype(like.dtype)


def _placeholders(arrays: Mapping[Value, Any], given: set[Value]) -> set[Value]:
    """The inputs that only show a shape, as `jnp.zeros(shape)` and `jnp.ones(shape)` usually do.

    The first input decides, since beside real data a state of zeros is real too. A mask of ones
    and an index of zero are valid to check on, and so is a single value other than zero.
    """
    first, array = next(iter(arrays.items()))
    if first not in given or not array.size or (array != array.flat[0]).any():
        return set()
    found = {value for value in given.intersection(arrays) if _is_float_zeros(arrays[value])}
    return found | {first} if array.size > 1 or not array.any() else found


def _is_float_zeros(array: Any) -> bool:
    """A scalar is left out: that is a setting, such as a rate of dropout."""
    return bool(array.dtype.kind == "f" and array.ndim and array.size and not array.any())
