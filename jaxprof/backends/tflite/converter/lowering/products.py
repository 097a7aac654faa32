"""Rewrites the products that an einsum can give and TFLite's matmul cannot take."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

# BATCH_MATMUL takes five axes in all.
_MOST_BATCH_AXES = 3


def rewritten(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Merges the batch axes into one, and multiplies if nothing is summed. Otherwise None."""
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
    """With one axis each for the batch, the free axes and the sum; and the free axes' lengths."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    merged = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
    return x.transpose([*batch, *free, *summed]).reshape(merged), [x.shape[axis] for axis in free]
