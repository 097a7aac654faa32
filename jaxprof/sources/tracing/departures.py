"""Where the program that jaxprof measures differs from the one that the user calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax.linen import Partitioned

from jaxprof.graph.jit_calls import JitCall
from jaxprof.graph.layers import LayerGraph
from jaxprof.results.profile import DEPARTURE, Notice
from jaxprof.sources.model import Model, Source
from jaxprof.sources.pytrees import is_array

# XLA gains nothing worth measuring from knowing smaller constants.
_NOTABLE_CONSTANTS = 2**20


def departure(cause: str, message: str, advice: str) -> Notice:
    return Notice(DEPARTURE, message, advice, cause=cause)


def departures(
    source: Source, calls: Sequence[JitCall], model: Model, graph: LayerGraph
) -> Iterator[Notice]:
    if any(call.places_arrays for call in calls):
        yield departure(
            "placement",
            "It ran with default array layouts, and with every array in the device's memory.",
            "The times include no transfers between the host and the device.",
        )
    if _is_annotated(model) and not graph.shardings and jax.sharding.get_mesh().empty:
        yield departure(
            "no-mesh",
            "It ran on one device: its weights have partitioning annotations, but no mesh is set.",
            "Call jax.set_mesh in the model's file. --cpu-devices gives a CPU several devices.",
        )
    if any(call.options for call in calls) and any(c.options != calls[0].options for c in calls):
        yield departure(
            "options",
            "Its jitted parts have different compiler options, and it was compiled as one program, "
            "with all of them.",
            "Profile each jitted function by itself.",
        )
    closed_over = sum(x.nbytes for call in calls for x in call.constants if is_array(x))
    if hasattr(source.function, "lower") and closed_over >= _NOTABLE_CONSTANTS:
        yield departure(
            "constants",
            "The arrays that it closes over were passed as arguments, whereas jit compiles them "
            "in as constants.",
            "XLA can constant-fold them, so your times may differ. To get these times, pass them "
            "as arguments.",
        )
    if wrapper := next((call.wrapper for call in calls if call.wrapper), None):
        yield departure(
            "python",
            f"The time that {wrapper} spends in Python, to flatten its arguments, is left out.",
            "It matters if the model takes under a few milliseconds.",
        )


def _is_annotated(model: Model) -> bool:
    def is_box(node: Any) -> bool:
        return isinstance(node, Partitioned)

    tree = model.weights.tree([weight.like for weight in model.weights.items])
    return any(is_box(node) and any(node.names) for node in jax.tree.leaves(tree, is_leaf=is_box))
