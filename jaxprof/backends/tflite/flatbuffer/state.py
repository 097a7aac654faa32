"""Which ops hold state in variables and tables, and which of them cannot run apart."""

from collections.abc import Hashable, Iterator
from functools import cached_property

from jaxprof.backends.tflite.flatbuffer.cutting import reachable
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# Python cannot take these from one interpreter to the next.
STAYS_INSIDE = (
    *("resource", "variant", "int2", "int4", "uint4"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_MAKES_A_HANDLE = ("VAR_HANDLE", "HASHTABLE")
_ONLY_READS = ("READ_VARIABLE", "HASHTABLE_FIND", "HASHTABLE_SIZE")


class State:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, _handle_makers(graph)
        self._setups = [op for op in graph.ops if graph.kind(op) == "CALL_ONCE"]

    def helpers(self, op: int) -> set[int]:
        """What an op needs beside it to run apart: its handles, and their first values."""
        makers = {self._makers[t] for t in self._graph.reads(op) if t in self._makers}
        return {*makers, *self._setups} if op in self._resources else set()

    def inseparable(self) -> dict[int, int]:
        """For each op that needs what another left behind, or lies between such ops, the last."""
        spans: list[range] = []
        for first, last in sorted(pair for pair in self._dependences() if pair[0] != pair[1]):
            if spans and first in spans[-1]:
                first, last = spans[-1].start, max(last, spans.pop()[-1])
            spans.append(range(first, last + 1))
        return {op: span[-1] for span in spans for op in span}

    def _dependences(self) -> Iterator[tuple[int, int]]:
        """A streaming model reads each variable before it assigns it, and so has none."""
        graph = self._graph
        first: dict[Hashable, int] = {}
        for op in graph.ops:
            for tensor in graph.reads(op) + graph.writes(op):
                stays = graph.dtype(tensor) in STAYS_INSIDE and graph.data(tensor) is None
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
        """Those that each op uses, also inside the subgraphs that it runs."""
        graph, used = self._graph, {}
        for op in set(graph.ops) - set(self._setups):
            own = {_named_by(graph, self._makers[t]) for t in graph.reads(op) if t in self._makers}
            for inner in (Graph(graph.model, index) for index in reachable(graph, [op])):
                own |= {_named_by(inner, maker) for maker in _handle_makers(inner).values()}
            if own:
                used[op] = own
        return used


def _handle_makers(graph: Graph) -> dict[int, int]:
    """The op behind each handle."""
    return {
        t: op for op in graph.ops if graph.kind(op) in _MAKES_A_HANDLE for t in graph.writes(op)
    }


def _named_by(graph: Graph, maker: int) -> Hashable:
    """Several handles can name one resource."""
    options = graph.subgraph.operators[maker].builtinOptions
    return repr(vars(options)) if options else ""
