"""Makes each read of a table's rows an EMBEDDING_LOOKUP, in the converter's process.

The converter gives a GATHER_ND or a SLICE, whose table the quantiser packs only in a model that is
int8 throughout.
"""

import math
from typing import Any

import numpy as np

from jaxprof.backends.tflite.flatbuffer.editing import add_constant, add_tensor, new_operator
from jaxprof.backends.tflite.flatbuffer.model_file import Graph

# A table with larger values is a mask or the like, which no smaller type can hold.
_LARGEST = float(np.finfo(np.float16).max)


def use_embedding_lookups(graph: Graph) -> None:
    operators = []
    for op in graph.ops:
        operators += (
            _lookup(graph, op) if _reads_rows(graph, op) else [graph.subgraph.operators[op]]
        )
    graph.subgraph.operators = operators


def _reads_rows(graph: Graph, op: int) -> bool:
    if graph.kind(op) not in ("GATHER_ND", "SLICE"):
        return False
    table, index = graph.reads(op)[:2]
    shape, result = graph.shape(table), graph.shape(graph.writes(op)[0])
    types = graph.dtype(table), graph.dtype(index)
    if types != ("float32", "int32") or graph.data(table) is None or len(shape) < 2 or 0 in result:
        return False
    if graph.kind(op) == "GATHER_ND":
        takes_whole_rows = graph.shape(index)[-1] == 1
    else:
        takes_whole_rows = result[1:] == shape[1:]
    values = graph.data(table).view("<f4")
    return takes_whole_rows and bool(values.min() >= -_LARGEST and values.max() <= _LARGEST)


def _lookup(graph: Graph, op: int) -> list[Any]:
    """The ops that replace `op`. EMBEDDING_LOOKUP takes only a flat list of row numbers."""
    (table, index, *_), (result,) = graph.reads(op), graph.writes(op)
    name, row_shape = graph.name(result), graph.shape(table)[1:]  # The name says whose op it is.
    count = math.prod(graph.shape(result)) // math.prod(row_shape)
    numbers = add_tensor(graph, name, [count], "int32")
    if graph.kind(op) == "GATHER_ND":
        operators = [_reshape(graph, index, numbers)]
    else:  # `index` is the slice's first cell.
        first, steps = add_tensor(graph, name, [1], "int32"), add_constant(graph, range(count))
        bounds = add_constant(graph, [0]), add_constant(graph, [1])
        operators = [
            new_operator(graph, "SLICE", [index, *bounds], first),
            new_operator(graph, "ADD", [first, steps], numbers),
        ]
    rows = add_tensor(graph, name, [count, *row_shape], "float32")
    lookup = new_operator(graph, "EMBEDDING_LOOKUP", [numbers, table], rows)
    return [*operators, lookup, _reshape(graph, rows, result)]


def _reshape(graph: Graph, source: int, result: int) -> Any:
    return new_operator(
        graph, "RESHAPE", [source, add_constant(graph, graph.shape(result))], result
    )
