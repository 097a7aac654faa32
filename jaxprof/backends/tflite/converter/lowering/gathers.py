"""Keeps a gather's indices in bounds, as XLA does. TFLite's own gather fails on any other."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax


def rewritten(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """A gather that clamps its indices, or fills as its mode says. None for another primitive."""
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
