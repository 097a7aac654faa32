"""A transposed convolution as one plain convolution for each phase of its output."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprof.rewriting.convolutions import (
    Convolution,
    convolution_match,
    padding_to_fit,
    read_convolution,
    xla_convolution,
)
from jaxprof.rewriting.fallback import with_fallback
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule
from jaxprof.rewriting.rules.shifted_products import MOST_PRODUCTS, sum_of_products

RULES = [
    Rule(
        "phases",
        "a convolution for each phase",
        "A transposed convolution puts zeros between its inputs, and each phase skips them.",
        by_hand="For a stride of s, convolve with each of `kernel[i::s, j::s]`, and interleave "
        "the results.",
        usual_gain=3,
        platforms=("cpu", "gpu", "tpu", "tflite"),
    )
]

# Each phase is a convolution to compile.
MOST_PHASES = 16


def phases(equation: Equation, program: Program) -> Match | None:
    conv = read_convolution(equation)
    if not conv or conv.is_weight_gradient or max(*conv.strides, *conv.dilation) > 1:
        return None
    if not 1 < math.prod(conv.upsampling) <= MOST_PHASES:
        return None
    return convolution_match(equation, conv, interleaved_phases)


def interleaved_phases(conv: Convolution, data: Array, kernel: Array) -> Array:
    steps, rank = conv.upsampling, len(conv.window)
    parts = jnp.stack([one_phase(conv, data, kernel, at) for at in np.ndindex(steps)], axis=-2)
    counts = parts.shape[1:-2]
    parts = parts.reshape(conv.batch, *counts, *steps, -1)
    pairs = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
    result = parts.transpose(0, *pairs, -1).reshape(conv.batch, *np.multiply(counts, steps), -1)
    result = result[:, *map(slice, conv.positions)]
    # An infinite weight gives NaN where it meets a zero, and the phases meet other zeros.
    return with_fallback(conv, data, kernel, result, jnp.isfinite(kernel).all())


def one_phase(conv: Convolution, data: Array, kernel: Array, phase: tuple[int, ...]) -> Array:
    """The outputs at `phase`, and from there in steps of the upsampling."""
    steps = conv.upsampling
    before, first_taps = np.divmod(np.array(conv.padding)[:, 0] - phase, steps)
    kernel = kernel[
        tuple(slice(at, None, step) for at, step in zip(first_taps, steps, strict=True))
    ]
    counts = tuple(-(-size // step) for size, step in zip(conv.positions, steps, strict=True))
    if not kernel.size:
        return lax.full((conv.batch, *counts, kernel.shape[-1]), 0, conv.dtype)
    part = conv._replace(window=kernel.shape[:-2], positions=counts, upsampling=(1,) * len(steps))
    part = part._replace(padding=padding_to_fit(part, data.shape[1:-1], before))
    if conv.groups > 1 and math.prod(conv.window) * conv.inputs <= MOST_PRODUCTS:
        return sum_of_products(part, data, kernel)
    return xla_convolution(part, data, kernel)
