"""How far an array is from the one that it should be."""

import math
from typing import Any

import numpy as np

from .wire import Message

# Compared a part at a time, so that a large tensor is not in memory several times over.
_CHUNK = 2**16
# Past this a value is a mask. The converter writes -inf as the lowest float.
_LARGEST = 1e30


def deviation(actual: Any, expected: Any, scale: float = 1.0, zero: float = 0.0) -> Message:
    """`rms` is a fraction of the expected values' own RMS, and `most` of their range.

    Both are None if nothing could be compared, or if `actual` is not finite where it should be.
    """
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    squared_error = squared = most = 0.0
    lowest, highest = math.inf, -math.inf
    for start in range(0, expected.size, _CHUNK):
        ours, theirs = (x[start : start + _CHUNK].astype(np.float64) for x in (actual, expected))
        with np.errstate(invalid="ignore"):
            counted = np.abs(theirs) < _LARGEST
        ours, theirs = (ours[counted] - zero) * scale, theirs[counted]
        if not np.isfinite(ours).all():
            return {"rms": None, "most": None, "finite": False}
        if theirs.size:
            error = np.abs(ours - theirs)
            squared_error += float(np.square(error).sum())
            squared += float(np.square(theirs).sum())
            most = max(most, float(error.max()))
            lowest, highest = min(lowest, float(theirs.min())), max(highest, float(theirs.max()))
    if highest < lowest or (most and not squared):
        return {"rms": None, "most": None, "finite": True}
    return {
        "rms": min(math.sqrt(squared_error / (squared or 1.0)), _LARGEST / 10),
        "most": min(most / (highest - lowest or abs(highest) or 1.0), _LARGEST / 10),
        "finite": True,
    }
