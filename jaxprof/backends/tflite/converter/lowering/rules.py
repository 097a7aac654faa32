"""Rewrites single operations that the converter or the runtime would get wrong.

A rule takes a primitive's name, its operands and its settings. It returns the result, or None if
it does not apply.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxprof.graph import internals

# BATCH_MATMUL takes five axes in all.
_MOST_BATCH_AXES = 3
_MOST_AXES = 5  # that PAD and SLICE take


def crop_transposed_conv(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Computes the whole result and cuts it to size: the one form that the converter gets right."""
    if primitive != "conv_general_dilated" or set(settings["lhs_dilation"]) <= {1}:
        return None
    if {*settings["window_strides"], *settings["rhs_dilation"]} != {1}:
        return None
    image, kernel = operands
    _, kernel_axes, result_axes = settings["dimension_numbers"]
    whole = [kernel.shape[axis] - 1 for axis in kernel_axes[2:]]
    result = lax.conv_general_dilated_p.bind(
        image, kernel, **{**settings, "padding": tuple((each, each) for each in whole)}
    )
    zeros = [(0, 0)] * result.ndim
    for axis, full, (low, high) in zip(result_axes[2:], whole, settings["padding"], strict=True):
        end = result.shape[axis] - max(full - high, 0)
        result = lax.slice_in_dim(result, max(full - low, 0), end, axis=axis)
        zeros[axis] = max(low - full, 0), max(high - full, 0)
    return jnp.pad(result, zeros) if any(map(any, zeros)) else result


def merge_batch_axes(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Rewrites the products that an einsum can give and TFLite's matmul cannot take.

    The batch axes are merged into one. A product that sums over nothing becomes a multiplication.
    """
    if primitive != "dot_general":
        return None
    summed, batch = settings["dimension_numbers"]
    if summed[0] and len(batch[0]) <= _MOST_BATCH_AXES:
        return None
    dtype = settings["preferred_element_type"] or jnp.result_type(*operands)
    (left, rows), (right, columns) = (
        _as_matrices(jnp.asarray(x, dtype), batch[side], summed[side])
        for side, x in enumerate(operands)
    )
    right = right.swapaxes(1, 2)
    result = left @ right if summed[0] else left * right
    return result.reshape([*(jnp.shape(operands[0])[axis] for axis in batch[0]), *rows, *columns])


def _as_matrices(x: Any, batch: Sequence[int], summed: Sequence[int]) -> tuple[Any, list[int]]:
    """Returns `x` shaped as (batch, free, summed), and the lengths of its free axes."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    merged = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
    return x.transpose([*batch, *free, *summed]).reshape(merged), [x.shape[axis] for axis in free]


def clamp_gather(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Clamps a gather's indices, or fills as its mode says, as XLA does.

    TFLite's own gather fails on an index that is out of bounds.
    """
    if primitive != "gather":
        return None
    table, indices = operands
    axes, sizes = settings["dimension_numbers"], settings["slice_sizes"]
    if indices.dtype != jnp.int64:
        indices = indices.astype(jnp.int32)
    last = np.array([table.shape[x] - sizes[x] for x in axes.start_index_map], indices.dtype)
    clamped = jnp.minimum(jnp.maximum(indices, 0), last)
    result = lax.gather(table, clamped, axes, sizes, mode=lax.GatherScatterMode.PROMISE_IN_BOUNDS)
    if settings["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    batch_axes = [axis for axis in range(result.ndim) if axis not in axes.offset_dims]
    is_inside = lax.broadcast_in_dim((clamped == indices).all(axis=-1), result.shape, batch_axes)
    # `jnp.where` is a nested call, whose op would lose the scope that names its layer.
    return lax.select(is_inside, result, lax.full_like(result, settings["fill_value"]))


def merge_untouched_axes(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Pads or slices an array with too many axes, by joining neighbours that stay as they are."""
    if primitive not in ("pad", "slice") or jnp.ndim(x := operands[0]) <= _MOST_AXES:
        return None
    if primitive == "pad":
        changes = list(settings["padding_config"])
        is_untouched = [not any(each) for each in changes]
    else:
        steps = settings["strides"] or [1] * x.ndim
        changes = list(
            zip(settings["start_indices"], settings["limit_indices"], steps, strict=True)
        )
        is_untouched = [each == (0, n, 1) for each, n in zip(changes, x.shape, strict=True)]
    groups: list[list[int]] = []
    for axis in range(x.ndim):
        if axis and is_untouched[axis] and is_untouched[axis - 1]:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    merged = x.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])
    own = [changes[group[0]] for group in groups]
    if primitive == "pad":
        result = lax.pad(merged, operands[1], own)
    else:
        whole = zip(groups, own, merged.shape, strict=True)
        result = merged[tuple(slice(*each) if len(g) == 1 else slice(n) for g, each, n in whole)]
    lengths = zip(groups, result.shape, strict=True)
    return result.reshape([n if len(g) == 1 else x.shape[axis] for g, n in lengths for axis in g])


def keep_cast_of_booleans(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """The converter would fold `0 > int(mask)` into boolean zeros, which it then refuses."""
    if primitive != "convert_element_type" or not internals.is_traced(mask := operands[0]):
        return None
    if mask.dtype != bool or not jnp.issubdtype(settings["new_dtype"], jnp.integer):
        return None
    return lax.optimization_barrier(mask.astype(settings["new_dtype"]))


RULES = (
    crop_transposed_conv,
    merge_batch_axes,
    clamp_gather,
    merge_untouched_axes,
    keep_cast_of_booleans,
)
