"""How far an array is from its expected values."""

import math
from typing import Any

import numpy as np

from .wire import Message

# Compared a part at a time, so that a large tensor is not in memory several times over.
_CHUNK = 2**16
# Past this a value is a mask. The converter writes -inf as the lowest float.
_LARGEST = 1e30


class Deviation:
    """Adds up the errors of any number of arrays against their expected values."""

    def __init__(self) -> None:
        self.squared = 0.0  # of the expected values
        self._squared_error = self._most = 0.0
        self._lowest, self._highest = math.inf, -math.inf
        self._is_finite = True

    def add(self, actual: Any, expected: Any, scale: float = 1.0, zero: float = 0.0) -> None:
        pair = actual.reshape(-1), expected.reshape(-1)
        for start in range(0, expected.size, _CHUNK):
            ours, theirs = (x[start : start + _CHUNK].astype(np.float64) for x in pair)
            with np.errstate(invalid="ignore"):
                counted = np.abs(theirs) < _LARGEST
            ours, theirs = (ours[counted] - zero) * scale, theirs[counted]
            if not np.isfinite(ours).all():
                self._is_finite = False
                return
            if theirs.size:
                error = np.abs(ours - theirs)
                self._squared_error += float(np.square(error).sum())
                self.squared += float(np.square(theirs).sum())
                self._most = max(self._most, float(error.max()))
                self._lowest = min(self._lowest, float(theirs.min()))
                self._highest = max(self._highest, float(theirs.max()))

    def result(self) -> Message:
        """`rms` is a fraction of the expected values' own RMS, and `most` of their range.

        Both are None if nothing could be compared, or if a value is not finite where it should be.
        """
        span = self._highest - self._lowest
        if not self._is_finite or span < 0 or (self._most and not self.squared):
            return {"rms": None, "most": None, "finite": self._is_finite}
        return {
            "rms": min(math.sqrt(self._squared_error / (self.squared or 1.0)), _LARGEST / 10),
            "most": min(self._most / (span or abs(self._highest) or 1.0), _LARGEST / 10),
            "finite": True,
        }


def deviation(actual: Any, expected: Any, scale: float = 1.0, zero: float = 0.0) -> Message:
    total = Deviation()
    total.add(actual, expected, scale, zero)
    return total.result()
