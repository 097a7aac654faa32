"""Finds which of a converted model's tensors hold which layers' outputs, by their values."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

# Well above float32 rounding in a deep network, and well below the effect of any real layer.
_TOLERANCE = 1e-3
# Past this a value is a mask. The converter writes -inf as the lowest float.
_LARGEST = 1e30
_GLANCE = 512
_MOST_PERMUTED_AXES = 5


class Matcher:
    def __init__(self, outputs: Mapping[tuple[int, int], Any]) -> None:
        """Takes JAX's arrays, by call and position."""
        self._by_size = defaultdict(list)
        for (call, _), array in outputs.items():
            self._by_size[array.size].append((call, array, _norm(_unmasked(array))))

    def matches(self, tensor: Any) -> dict[int, Any]:
        """For each call that gave these values, JAX's array with its axes in the tensor's order."""
        found: dict[int, Any] = {}
        if tensor.dtype.kind != "f" or tensor.size not in self._by_size:
            return found
        flat = _unmasked(tensor).reshape(-1)
        norm = _norm(flat)
        for call, array, own_norm in self._by_size[tensor.size]:
            if call not in found and abs(norm - own_norm) <= _TOLERANCE * own_norm:
                arranged = _arranged(array, flat, _TOLERANCE * own_norm)
                if arranged is not None:
                    found[call] = arranged
        return found


def _arranged(array: Any, flat: Any, allowed: float) -> Any:
    """The converter moves the channels last, and may merge or split axes."""
    array = np.squeeze(array)
    orders = itertools.permutations(range(array.ndim))
    glance = np.linspace(0, flat.size - 1, min(_GLANCE, flat.size)).astype(int)
    rough = 100 * allowed * (glance.size / flat.size) ** 0.5
    for order in itertools.islice(orders, None if array.ndim <= _MOST_PERMUTED_AXES else 1):
        moved = array.transpose(order)
        is_near = _norm(_unmasked(moved.flat[glance]) - flat[glance]) <= rough
        if is_near and _norm(_unmasked(moved).reshape(-1) - flat) <= allowed:
            return moved
    return None


def _unmasked(array: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(array) < _LARGEST, array, 0)


def _norm(array: Any) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))
