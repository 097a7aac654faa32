"""Checks that the layers, run in order, gave what the whole model gave."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxprof.graph.shardings import is_unreduced

# Compared a part at a time, so that a large output is not in memory several times over.
_CHUNK = 2**20


@dataclass(frozen=True)
class OutputCheck:
    error: float | None  # as a fraction of the largest output; None if nothing can be compared
    is_finite: bool


def check_outputs(chained: Sequence[Any], whole: Sequence[Any]) -> OutputCheck:
    """Integers are left out: a rounding error can move an argmax any distance."""
    differences, magnitudes, is_finite = [], [], True
    for ours, theirs in zip(chained, whole, strict=True):
        if is_unreduced(theirs) or not jnp.issubdtype(theirs.dtype, jnp.floating):
            continue
        ours, theirs = np.asarray(ours).ravel(), np.asarray(theirs).ravel()
        for start in range(0, theirs.size, _CHUNK):
            a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (ours, theirs))
            finite = np.isfinite(a) & np.isfinite(b)
            is_finite &= bool(finite.all())
            if finite.any():
                differences.append(np.abs(a[finite] - b[finite]).max())
                magnitudes.append(np.abs(b[finite]).max())
    if not differences:
        return OutputCheck(None, is_finite)
    return OutputCheck(float(max(differences) / (max(magnitudes) or 1.0)), is_finite)
