"""Leaves the CPU's caches as an op finds them inside its model.

Between two of an op's runs there, the other ops read their weights and activations, which pushes
its own weights out. Called back to back, the op would find everything warm, and seem too fast. So
slices are called in order, in groups that take as much memory as the model does.
"""

from contextlib import suppress
from typing import Any, Callable, List

import numpy as np

_CACHE_LINE = 64
# More than a board's caches, and as much as one core of a desktop can use.
_MOST_BYTES = 32 * 2**20
# Intel's vector units fall asleep within a millisecond, and slow the next op while they wake.
# Inside a model they never rest, so this much of each array is read with vector instructions.
_DENSE_BYTES = 2 * 2**20
# Each loaded slice has an interpreter of its own, which takes memory.
_MOST_IN_A_GROUP = 64


class Caches:
    def __init__(self, model_bytes: int) -> None:
        """With no bytes, each slice is a group by itself, and the caches are left alone."""
        self._bytes = min(model_bytes, _MOST_BYTES)
        self._others = np.ones(self._bytes, np.uint8)

    def is_full(self, sizes: List[int]) -> bool:
        """Whether slices of these sizes make a group."""
        return sum(sizes) >= self._bytes or len(sizes) >= _MOST_IN_A_GROUP

    def filler(self, sizes: List[int]) -> Callable[[], None]:
        """Returns what to call before each pass through a group that is smaller than the model."""
        others = self._others[: max(self._bytes - sum(sizes), 0)]
        return lambda: _read(others)

    def preparer(self, views: List[Callable[[], Any]]) -> Callable[[], None]:
        """Returns what to call before a slice, whose activations are fresh in the real model."""

        def prepare() -> None:
            for view in views if self._bytes else ():
                with suppress(ValueError):  # An empty tensor has no memory.
                    _read(view())

        return prepare


def _read(array: Any) -> None:
    if array.size:
        content = array.reshape(-1).view(np.uint8)
        content[::_CACHE_LINE][: max((content.size - _DENSE_BYTES) // _CACHE_LINE, 1)].max()
        content[-_DENSE_BYTES:].max()
