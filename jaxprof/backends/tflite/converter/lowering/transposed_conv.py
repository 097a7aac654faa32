"""Rewrites a transposed convolution into the one form that the converter gets right."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax


def rewritten(primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
    """Computes the whole result, and cuts it to size. None for any other operation."""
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
