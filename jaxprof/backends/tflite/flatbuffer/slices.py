"""Divides a graph into the smallest parts that cost what their ops cost in the whole."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxprof.backends.tflite.flatbuffer.cutting import reachable
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph

# XNNPACK merges these ops, so apart they would take time that the model never spends.
_UNPACKS = ("DEQUANTIZE", "DENSIFY")
_TAKES_PADDING = ("CONV_2D", "DEPTHWISE_CONV_2D")
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_TAKES_A_CLAMP = frozenset(
    {*_TAKES_PADDING, "TRANSPOSE_CONV", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D"}
    | {"ADD", "SUB", "MUL", "DIV"}
)

# Python cannot take tensors of these types from one interpreter to the next.
_STAYS_INSIDE = (
    *("resource", "variant", "int2", "int4", "uint4"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_MAKES_A_HANDLE = ("VAR_HANDLE", "HASHTABLE")
_ONLY_READS = ("READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")


@dataclass(frozen=True)
class Slice:
    ops: list[int]  # in order, with the ops that unpack the slice's weights
    main: int  # the op that does most of the work
    inputs: list[int]
    outputs: list[int]
    is_group: bool  # The ops pass state to each other, and cannot run apart
    helpers: list[int]  # other slices' ops, which set up this slice's variables


def unpacked_weights(graph: Graph) -> dict[int, int]:
    """The op behind each tensor that is a weight in another form. Such an op runs at loading."""
    unpackers: dict[int, int] = {}
    for op in graph.ops:
        reads, writes = graph.reads(op), graph.writes(op)
        is_constant = all(graph.data(t) is not None or t in unpackers for t in reads)
        if graph.kind(op) in _UNPACKS and reads and is_constant:
            unpackers.update({t: op for t in writes if t not in (*graph.subgraph.outputs, *reads)})
    return unpackers


def stored_as(graph: Graph, tensor: int, unpackers: dict[int, int]) -> int:
    """The tensor in the file that `tensor` is unpacked from, or else `tensor` itself."""
    while tensor in unpackers:
        tensor = graph.reads(unpackers[tensor])[0]
    return tensor


def slices_of(graph: Graph) -> list[Slice]:
    unpackers = unpacked_weights(graph)
    readers = Counter(tensor for op in graph.ops for tensor in graph.reads(op))
    readers.update(graph.subgraph.outputs)
    state = _StatefulOps(graph)
    group_of = state.inseparable()
    groups: dict[int, list[int]] = {}  # by their last op, which is when they can run
    alone_writer: dict[int, int] = {}
    for op in sorted(set(graph.ops) - set(unpackers.values())):
        if op in group_of:
            groups.setdefault(group_of[op], []).append(op)
            continue
        first = next(iter(graph.reads(op)), -1)
        before = alone_writer.get(first) if readers[first] == 1 else None
        if before is not None and _merges(graph.kind(before), graph.kind(op)):
            groups[op] = [*groups.pop(before), op]
        else:
            groups[op] = [op]
        alone_writer.update(dict.fromkeys(graph.writes(op)[:1], op))

    slices = []
    for last, members in sorted(groups.items()):
        inside = Counter(tensor for op in members for tensor in graph.reads(op))
        ops = sorted({*members, *unpacking_ops(graph, inside, unpackers)})
        helpers = sorted({each for op in members for each in state.helpers(op)} - set(members))
        made = [tensor for op in members for tensor in graph.writes(op)]
        known = {*made, *(tensor for op in helpers for tensor in graph.writes(op))}
        inputs = [t for t in inside if not (t in known or t in unpackers or graph.is_stored(t))]
        outputs = [t for t in made if readers[t] > inside[t] or not readers[t]]
        outputs = [t for t in outputs if graph.dtype(t) not in _STAYS_INSIDE]
        slices.append(
            Slice(
                ops=ops,
                main=_main_op(graph, members),
                inputs=inputs,
                outputs=outputs,
                is_group=last in group_of,
                helpers=helpers,
            )
        )
    return slices


def _merges(first: str, second: str) -> bool:
    is_padded = first == "PAD" and second in _TAKES_PADDING
    return is_padded or (first in _TAKES_A_CLAMP and second in _CLAMPS)


def unpacking_ops(graph: Graph, tensors: Iterable[int], unpackers: dict[int, int]) -> set[int]:
    """All the ops that are needed to unpack these tensors."""
    ops = {unpackers[tensor] for tensor in tensors if tensor in unpackers}
    return ops.union(*(unpacking_ops(graph, graph.reads(op), unpackers) for op in ops))


def _main_op(graph: Graph, ops: Sequence[int]) -> int:
    heavy = [op for op in ops if graph.kind(op) in CONTRACTIONS]
    not_padding = [op for op in ops if graph.kind(op) != "PAD"]
    return (heavy or not_padding or ops)[0]


class _StatefulOps:
    """Which ops hold state in variables and tables, and which of those ops cannot run apart."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, _handle_makers(graph)
        self._setups = [op for op in graph.ops if graph.kind(op) == "CALL_ONCE"]

    def helpers(self, op: int) -> set[int]:
        """What an op needs beside it to run apart: its handles, and their first values."""
        makers = {self._makers[t] for t in self._graph.reads(op) if t in self._makers}
        return {*makers, *self._setups} if op in self._resources else set()

    def inseparable(self) -> dict[int, int]:
        """Groups the ops that pass state, with the ops between. Maps each to its group's last."""
        spans: list[range] = []
        for first, last in sorted(pair for pair in self._dependences() if pair[0] != pair[1]):
            if spans and first in spans[-1]:
                first, last = spans[-1].start, max(last, spans.pop()[-1])
            spans.append(range(first, last + 1))
        return {op: span[-1] for span in spans for op in span}

    def _dependences(self) -> Iterator[tuple[int, int]]:
        """Pairs of ops that pass state. A streaming model reads before it assigns, so has none."""
        graph = self._graph
        first: dict[Hashable, int] = {}
        for op in graph.ops:
            for tensor in graph.reads(op) + graph.writes(op):
                stays = graph.dtype(tensor) in _STAYS_INSIDE and graph.data(tensor) is None
                if graph.subgraph.tensors[tensor].isVariable or (
                    stays and tensor not in self._makers
                ):
                    yield first.setdefault(tensor, op), op
            for resource in self._resources.get(op, ()):
                if graph.kind(op) not in _ONLY_READS:
                    first.setdefault(resource, op)
                if graph.kind(op) != "ASSIGN_VARIABLE":
                    yield first.get(resource, op), op

    @cached_property
    def _resources(self) -> dict[int, set[Hashable]]:
        """The resources that each op uses, also inside the subgraphs that it runs."""
        graph, used = self._graph, {}
        for op in set(graph.ops) - set(self._setups):
            own = {
                _resource_of(graph, self._makers[t]) for t in graph.reads(op) if t in self._makers
            }
            for inner in (Graph(graph.model, index) for index in reachable(graph, [op])):
                own |= {_resource_of(inner, maker) for maker in _handle_makers(inner).values()}
            if own:
                used[op] = own
        return used


def _handle_makers(graph: Graph) -> dict[int, int]:
    """The op behind each handle."""
    return {
        t: op for op in graph.ops if graph.kind(op) in _MAKES_A_HANDLE for t in graph.writes(op)
    }


def _resource_of(graph: Graph, maker: int) -> Hashable:
    """Several handles can name one resource."""
    options = graph.subgraph.operators[maker].builtinOptions
    return repr(vars(options)) if options else ""
