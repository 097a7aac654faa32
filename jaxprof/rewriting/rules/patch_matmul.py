"""A convolution as one matmul of its patches, which for a 1x1 window are the data itself."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprof.rewriting.convolutions import (
    Convolution,
    convolution_match,
    padded,
    read_convolution,
    window_slices,
)
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "patch_matmul",
        "a matmul",
        "XLA's matmuls are often faster than its convolutions.",
        by_hand="Join the window's slices of the input along the channels, and multiply by the "
        "kernel as a matrix. For a 1x1 window, that is a dense layer.",
        usual_gain=1.5,
        platforms=("cpu", "gpu", "tpu", "tflite"),
    )
]

# Each slice is code of its own, so more would take too long to compile.
MOST_PATCH_SLICES = 64
# Patches that overlap hold the data many times over, and more values than this never pay.
MOST_PATCH_VALUES = 2**26


def patch_matmul(equation: Equation, program: Program) -> Match | None:
    conv = read_convolution(equation)
    if not conv or (conv.groups > 1 and conv.inputs == 1) or max(conv.upsampling) > 1:
        return None
    return convolution_match(equation, conv, matmul_of_patches) if has_few_patches(conv) else None


def has_few_patches(conv: Convolution) -> bool:
    taps = math.prod(conv.window)
    values = conv.batch * math.prod(conv.positions) * taps * conv.groups * conv.inputs
    return has_adjacent_windows(conv) or (taps <= MOST_PATCH_SLICES and values <= MOST_PATCH_VALUES)


def has_adjacent_windows(conv: Convolution) -> bool:
    return conv.window == conv.strides and max(conv.dilation) == 1


def patches_of(conv: Convolution, data: Array) -> Array:
    """For each position and group, the window's values."""
    shape = (conv.batch * math.prod(conv.positions), conv.groups, -1)
    if not has_adjacent_windows(conv):
        return jnp.concatenate([x.reshape(shape) for _, x in window_slices(conv, data)], axis=-1)
    data = padded(conv, data)[:, *map(slice, np.multiply(conv.positions, conv.window))]
    sizes = np.column_stack([conv.positions, conv.window]).ravel()
    data = data.reshape(conv.batch, *sizes, conv.groups, conv.inputs)
    # The odd axes are the positions and the group, and the even ones the window and the channel.
    return data.transpose(0, *range(1, data.ndim, 2), *range(2, data.ndim, 2)).reshape(shape)


def matmul_of_patches(conv: Convolution, data: Array, other: Array) -> Array:
    patches = patches_of(conv, data)
    other = other.reshape(-1, conv.groups, conv.outputs)
    formula = "rgi,rgo->igo" if conv.is_weight_gradient else "rgi,igo->rgo"
    if conv.groups == 1:
        patches, other, formula = patches[:, 0], other[:, 0], formula.replace("g", "")
    result = jnp.einsum(
        formula, patches, other, precision=conv.precision, preferred_element_type=conv.dtype
    )
    if conv.is_weight_gradient:
        return result.reshape(*conv.window, conv.inputs, -1)
    return result.reshape(conv.batch, *conv.positions, -1)
