"""How far a changed model's outputs, gradients and state are from the original's.

A model with state is called several times, each time with the state that the last call left.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprof.agent_code import deviation
from jaxprof.graph.counting import CountingModel, steering_inputs
from jaxprof.graph.op_flops import is_float
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import is_unreduced
from jaxprof.sources.tracing.carried_state import CarriedState, arrays_of, carried_state
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.tuning.bench import Rejected
from jaxprof.tuning.comparability import MASKED, NAN_OUTPUTS, Comparability, comparability_of

_MOST_VALUES = 2**17  # of each array
# What another order of sums does to a well-behaved model, with room to spare.
_ROUNDING = {"bfloat16": 3e-2, "float16": 5e-3, "tf32": 5e-3}
_USUAL_ROUNDING = 1e-4
# A model that magnifies rounding is allowed so many times the effect of its arrays' last bit,
# but never so much that a wrong result would pass.
_TIMES_A_PERTURBATION, _MOST_ROUNDING = 10, 0.05
_MOST_PERTURBED_BYTES = 2**27
_LAST_BIT = {2: 2**-8, 4: 2**-23, 8: 2**-52}  # by the bytes of a value
# The calls after which a model with state is checked. The later ones show errors that build up,
# such as a bfloat16 count that stops at 256, and are made if they fit into about this time.
_ALWAYS_CHECKED, _LATER_CHECKED, _CHECKING_S = (1, 3), (8, 32, 128, 512), 1.0
_LARGEST_UPDATE = 0.5  # of the size of the parameters, in one step

Arrays = Mapping[Value, Any]


@dataclass(frozen=True)
class Runnable:
    traced: TracedModel
    given: Arrays
    run: Callable[[Arrays], Sequence[Any]]  # gives the outputs of `graph.whole`

    def outputs(self, arrays: Arrays) -> list[Any]:
        graph = self.traced.graph
        made = dict(zip(graph.whole.outputs, self.run(arrays), strict=True))
        return [made.get(value, arrays.get(value)) for value in graph.block.outputs]


class OutputSample:
    """A sample of each output of one call. State counts by how much it has changed."""

    def __init__(self, model: Runnable, state: CarriedState, outputs: Sequence[Any]) -> None:
        traced, arrays = model.traced, arrays_of(model.traced.graph)
        self.samples = list(map(_sample, outputs))
        self.not_finite = list(map(_count_not_finite, outputs))  # A sample could miss such values.
        self._starts = {
            new: _sample(model.given[arrays[old]])
            for old, new in state.successors.items()
            if arrays[old] in model.given and is_float(arrays[old])
        }
        block, is_training = traced.graph.block, traced.is_train_step or traced.cotangents
        shapes = {x.shape for x in block.inputs if is_training and x.weights and x.shape}
        # Outputs like weights are judged together, since a zero gradient is all rounding.
        pooled = [at for at, x in enumerate(block.outputs) if x.shape in shapes and is_float(x)]
        singles = [[at] for at in range(len(outputs)) if at not in pooled]
        self._groups = [pooled, *singles] if pooled else singles

    @property
    def has_nan(self) -> bool:
        return any(nans for nans, _ in self.not_finite)

    @property
    def comparability(self) -> Comparability:
        if self.has_nan:
            return Comparability(NAN_OUTPUTS)
        return comparability_of([self._values(group, from_start=False) for group in self._groups])

    def error_of(self, other: "OutputSample") -> float:
        """The worst output's error. Infinite if a value is wrongly not finite, or not zero."""
        if [x.shape for x in self.samples] != [x.shape for x in other.samples]:
            raise Rejected("its outputs have other shapes")
        if self.not_finite != other.not_finite:
            return math.inf
        errors = [0.0]
        for group in self._groups:
            from_start = self._values(group, from_start=True).any()
            ours, theirs = (each._values(group, from_start) for each in (self, other))
            if ours.dtype.kind != "f":
                errors.append(float(np.mean(ours != theirs)) if ours.size else 0.0)
            elif not np.array_equal(_masks(ours), _masks(theirs)):
                return math.inf
            elif not (_masks(ours).all() or np.array_equal(ours, theirs)):
                rms = deviation.deviation(theirs, ours)["rms"] if ours.any() else None
                errors.append(math.inf if rms is None else rms)
        return max(errors)

    def _values(self, group: Sequence[int], from_start: bool) -> Any:
        starts = self._starts if from_start else {}
        parts = []
        for at in group:
            start = starts.get(at, 0)  # A running maximum may start at minus infinity.
            parts.append(self.samples[at] - np.where(np.abs(start) < MASKED, start, 0))
        return np.concatenate(parts)


@dataclass(frozen=True)
class Reference:
    """What the original model gave, which a changed model is checked against."""

    comparability: Comparability
    rounding: float = _USUAL_ROUNDING  # the largest error that is allowed without --max-error
    state: CarriedState = field(default_factory=CarriedState)
    by_call: Mapping[int, OutputSample] = field(default_factory=dict)  # by the call's number

    def error_of(self, changed: Runnable) -> float | None:
        """The worst error of any call that is checked. None if outputs cannot be compared."""
        if self.comparability.for_any_change:
            return None
        worst = 0.0
        for number, sampled in _sample_calls(changed, self.state, list(self.by_call)):
            worst = max(worst, self.by_call[number].error_of(sampled))
            if math.isinf(worst):
                break
        return worst


