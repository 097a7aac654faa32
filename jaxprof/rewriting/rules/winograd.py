"""A convolution with a small window by Winograd's minimal filtering (Lavin and Gray, 2016).

The data is cut into overlapping tiles. Tiles and kernel are evaluated as polynomials at a few
points, multiplied there by one matmul for each point, and interpolated back.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprof.rewriting.convolutions import (
    Convolution,
    convolution_match,
    padded,
    padding_to_fit,
    read_convolution,
)
from jaxprof.rewriting.fallback import with_fallback
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

_BY_HAND = "There is no short manual edit for this, so use the emitted file."
RULES = [
    Rule(
        "winograd_4x4",
        "Winograd's 4x4 tiles",
        "For a 3x3 window, they take 4 multiplications for each output in place of 9.",
        _BY_HAND,
        usual_gain=1.6,
        platforms=("cpu",),
    ),
    Rule(
        "winograd_6x6",
        "Winograd's 6x6 tiles",
        "For a 3x3 window, they take 2.25 multiplications for each output in place of 9.",
        _BY_HAND,
        usual_gain=2,
        platforms=("cpu",),
    ),
]

# With fewer channels or tiles, the transforms take more time than the matmuls save.
FEWEST_TILE_CHANNELS = 32
FEWEST_TILES = 16
# A tile's rounding is relative to its largest value, so each window needs one within this ratio.
WIDEST_TILE_RANGE = 16
# The transforms make no value larger by more than this, so below it nothing overflows.
MOST_TILE_GROWTH = 1e6


def winograd_4x4(equation: Equation, program: Program) -> Match | None:
    return winograd_match(equation, (0, 1, -1))


def winograd_6x6(equation: Equation, program: Program) -> Match | None:
    # These points round less than the usual 1 and 2.
    return winograd_match(equation, (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2))


def winograd_match(equation: Equation, points: Sequence[float]) -> Match | None:
    conv = read_convolution(equation)
    if not conv or conv.is_weight_gradient or conv.window not in [(3, 3), (len(points),) * 2]:
        return None
    if max(conv.groups, *conv.strides, *conv.dilation, *conv.upsampling) > 1:
        return None
    if not jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
        return None
    step = len(points) + 2 - conv.window[0]
    tiles = conv.batch * math.prod(-(-size // step) for size in conv.positions)
    if min(conv.inputs, conv.outputs) < FEWEST_TILE_CHANNELS or tiles < FEWEST_TILES:
        return None
    return convolution_match(equation, conv, functools.partial(filtered_tiles, points))


def filtered_tiles(points: Sequence[float], conv: Convolution, data: Array, kernel: Array) -> Array:
    tile, window = len(points) + 1, conv.window[0]
    step = tile - window + 1
    height, width = (-(-size // step) * step for size in conv.positions)
    before = [low for low, _ in conv.padding]
    padding = padding_to_fit(conv._replace(positions=(height, width)), data.shape[1:3], before)
    tiles = padded(conv._replace(padding=padding), data).astype(conv.dtype)
    into_tiles = np.linalg.inv(powers(points, tile)).T.round(12)
    for size in width, height:  # Each pass adds a first axis, so the next is axis 2 again.
        ends = range(size - step + 1, size + window)
        slices = [lax.slice_in_dim(tiles, at, end, step, 2) for at, end in enumerate(ends)]
        tiles = combinations(into_tiles, slices, 0)
    filters = kernel.astype(conv.dtype)
    for _ in range(2):
        filters = combinations(powers(points, window), jnp.unstack(filters, axis=1), 0)
    result = jnp.matmul(
        tiles.reshape(tile**2, -1, conv.inputs),
        filters.reshape(tile**2, conv.inputs, -1),
        precision=conv.precision,
    ).reshape(*tiles.shape[:-1], -1)
    for axis in 3, 4:  # Each pass takes the first axis, and puts the outputs after their tile's.
        result = combinations(powers(points, step).T, jnp.unstack(result), axis)
    result = result.reshape(conv.batch, height, width, -1)[:, *map(slice, conv.positions)]
    sizes, weight = jnp.abs(data).sum(-1, conv.dtype), jnp.abs(kernel).sum(dtype=conv.dtype)
    is_right = jnp.isfinite((1 + sizes.sum()) * (1 + weight) * MOST_TILE_GROWTH)
    if tile > 4:  # In the smaller tiles, an output reads nothing outside its own window.
        is_right &= has_even_tiles(conv, sizes, step)
    return with_fallback(conv, data, kernel, result, is_right)


def powers(points: Sequence[float], count: int) -> Any:
    """The matrix that evaluates a polynomial of `count` terms at the points, and at infinity."""
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


def combinations(matrix: Any, arrays: Sequence[Array], axis: int) -> Array:
    """A small matrix times a list of arrays, stacked on `axis`."""
    rows = [[float(c) * x for c, x in zip(row, arrays, strict=True) if c] for row in matrix]
    return jnp.stack([sum(rest, first) for first, *rest in rows], axis)


def has_even_tiles(conv: Convolution, sizes: Array, step: int) -> Array:
    """Whether each window has a value near the largest of those that may share its tile."""
    strides, reach = (1, 1, 1), 2 * step - 1
    own = lax.reduce_window(
        sizes, -np.inf, lax.max, (1, *conv.window), strides, [(0, 0), *conv.padding]
    )
    near = lax.reduce_window(own, -np.inf, lax.max, (1, reach, reach), strides, "SAME")
    return jnp.all(own * WIDEST_TILE_RANGE >= near)
