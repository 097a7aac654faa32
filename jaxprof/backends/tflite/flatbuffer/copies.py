"""The ops of a model that only move values, and the state that can be updated where it lies."""

from collections.abc import Iterator

from jaxprof.backends.tflite.flatbuffer.file_rows import running_ops
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# Each kind of op that moves a whole tensor, with the primitive of JAX's that asks for that.
PRIMITIVES = {
    "TRANSPOSE": "transpose",
    **dict.fromkeys(("PAD", "PADV2"), "pad"),
    **dict.fromkeys(("BROADCAST_TO", "TILE"), "broadcast_in_dim"),
    **dict.fromkeys(("CONCATENATION", "PACK"), "concatenate"),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), None),
}


def copying_ops(graph: Graph) -> list[int]:
    """Leaves out the work on indices and masks."""
    ops = (op for op in running_ops(graph) if graph.kind(op) in PRIMITIVES)
    return [op for op in ops if graph.dtype(graph.writes(op)[0]) not in ("int32", "int64", "bool")]


def is_updated_in_place(graph: Graph, old: int, new: int) -> bool:
    """Whether one buffer can hold the input `old` and the output `new`, and so save a copy.

    DYNAMIC_UPDATE_SLICE writes only its slice if it finds both at one address. Delegates change
    the order of ops, so any other reader of `old` must be one that the update depends on.
    """
    makers = {tensor: op for op in graph.ops for tensor in graph.writes(op)}
    update = makers.get(new)
    if update is None or graph.kind(update) != "DYNAMIC_UPDATE_SLICE":
        return False
    target, *others = graph.reads(update)
    if target != old or old in (*others, *graph.subgraph.outputs):
        return False
    earlier, waiting = {update}, [update]
    while waiting:
        found = {makers[t] for t in graph.reads(waiting.pop()) if t in makers} - earlier
        earlier |= found
        waiting += found
    return all(op in earlier for op in graph.ops if old in graph.reads(op))


def written_inputs(graph: Graph) -> Iterator[tuple[int, int]]:
    """The position of each input that comes out with some slices replaced, and of that output."""
    updates = (op for op in graph.ops if graph.kind(op) == "DYNAMIC_UPDATE_SLICE")
    sources = {graph.writes(op)[0]: graph.reads(op)[0] for op in updates}
    for position, output in enumerate(graph.subgraph.outputs):
        tensor = output
        while tensor in sources:
            tensor = sources[tensor]
        if tensor != output and tensor in graph.subgraph.inputs:
            yield graph.subgraph.inputs.index(tensor), position
