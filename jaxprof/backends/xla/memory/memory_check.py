"""Whether a case fits in this machine's memory, and how much of a device's memory it took."""

from collections.abc import Mapping

from jaxprof import agent_code
from jaxprof.backends.xla.devices import Device
from jaxprof.free_memory import free_bytes, require_memory
from jaxprof.graph.layers import LayerGraph, Piece
from jaxprof.graph.memory import footprints
from jaxprof.graph.ops import Value
from jaxprof.results.resources import DeviceMemory, Memory


def check_memory(
    graph: LayerGraph,
    device: Device,
    compiled: Mapping[Piece, Memory],
    runs_alone: bool,
    loaded: int = 0,
) -> None:
    """Raises MemoryError. Before compiling, only what the shapes make certain is counted.

    `loaded` is the bytes of the case's arrays that are on the device already.
    """
    # NumPy keeps its own copy of the inputs, and of one weight at a time.
    on_host = sum(value.nbytes for value in graph.whole.inputs if not value.weights)
    loading = max((value.nbytes for value in graph.whole.inputs if value.weights), default=0)
    if device.platform != "cpu":
        require_memory(on_host + loading)
        return

    count = len(device.members)  # CPU devices share this machine's memory.

    def size(value: Value) -> int:
        return count * device.shardings.device_bytes(value) if device.shardings else value.nbytes

    def temporaries(piece: Piece) -> int:
        return count * compiled[piece].temporaries if piece in compiled else 0

    given, outputs = (sum(map(size, each)) for each in (graph.whole.inputs, graph.whole.outputs))
    stages = [given - loaded + outputs + temporaries(graph.whole)]  # Donated arrays are copies.
    if runs_alone:  # The whole model's outputs are kept, to check the layers' against.
        held = footprints(graph, size=size)
        kept = outputs + sum(map(size, graph.whole.input_output_aliases))
        stages += [kept + each.live + temporaries(layer.piece) for layer, each in held.items()]
    require_memory(on_host + max(*stages, 2 * loading))


def peak_bytes(device: Device) -> int | None:
    peak = (device.jax_device.memory_stats() or {}).get("peak_bytes_in_use")
    return None if peak is None else int(peak)


def memory_of(device: Device) -> DeviceMemory | None:
    if device.platform == "cpu":
        free = free_bytes()
        return DeviceMemory(free, agent_code.memory.total()) if free else None
    limit = (device.jax_device.memory_stats() or {}).get("bytes_limit")
    return DeviceMemory(int(limit)) if limit else None
