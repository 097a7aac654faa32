"""Divides a graph into the smallest parts that cost what their ops cost in the whole."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph
from jaxprof.backends.tflite.flatbuffer.state import STAYS_INSIDE, State

# XNNPACK merges these, so apart they would take time that the model never spends.
_UNPACKS = ("DEQUANTIZE", "DENSIFY")
_TAKES_PADDING = ("CONV_2D", "DEPTHWISE_CONV_2D")
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_TAKES_A_CLAMP = frozenset(
    {*_TAKES_PADDING, "TRANSPOSE_CONV", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"}
    | {"ADD", "SUB", "MUL", "DIV"}
)


@dataclass(frozen=True)
class Slice:
    ops: list[int]  # in order, with those that unpack its weights
    main: int  # the op that does most of its work
    inputs: list[int]
    outputs: list[int]
    is_group: bool  # its ops pass state to each other, and cannot run apart
    helpers: list[int]  # other slices' ops, which set up its variables


def unpacked_weights(graph: Graph) -> dict[int, int]:
    """The op behind each tensor that is a weight in another form. It runs once, at loading."""
    unpackers: dict[int, int] = {}
    for op in graph.ops:
        reads, writes = graph.reads(op), graph.writes(op)
        is_constant = all(graph.data(t) is not None or t in unpackers for t in reads)
        if graph.kind(op) in _UNPACKS and reads and is_constant:
            unpackers.update({t: op for t in writes if t not in (*graph.subgraph.outputs, *reads)})
    return unpackers


def stored_as(graph: Graph, tensor: int, unpackers: dict[int, int]) -> int:
    """The tensor in the file that this one is unpacked from, or else itself."""
    while tensor in unpackers:
        tensor = graph.reads(unpackers[tensor])[0]
    return tensor


def slices_of(graph: Graph) -> list[Slice]:
    unpackers = unpacked_weights(graph)
    readers = Counter(tensor for op in graph.ops for tensor in graph.reads(op))
    readers.update(graph.subgraph.outputs)
    state = State(graph)
    group_of = state.inseparable()
    groups: dict[int, list[int]] = {}  # by their last op, which is when they can run
    alone_writer: dict[int, int] = {}
    for op in sorted(set(graph.ops) - set(unpackers.values())):
        if op in group_of:
            groups.setdefault(group_of[op], []).append(op)
            continue
        first = next(iter(graph.reads(op)), -1)
        before = alone_writer.get(first) if readers[first] == 1 else None
        is_merged = before is not None and _merges(graph.kind(before), graph.kind(op))
        groups[op] = [*(groups.pop(before) if before is not None and is_merged else ()), op]
        alone_writer.update(dict.fromkeys(graph.writes(op)[:1], op))

    slices = []
    for last, members in sorted(groups.items()):
        inside = Counter(tensor for op in members for tensor in graph.reads(op))
        ops = sorted({*members, *unpacking(graph, inside, unpackers)})
        helpers = sorted({each for op in members for each in state.helpers(op)} - set(members))
        made = [tensor for op in members for tensor in graph.writes(op)]
        known = {*made, *(tensor for op in helpers for tensor in graph.writes(op))}
        inputs = [t for t in inside if not (t in known or t in unpackers or graph.is_stored(t))]
        outputs = [t for t in made if readers[t] > inside[t] or not readers[t]]
        outputs = [t for t in outputs if graph.dtype(t) not in STAYS_INSIDE]
        main = _main(graph, members)
        slices.append(Slice(ops, main, inputs, outputs, last in group_of, helpers))
    return slices


def _merges(first: str, second: str) -> bool:
    is_padded = first == "PAD" and second in _TAKES_PADDING
    return is_padded or (first in _TAKES_A_CLAMP and second in _CLAMPS)


def unpacking(graph: Graph, tensors: Iterable[int], unpackers: dict[int, int]) -> set[int]:
    ops = {unpackers[tensor] for tensor in tensors if tensor in unpackers}
    return ops.union(*(unpacking(graph, graph.reads(op), unpackers) for op in ops))


def _main(graph: Graph, ops: Sequence[int]) -> int:
    heavy = [op for op in ops if graph.kind(op) in CONTRACTIONS]
    return next(iter(heavy or [op for op in ops if graph.kind(op) != "PAD"] or ops))