def measure_reference(original: Runnable, dtype: str | None) -> Reference:
    traced = original.traced
    state = _state_of(original)
    counting = CountingModel(traced.graph)
    numbers = list(_ALWAYS_CHECKED if state.successors else _ALWAYS_CHECKED[:1])
    if state.successors and not (traced.is_train_step or traced.cotangents or counting.loops):
        start = time.perf_counter()
        original.outputs(original.given)
        call_s = time.perf_counter() - start
        numbers += [number for number in _LATER_CHECKED if number * call_s <= _CHECKING_S]
    usual = rounding = _ROUNDING.get(dtype or "", _USUAL_ROUNDING)
    perturbed = None
    if not counting.loops:  # With other data, a while loop might not end.
        perturbed = _sample_calls(replace(original, given=_perturb(original.given)), state, numbers)

    kept: dict[int, OutputSample] = {}
    for number, sampled in _sample_calls(original, state, numbers):
        has_nan = sampled.has_nan
        if has_nan and number in _ALWAYS_CHECKED:
            return Reference(sampled.comparability, usual, state)
        drift = _TIMES_A_PERTURBATION * sampled.error_of(next(perturbed)[1]) if perturbed else 0.0
        if number not in _ALWAYS_CHECKED and (has_nan or drift > rounding):
            break  # From here on the model overflows, or magnifies rounding more than any change.
        if math.isfinite(drift):
            rounding = max(rounding, min(drift, _MOST_ROUNDING))
        kept[number] = sampled
    # A model with a delay gives zeros at first, so the call that shows most decides.
    comparability = min(
        (sampled.comparability for sampled in kept.values()),
        key=lambda each: (bool(each.for_any_change), bool(each.for_lower_precision)),
    )
    return Reference(comparability, rounding, state, kept)


def _state_of(original: Runnable) -> CarriedState:
    graph, outputs = original.traced.graph, original.outputs(original.given)
    forward = original.traced.forward_graph
    made = dict(
        zip(forward.whole.outputs if forward else graph.block.outputs, outputs, strict=False)
    )

    def is_near(old: Sequence[Value], new: Sequence[Value]) -> bool:
        pairs = [(a, b) for a, b in zip(old, new, strict=True) if a in original.given and b in made]
        samples = [(_sample(original.given[a]), _sample(made[b])) for a, b in pairs]
        change = sum(np.abs(after - before).sum() for before, after in samples)
        return bool(change < _LARGEST_UPDATE * sum(np.abs(before).sum() for before, _ in samples))

    fixed = steering_inputs(graph.whole) if CountingModel(graph).loops else set()
    steering = {at for at, value in enumerate(arrays_of(graph)) if value in fixed}
    return replace(carried_state(original.traced, is_near), steering=steering)


def _sample_calls(
    model: Runnable, state: CarriedState, numbers: Sequence[int]
) -> Iterator[tuple[int, OutputSample]]:
    """Calls the model again and again, and samples the outputs of the calls with these numbers."""
    graph, arrays = model.traced.graph, dict(model.given)
    values = arrays_of(graph)
    carried = {
        values[old]: new for old, new in state.successors.items() if old not in state.steering
    }
    carried = {old: new for old, new in carried.items() if old in arrays}
    for number in range(1, numbers[-1] + 1):
        outputs = model.outputs(arrays)
        for old, new in carried.items():
            if not old.is_like(result := graph.block.outputs[new]):
                raise Rejected("its state comes back in another dtype, so the next call differs")
            # A flag that each call sets, as in Equinox's batch norm, is a literal of the program.
            is_literal = outputs[new] is None
            array = np.asarray(result.literal, old.aval.dtype) if is_literal else outputs[new]
            arrays[old] = jax.device_put(array, model.given[old].sharding)
        if number in numbers:
            yield number, OutputSample(model, state, outputs)


def _masks(values: Any) -> Any:
    """1 or -1 where a value is infinite or stands for infinity, and 0 elsewhere."""
    return np.where(np.abs(values) < MASKED, 0, np.where(values < 0, -1, 1))


def _count_not_finite(array: Any) -> tuple[int, int]:
    """How many values are NaN, and how many are infinite."""
    if array is None or is_unreduced(array) or not jnp.issubdtype(array.dtype, jnp.inexact):
        return 0, 0
    values = np.asarray(array)
    return int(np.isnan(values).sum()), int(np.isinf(values).sum())


def _sample(array: Any) -> Any:
    if array is None or is_unreduced(array):
        return np.zeros(0)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    flat = np.asarray(array).reshape(-1)
    if jnp.issubdtype(flat.dtype, jnp.complexfloating):
        flat = np.stack([flat.real, flat.imag], axis=-1).reshape(-1)
    stride = max(flat.size // _MOST_VALUES, 1)
    while math.gcd(stride, flat.size) > 1 and flat.size:  # Or it samples only some channels.
        stride += 1
    return flat[::stride].astype("float64" if jnp.issubdtype(flat.dtype, jnp.floating) else "int64")


def _perturb(given: Arrays) -> dict[Value, Any]:
    """A copy in which about half of the smaller float arrays' values move by their last bit."""
    generator, changed, size = np.random.default_rng(0), dict(given), 0
    floats = (x for x in given if x.shape and jnp.issubdtype(x.aval.dtype, jnp.floating))
    for value in sorted(floats, key=lambda value: value.nbytes):
        if (size := size + value.nbytes) <= _MOST_PERTURBED_BYTES:
            array = np.asarray(given[value])
            steps = _LAST_BIT.get(array.itemsize, 0) * generator.integers(0, 2, array.shape, "int8")
            moved = (array * (1 - steps)).astype(array.dtype)
            changed[value] = jax.device_put(moved, given[value].sharding)
    return changed
