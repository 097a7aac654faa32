"""Finds which of a converted model's tensors hold which layers' outputs, by their values."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

# Well above float32 rounding in a deep network, and well below the effect of any real layer.
_TOLERANCE = 1e-3
# Rounding alone can put this much between two tensors, or make one this many times as far off.
_ROUNDING, _AS_CLOSE = 1e-5, 10
# Past this a value is a mask. The converter writes -inf as the lowest float.
_LARGEST = 1e30
_GLANCE = 512
_MOST_PERMUTED_AXES = 5


class Matcher:
    def __init__(self, outputs: Mapping[tuple[int, int], Any]) -> None:
        """Takes JAX's arrays, by call and position."""
        self._by_size = defaultdict(list)
        for output, array in outputs.items():
            self._by_size[array.size].append((output, array, _norm(_unmasked(array))))

    def matches(self, tensors: Iterable[tuple[int, Any]]) -> dict[int, dict[int, Any]]:
        """By tensor, each call that gave its values, and JAX's array in the tensor's axis order.

        A layer that changes little, such as a norm of what is nearly normal, has steps that come
        close to its output. Only the tensors that are about as close as the closest hold it.
        """
        near = [(number, *match) for number, x in tensors for match in self._near(x)]
        least: dict[tuple[int, int], float] = {}
        for _, output, _, distance in near:
            least[output] = min(distance, least.get(output, distance))
        found: dict[int, dict[int, Any]] = defaultdict(dict)
        for number, output, arranged, distance in near:
            if distance <= max(_ROUNDING, _AS_CLOSE * least[output]):
                found[number].setdefault(output[0], arranged)
        return found

    def _near(self, tensor: Any) -> Iterator[tuple[tuple[int, int], Any, float]]:
        if tensor.size not in self._by_size:
            return
        flat = _unmasked(tensor).reshape(-1)
        norm, has_mask = _norm(flat), _has_mask(tensor)
        for output, array, own_norm in self._by_size[tensor.size]:
            allowed = _TOLERANCE * own_norm
            if abs(norm - own_norm) > allowed or (has_mask and not _has_mask(array)):
                continue  # A NaN is not the zero that a `where` then makes of it.
            if match := _arranged(array, flat, allowed):
                yield output, match[0], match[1] / (own_norm or 1.0)


def _arranged(array: Any, flat: Any, allowed: float) -> tuple[Any, float] | None:
    """With its distance. The converter moves the channels last, and may merge or split axes."""
    array = np.squeeze(array)
    orders = itertools.permutations(range(array.ndim))
    glance = np.linspace(0, flat.size - 1, min(_GLANCE, flat.size)).astype(int)
    rough = 100 * allowed * (glance.size / flat.size) ** 0.5
    for order in itertools.islice(orders, None if array.ndim <= _MOST_PERMUTED_AXES else 1):
        moved = array.transpose(order)
        is_near = _norm(_unmasked(moved.flat[glance]) - flat[glance]) <= rough
        if is_near and (distance := _norm(_unmasked(moved).reshape(-1) - flat)) <= allowed:
            return moved, distance
    return None


def _has_mask(array: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return not (np.abs(array) < _LARGEST).all()


def _unmasked(array: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(array) < _LARGEST, array, 0)


def _norm(array: Any) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))
