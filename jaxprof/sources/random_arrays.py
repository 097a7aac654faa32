"""Arrays that stand in for weights and inputs of which only the shape is known."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Biases keep activations away from zero in a deep network. They are positive, because a vector
# of unknown purpose may go into a logarithm or a square root.
_VECTOR_RANGE = (0.01, 0.1)


def random_parameter(name: str, shape: tuple[int, ...], seed: int, outputs_first: bool) -> Any:
    low, high = _VECTOR_RANGE
    if name in ("scale", "gamma"):
        low, high = 1 - high, 1 + high
    elif len(shape) > 1 and "bias" not in name:
        fan_in = math.prod(shape[1:] if outputs_first else shape[:-1])
        high = math.sqrt(3 / max(fan_in, 1))  # A variance of 1 / fan_in keeps the signal's scale.
        low = -high
    array = np.asarray(np.random.default_rng(seed).random(shape, np.float32))
    array *= high - low  # In place: one matrix can be most of a model's memory.
    array += low
    return array


def neutral_state(name: str, like: jax.ShapeDtypeStruct) -> Any:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return _random_keys(like)
    return np.full(like.shape, 1 if name == "var" else 0, like.dtype)


def random_input(like: jax.ShapeDtypeStruct, generator: np.random.Generator) -> Any:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return _random_keys(like)
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return np.asarray(generator.standard_normal(like.shape, np.float32), like.dtype)
    if like.dtype == bool:
        return np.ones(like.shape, bool)
    # The vocabulary is unknown, but 0 and 1 are valid as tokens, segments, labels and masks.
    return np.asarray(generator.integers(0, 2, like.shape), like.dtype)


def _random_keys(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.random.split(jax.random.key(0), like.shape)
