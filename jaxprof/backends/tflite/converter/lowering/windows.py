"""Rewrites `reduce_window` so that it converts to builtin ops.

What the converter does not take for a pool stays a StableHLO op, which runtime 2.13 cannot load.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

_SUM, _MAX, _MIN = "reduce_window_sum", "reduce_window_max", "reduce_window_min"
_KINDS: dict[str, tuple[float, Any]] = {_SUM: (0.0, lax.add), _MAX: (-math.inf, lax.max)}
# A pool along the channels, as in an LRN, is slower than adding up to this many shifted copies.
_MOST_SHIFTS = 16


class WindowRewriter:
    """Remembers earlier operations, since a pool's best form depends on its neighbours."""

    def __init__(self) -> None:
        # By a sum's identity: the sum, the mean that it was made from, and the window's size.
        self._means: dict[int, tuple[Any, Any, int]] = {}
        self._rectified: dict[int, Any] = {}  # the arrays with no negative value, by identity

    def observe(self, primitive: str, operands: list[Any], results: Sequence[Any]) -> None:
        """Takes note of what a ReLU gives, also through the upper limit of a ReLU6."""
        rectified = map(self._is_rectified, operands)
        if (primitive == "max" and any(rectified)) or (primitive == "min" and all(rectified)):
            self._rectified[id(results[0])] = results[0]

    def _is_rectified(self, x: Any) -> bool:
        return id(x) in self._rectified or (_is_literal(x) and bool(x >= 0))

    def rewrite(self, primitive: str, operands: list[Any], settings: Mapping[str, Any]) -> Any:
        """Returns the operation's result, or None if the operation stays as it is."""
        if primitive == "div" and id(operands[0]) in self._means:
            _, mean, size = self._means[id(operands[0])]
            return mean if _is_literal(operands[1]) and operands[1] == size else None
        if primitive not in (_SUM, _MAX, _MIN) or set(settings["base_dilation"]) != {1}:
            return None
        if jnp.result_type(operands[0]) != jnp.float32:
            return None
        if primitive == _MIN:
            return -self._reduce(_MAX, -operands[0], settings)
        return self._reduce(primitive, operands[0], settings)

    def _reduce(self, primitive: str, x: Any, settings: Mapping[str, Any]) -> Any:
        neutral, combine = _KINDS[primitive]
        window, strides = settings["window_dimensions"], settings["window_strides"]
        padding, gaps = [tuple(pair) for pair in settings["padding"]], settings["window_dilation"]
        axes = [a for a in range(x.ndim) if (window[a], strides[a], padding[a]) != (1, 1, (0, 0))]
        is_pool = 0 < len(axes) <= 2 and axes[-1] - axes[0] < len(axes) and set(gaps) == {1}
        if axes == [x.ndim - 1] and window[-1] <= _MOST_SHIFTS:
            is_pool = False
        # TFLite's own padding is left out of an average, and here the zeros must count.
        same = [tuple(pair) for pair in lax.padtype_to_pads(x.shape, window, strides, "SAME")]
        pads_itself = is_pool and primitive == _MAX and padding == same

        spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
        for axis, (low, high) in enumerate(padding):
            unreached = (low + x.shape[axis] + high - spans[axis]) % strides[axis]
            padding[axis] = low, high - min(unreached, max(high, 0))
        if not pads_itself and set(padding) != {(0, 0)}:
            # XNNPACK pads only with zeros. A zero loses to any ReLU output in the window.
            windows_have_a_cell = set(gaps) == {1} and all(
                max(pair) < size for pair, size in zip(padding, window, strict=True)
            )
            if windows_have_a_cell and self._is_rectified(x):
                neutral = 0.0
            x = lax.pad(x, jnp.float32(neutral), [(low, high, 0) for low, high in padding])

        if is_pool:
            result = _pool(primitive, x, axes, settings, "SAME" if pads_itself else "VALID")
            if primitive == _SUM:
                mean, result = result, result * math.prod(window)
                self._means[id(result)] = result, mean, math.prod(window)
            return result
        for axis in axes:  # Sums and maxima can be taken one axis at a time.
            reach, starts = x.shape[axis] - spans[axis] + 1, range(0, spans[axis], gaps[axis])
            shifted = [lax.slice_in_dim(x, at, at + reach, strides[axis], axis) for at in starts]
            x = functools.reduce(combine, shifted)
        return x


def _is_literal(x: Any) -> bool:
    return not jnp.ndim(x) and not isinstance(x, jnp.ndarray)


def _pool(
    primitive: str, x: Any, axes: list[int], settings: Mapping[str, Any], padding: str
) -> Any:
    """The mean or the maximum, taken over the middle two of four axes."""

    def spatial(values: Any) -> tuple[int, ...]:
        return (*(values[axis] for axis in axes), 1)[:2]

    window = (1, *spatial(settings["window_dimensions"]), 1)
    strides = (1, *spatial(settings["window_strides"]), 1)
    size, first = spatial(x.shape), axes[0]
    is_channels_first = first > 0 and axes[-1] == x.ndim - 1
    if is_channels_first:
        x, first = jnp.moveaxis(x, first - 1, -1), first - 1
    before, after = x.shape[:first], x.shape[first + len(axes) :]
    x = x.reshape(math.prod(before), *size, math.prod(after))
    x = lax.reduce_window(x, *_KINDS[primitive], window, strides, padding)
    if primitive == _SUM:  # The converter knows an average by this division.
        x = x / math.prod(window)
    x = x.reshape(*before, *x.shape[1 : 1 + len(axes)], *after)
    return jnp.moveaxis(x, -1, first) if is_channels_first else x
