"""Whether a case fits in memory. On a CPU the kernel would kill the process, and raise nothing."""

import gc
import sys
from collections.abc import Mapping

from jaxprof.agent_code import agent_module
from jaxprof.backends.xla.devices import Device
from jaxprof.graph.layers import LayerGraph, Piece
from jaxprof.graph.memory import footprints
from jaxprof.results.resources import Memory

# For the allocator, and for the scratch memory of libraries, which XLA does not count.
_MARGIN = 1.1


def check_room(
    graph: LayerGraph, device: Device, compiled: Mapping[Piece, Memory], runs_alone: bool
) -> None:
    """Raises MemoryError. Before compiling, it counts only what shapes make certain."""
    given = sum(value.nbytes for value in graph.whole.inputs)
    outputs = sum(value.nbytes for value in graph.whole.outputs)
    # NumPy's own copy of the inputs stays, and that of one weight at a time.
    on_host = sum(value.nbytes for value in graph.whole.inputs if not value.weights)
    loading = max((value.nbytes for value in graph.whole.inputs if value.weights), default=0)
    if device.platform != "cpu":
        return require_room(on_host + loading)

    def temporaries(piece: Piece) -> int:
        return compiled[piece].temporaries if piece in compiled else 0

    stages = [given + outputs + temporaries(graph.whole)]
    if runs_alone:  # The whole model's outputs are kept, to check the layers' against.
        held = footprints(graph)
        stages += [outputs + each.live + temporaries(layer.piece) for layer, each in held.items()]
    require_room(on_host + max(*stages, 2 * loading))


def require_room(size: int) -> None:
    if sys.platform != "linux":  # No other system says how much is free.
        return
    free, needed = agent_module("memory").available(with_swap=False), _MARGIN * size
    if free is not None and needed > free:
        raise MemoryError(
            f"it needs an estimated {needed / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are free."
        )


def release_memory() -> None:
    gc.collect()  # A finished measurement's arrays are held by reference cycles.
    if sys.platform == "linux":
        agent_module("memory").release()


def peak_bytes(device: Device) -> int | None:
    peak = (device.jax_device.memory_stats() or {}).get("peak_bytes_in_use")
    return None if peak is None else int(peak)
