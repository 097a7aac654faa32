"""Rewrites the writing and the reading of a cache, so that neither moves all of it.

Each function is a rule, as in `rules.py`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxprof.graph import internals

# Each write takes a dozen small ops. Past this many, one scatter costs less.
_MOST_WRITES = 16
_MOST_AXES = 5  # that a SLICE takes
# A smaller array is transposed in less time than a further op takes to start.
_LEAST_VALUES = 2**13


def scatter_as_updates(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Makes `cache.at[position].set(x)` a DYNAMIC_UPDATE_SLICE, which can write in place.

    STABLEHLO_SCATTER always copies its operand, and tflite-runtime cannot load it.
    """
    if primitive != "scatter":
        return None
    cache, indices, updates = operands
    if not 0 < math.prod(indices.shape[:-1]) <= _MOST_WRITES or not 0 < cache.ndim <= _MOST_AXES:
        return None
    if cache.dtype not in (jnp.float32, jnp.int32) or not (cache.size and updates.size):
        return None
    drops = settings["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    result, written = cache, None
    for place in np.ndindex(indices.shape[:-1]):
        start, window, is_inside = _one_write(operands, settings["dimension_numbers"], place)
        if drops and is_inside is not None:
            # A write that is dropped repeats the one before it, and the first what is there.
            old_start, old = written or (
                start,
                lax.dynamic_slice_p.bind(cache, *start, slice_sizes=window.shape),
            )
            start = [
                a if a is b else lax.select(is_inside, a, b)
                for a, b in zip(start, old_start, strict=True)
            ]
            window = lax.select(is_inside, window, old)
        written = start, window
        result = lax.dynamic_update_slice_p.bind(result, window, *start)
    return result


def _one_write(
    operands: Sequence[Any], axes: lax.ScatterDimensionNumbers, place: tuple[int, ...]
) -> tuple[list[Any], Any, Any]:
    """For the index at `place`: the first cell, the values, and whether they fit unclamped."""
    cache, indices, updates = operands
    positions = iter(place)
    taken = [
        slice(None) if axis in axes.update_window_dims else next(positions)
        for axis in range(updates.ndim)
    ]
    dropped_axes = sorted([*axes.inserted_window_dims, *axes.operand_batching_dims])
    window = lax.expand_dims(updates[tuple(taken)], dropped_axes)

    start: list[Any] = [np.int32(0)] * cache.ndim
    for axis, own in zip(
        axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True
    ):
        start[axis] = np.int32(place[own])
    is_inside = None
    for column, axis in enumerate(axes.scatter_dims_to_operand_dims):
        index = indices[(*place, column)].astype(jnp.int32)
        start[axis] = jnp.minimum(jnp.maximum(index, 0), cache.shape[axis] - window.shape[axis])
        fits = start[axis] == index
        is_inside = fits if is_inside is None else is_inside & fits
    return start, window, is_inside


def multiply_in_stored_order(
    primitive: str, operands: list[Any], settings: Mapping[str, Any]
) -> Any:
    """Computes one query's attention as a product and a sum, in the order of the cache's axes.

    BATCH_MATMUL needs the heads first, so a cache with its positions first would be transposed in
    every step. Not for int8, which would round each product.
    """
    if primitive != "dot_general" or any(jnp.result_type(x) != jnp.float32 for x in operands):
        return None
    summed, batch = settings["dimension_numbers"]
    side = int(jnp.size(operands[1]) > jnp.size(operands[0]))
    cache, query = operands[side], operands[1 - side]
    paired, query_axes = [*batch[side], *summed[side]], [*batch[1 - side], *summed[1 - side]]
    if not (internals.is_traced(cache) and cache.size >= _LEAST_VALUES and summed[side]):
        return None
    if jnp.size(query) != math.prod(cache.shape[axis] for axis in paired):
        return None
    long_axes = [axis for axis in range(cache.ndim) if cache.shape[axis] > 1]
    heads = [axis for axis in long_axes if axis in batch[side]]
    if heads == long_axes[: len(heads)] or len(long_axes) > 4:
        return None

    query_rest = [axis for axis in range(query.ndim) if axis not in query_axes]
    order = [own for _, own in sorted(zip(paired, query_axes, strict=True))]
    lengths = [cache.shape[axis] if axis in paired else 1 for axis in range(cache.ndim)]
    product = cache * jnp.transpose(query, [*order, *query_rest]).reshape(lengths)
    sums = lax.reduce_sum(product, tuple(summed[side]))

    left = [axis for axis in range(cache.ndim) if axis not in summed[side]]
    free = [axis for axis in left if axis not in batch[side]]
    sums = sums.transpose([left.index(axis) for axis in (*batch[side], *free)])
    rest = [[cache.shape[axis] for axis in free], [1] * len(query_rest)]
    shape = [cache.shape[axis] for axis in batch[side]] + rest[side] + rest[1 - side]
    return sums.reshape(shape).astype(settings["preferred_element_type"] or jnp.float32)
