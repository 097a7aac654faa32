"""Cuts a graph into the smallest models that cost what their ops cost in the whole."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph

# XNNPACK merges these, so apart they would take time that the model never spends.
_UNPACKS = ("DEQUANTIZE", "DENSIFY")
_TAKES_PADDING = ("CONV_2D", "DEPTHWISE_CONV_2D")
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_TAKES_A_CLAMP = frozenset(
    {*_TAKES_PADDING, "TRANSPOSE_CONV", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"}
    | {"ADD", "SUB", "MUL", "DIV"}
)
# Python cannot take these from one interpreter to the next.
_STAYS_INSIDE = ("resource", "variant", "int2", "int4", "uint4", "bfloat16")
# It lets XNNPACK compute in float16.
_KEPT_METADATA = b"reduced_precision_support"


@dataclass(frozen=True)
class Slice:
    ops: list[int]  # in order, with those that unpack its weights
    main: int  # the op that does most of its work
    inputs: list[int]
    outputs: list[int]
    is_group: bool = False  # its ops share state, and cannot run apart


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
    group_of = _inseparable(graph)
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
        ops = sorted({*members, *_unpacking(graph, inside, unpackers)})
        made = [tensor for op in members for tensor in graph.writes(op)]
        inputs = [t for t in inside if not (t in made or t in unpackers or graph.is_stored(t))]
        outputs = [t for t in made if readers[t] > inside[t] or not readers[t]]
        outputs = [t for t in outputs if graph.dtype(t) not in _STAYS_INSIDE]
        slices.append(Slice(ops, _main(graph, members), inputs, outputs, last in group_of))
    return slices


def _merges(first: str, second: str) -> bool:
    is_padded = first == "PAD" and second in _TAKES_PADDING
    return is_padded or (first in _TAKES_A_CLAMP and second in _CLAMPS)


def _unpacking(graph: Graph, tensors: Iterable[int], unpackers: dict[int, int]) -> set[int]:
    ops = {unpackers[tensor] for tensor in tensors if tensor in unpackers}
    return ops.union(*(_unpacking(graph, graph.reads(op), unpackers) for op in ops))


def _main(graph: Graph, ops: Sequence[int]) -> int:
    heavy = [op for op in ops if graph.kind(op) in CONTRACTIONS]
    return next(iter(heavy or [op for op in ops if graph.kind(op) != "PAD"] or ops))


def _inseparable(graph: Graph) -> dict[int, int]:
    """For each op that shares state with others, or lies between such ops, the last of them."""
    users: dict[int | str, list[int]] = {}
    for op in graph.ops:
        if graph.kind(op) == "CALL_ONCE":  # It sets up the resources, without naming them.
            users.setdefault("resource", []).append(op)
        for tensor in graph.reads(op) + graph.writes(op):
            if graph.dtype(tensor) == "resource":
                users.setdefault("resource", []).append(op)
            elif graph.subgraph.tensors[tensor].isVariable or (
                graph.dtype(tensor) in _STAYS_INSIDE and graph.data(tensor) is None
            ):
                users.setdefault(tensor, []).append(op)
    spans: list[range] = []
    for first, last in sorted((ops[0], ops[-1]) for ops in users.values() if ops[0] != ops[-1]):
        if spans and first in spans[-1]:
            first, last = spans[-1].start, max(last, spans.pop()[-1])
        spans.append(range(first, last + 1))
    return {op: span[-1] for span in spans for op in span}


def cut(graph: Graph, ops: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> Any:
    """A model of these ops alone. It shares the original's weights."""
    numbers: dict[int, int] = {}

    def renumbered(tensors: Iterable[int]) -> list[int]:
        return [-1 if t < 0 else numbers.setdefault(int(t), len(numbers)) for t in tensors]

    main = schema.SubGraphT()
    main.inputs, main.outputs = renumbered(inputs), renumbered(outputs)
    main.operators = [copy.copy(graph.subgraph.operators[op]) for op in ops]
    for operator in main.operators:
        operator.inputs, operator.outputs = map(renumbered, (operator.inputs, operator.outputs))
        if operator.intermediates is not None:
            operator.intermediates = renumbered(operator.intermediates)
    main.tensors = [graph.subgraph.tensors[tensor] for tensor in numbers]

    # Loops and branches refer to subgraphs by position, so the unused ones stay, empty.
    empty = schema.SubGraphT()
    empty.tensors = empty.operators = empty.inputs = empty.outputs = []
    source, called = graph.model, reachable(graph, ops)
    rest = range(1, max(called, default=0) + 1)
    model = schema.ModelT()
    model.version, model.operatorCodes = source.version, source.operatorCodes
    model.subgraphs = [
        main,
        *(copy.copy(source.subgraphs[i] if i in called else empty) for i in rest),
    ]
    model.metadata = [copy.copy(m) for m in source.metadata or () if m.name == _KEPT_METADATA]
    holders = list(model.metadata)
    for subgraph in model.subgraphs:
        subgraph.tensors = [copy.copy(tensor) for tensor in subgraph.tensors]
        holders += subgraph.tensors
    model.buffers = [schema.BufferT()]
    for holder in holders:
        buffer, holder.buffer = source.buffers[holder.buffer], 0
        if buffer.data is not None:
            if buffer not in model.buffers:
                model.buffers.append(buffer)
            holder.buffer = model.buffers.index(buffer)
    return model


def reachable(graph: Graph, ops: Sequence[int]) -> set[int]:
    """The subgraphs that these ops run, however deep."""
    found: set[int] = set()
    waiting = [index for op in ops for index in graph.called(op)]
    while waiting:
        inner = Graph(graph.model, waiting.pop())
        if inner.index not in found:
            found.add(inner.index)
            waiting += [index for op in inner.ops for index in inner.called(op)]
    return found
