"""Times a small model from the host, to find what this machine can do."""

import base64
import time
from typing import List, Union

import numpy as np

from . import memory
from .runtime import Runtime

# Four of these bytes, as a float32, are 0.011, so nothing overflows or becomes subnormal.
_FILL = b"\x3c"


def best_seconds(
    runtime: Runtime, parts: List[Union[str, int]], shape: List[int], dtype: str, budget_s: float
) -> float:
    """A part of the model's file is either base64, or the length of weights to make up."""
    model = b"".join(_FILL * p if isinstance(p, int) else base64.b64decode(p) for p in parts)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    loaded = runtime.load(model, [np.frombuffer(_FILL * size, dtype).reshape(shape)])
    times: List[float] = []
    while len(times) < 2 or sum(times) < budget_s:
        start = time.perf_counter()
        loaded.invoke()
        times.append(time.perf_counter() - start)
    del loaded, model
    memory.release()
    return min(times)
