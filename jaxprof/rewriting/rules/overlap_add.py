"""A transposed convolution as a matmul, whose overlapping windows are then added up."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprof.rewriting.convolutions import Convolution, convolution_match, read_convolution
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "overlap_add",
        "a matmul with overlap and add",
        "A transposed convolution puts zeros between its inputs, and a matmul does without them.",
        by_hand="Multiply each input by the whole kernel in one matmul, and add up the windows "
        "where they overlap.",
        usual_gain=4,
        platforms=("cpu", "gpu", "tpu", "tflite"),
    )
]

# The matmul's result is larger than the output by the number of windows that overlap.
MOST_OVERLAPS = 32


def overlap_add(equation: Equation, program: Program) -> Match | None:
    conv = read_convolution(equation)
    if not conv or conv.is_weight_gradient or conv.groups > 1 or max(conv.upsampling) == 1:
        return None
    overlaps = math.prod(conv.window) / math.prod(conv.upsampling)
    if max(*conv.strides, *conv.dilation) > 1 or overlaps > MOST_OVERLAPS:
        return None
    return convolution_match(equation, conv, added_windows)


def added_windows(conv: Convolution, data: Array, kernel: Array) -> Array:
    rank = len(conv.window)
    matrix = jnp.moveaxis(jnp.flip(kernel, range(rank)), -2, 0).reshape(conv.inputs, -1)
    rows = data.reshape(-1, conv.inputs)
    result = jnp.dot(rows, matrix, precision=conv.precision, preferred_element_type=conv.dtype)
    result = result.reshape(*data.shape[:-1], *conv.window, conv.outputs)
    for i, step in enumerate(conv.upsampling):
        result = add_overlaps(jnp.moveaxis(result, rank + 1, i + 2), i + 1, step)
        before = conv.padding[i][0] - conv.window[i] + 1
        result = pad_axis(result, i + 1, before, conv.positions[i] - before - result.shape[i + 1])
    return result


def add_overlaps(windows: Array, axis: int, step: int) -> Array:
    """Joins `axis`, which has windows `step` apart, with the next, which has their values."""
    count = -(-windows.shape[axis + 1] // step)
    windows = pad_axis(windows, axis + 1, 0, count * step - windows.shape[axis + 1])
    pieces = jnp.split(windows, count, axis + 1)
    first, *rest = (pad_axis(x, axis, i, count - 1 - i) for i, x in enumerate(pieces))
    return lax.collapse(sum(rest, first), axis, axis + 2)


def pad_axis(array: Array, axis: int, before: int, after: int) -> Array:
    edges = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(array.ndim)]
    return lax.pad(array, np.zeros((), array.dtype), edges)
