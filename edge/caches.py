"""Leaves the CPU's caches as an op finds them inside its model.

Between two of an op's runs there, the other ops read their weights and activations, which pushes
its own weights out. Called back to back, the op would find everything warm, and seem too fast.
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


class Caches:
    def __init__(self, model_bytes: int) -> None:
        self._model_bytes = model_bytes
        self._others = np.ones(min(model_bytes, _MOST_BYTES), np.uint8)

    def preparer(self, views: List[Callable[[], Any]], own_bytes: int) -> Callable[[], None]:
        """Returns what to call before each timed call of this slice."""
        if not self._model_bytes:
            return lambda: None
        others = self._others[: max(self._model_bytes - own_bytes, 0)]

        def prepare() -> None:
            _read(others)
            for view in views:
                with suppress(ValueError):  # An empty tensor has no memory.
                    _read(view())

        return prepare


def _read(array: Any) -> None:
    if array.size:
        content = array.reshape(-1).view(np.uint8)
        content[::_CACHE_LINE][: max((content.size - _DENSE_BYTES) // _CACHE_LINE, 1)].max()
        content[-_DENSE_BYTES:].max()
