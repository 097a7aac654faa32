"""Runs the model once to count what its loops and conds do, and stops a loop that does not end."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxprof.errors import RequestError, plural
from jaxprof.graph.counting import CountingModel
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Counts

_LIMIT_VARIABLE, _USUAL_LIMIT_S = "JAXPROF_LOOP_SECONDS", 20.0
_MOST_ITERATIONS = 2**31 - 1
_GROWTH, _LEAST_GROWTH = 32, 1.5
# The next try is planned for this part of the time left, since its iterations may be slower.
_MARGIN = 0.8


def count_branches(
    graph: LayerGraph, model: CountingModel, run: Callable[..., list[Any]], arrays: Sequence[Any]
) -> Counts:
    """Counts how often each loop body and branch runs. `run` is the compiled `model`.

    A running program cannot be interrupted, so each try is allowed only so many iterations.
    """
    limit_s, allowed = _limit_s(), 1
    deadline = time.perf_counter() + limit_s
    while True:
        start = time.perf_counter()
        found = np.asarray(run(np.int32(allowed), *arrays)[0]).tolist()
        counts, now = dict(zip(model.branches, found, strict=True)), time.perf_counter()
        if sum(counts[body] for body in model.loops) < allowed:
            return counts
        growth = min(
            _GROWTH, _MARGIN * (deadline - now) / (now - start), _MOST_ITERATIONS / allowed
        )
        if growth < _LEAST_GROWTH:
            longest = max(model.loops, key=counts.__getitem__)
            raise RequestError(
                f"The while loop in '{graph.layer_of(model.loops[longest]).label}' had not ended "
                f"after {plural(counts[longest], 'iteration')}, and was stopped. "
                f"The limit is {limit_s:g} seconds.",
                "Synthetic inputs and random weights may never meet its condition: give real "
                "ones, with --input FILE.npy and --weights. If the loop really needs longer, "
                f"raise {_LIMIT_VARIABLE}.",
            )
        allowed = min(round(allowed * growth), _MOST_ITERATIONS)


def _limit_s() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_USUAL_LIMIT_S)
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise RequestError(
        f"{_LIMIT_VARIABLE} cannot be '{text}'.", "Give a number of seconds above zero."
    )
