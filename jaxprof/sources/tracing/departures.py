"""Where the program that jaxprof measures differs from the one that the user calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxprof.graph.jit_calls import JitCall
from jaxprof.results.profile import DEPARTURE, Notice
from jaxprof.sources.model import Source
from jaxprof.sources.trees import is_array

# XLA gains nothing worth measuring from knowing smaller constants.
_NOTABLE_CONSTANTS = 2**20


def departure(cause: str, message: str, advice: str) -> Notice:
    return Notice(DEPARTURE, message, advice, cause=cause)


def departures(source: Source, calls: Sequence[JitCall], arrays: Sequence[Any]) -> Iterator[Notice]:
    """`arrays` are those that the user gave."""
    is_spread = any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in arrays)
    if is_spread or any(call.places_arrays for call in calls):
        yield departure(
            "placement",
            "It ran on one device, without the shardings or layouts of its arrays.",
            "The times hold no communication, and are those of the whole arrays.",
        )
    if any(call.options for call in calls) and any(c.options != calls[0].options for c in calls):
        yield departure(
            "options",
            "Its jitted parts have different compiler options, and it was compiled as one program, "
            "with all of them.",
            "Profile each jitted function by itself.",
        )
    called = source.method if callable(source.method) else source.target
    closed_over = sum(x.nbytes for call in calls for x in call.constants if is_array(x))
    if hasattr(called, "lower") and closed_over >= _NOTABLE_CONSTANTS:
        yield departure(
            "constants",
            "The arrays that it closes over were passed as arguments, where jit compiles them in.",
            "XLA can rearrange constants once, while it compiles. Pass them as arguments yourself.",
        )
    if wrapper := next((call.wrapper for call in calls if call.wrapper), None):
        yield departure(
            "python",
            f"The time that {wrapper} spends in Python, to walk its arguments, is left out.",
            "It matters if the model takes under a few milliseconds.",
        )
