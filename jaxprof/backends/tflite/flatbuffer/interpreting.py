"""Runs a model in this process, to check it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.flatbuffer.file_rows import running_ops
from jaxprof.backends.tflite.flatbuffer.model_file import Graph


def to_input_type(graph: Graph, tensor: int, array: Any) -> Any:
    """The array as the tensor takes it. Real numbers for a quantised input are scaled."""
    dtype, array = np.dtype(graph.dtype(tensor)), np.asarray(array)
    if array.dtype.kind == "f" and (quantization := graph.quantization(tensor)):
        scale, zero = quantization
        limits = np.iinfo(dtype)
        array = np.clip(np.round(array / scale) + zero, limits.min, limits.max)
    return np.asarray(array, dtype, order="C")


def run_once(path: Path, graph: Graph, inputs: Sequence[Any], keeps_all: bool = False) -> Any:
    """Returns the interpreter. `keeps_all` turns delegates off and keeps every tensor."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(
        model_path=str(path),
        experimental_preserve_all_tensors=keeps_all,
        experimental_op_resolver_type=plain if keeps_all else OpResolverType.AUTO,
    )
    interpreter.allocate_tensors()
    invoke(interpreter, graph, inputs)
    return interpreter


def invoke(interpreter: Any, graph: Graph, inputs: Sequence[Any]) -> None:
    for tensor, array in zip(graph.subgraph.inputs, inputs, strict=True):
        interpreter.set_tensor(tensor, to_input_type(graph, tensor, array))
    interpreter.invoke()


def ops_outside_delegates(interpreter: Any, graph: Graph) -> list[int] | None:
    """The ops that TFLite's own kernels run. None if this runtime does not list its nodes.

    A delegate's node stands for all the ops between its inputs and its outputs.
    """
    if not hasattr(interpreter, "_get_ops_details"):
        return None
    makers = {tensor: op for op in graph.ops for tensor in graph.writes(op)}
    delegated: set[int] = set()
    for node in interpreter._get_ops_details()[len(graph.ops) :]:
        inputs, waiting = set(map(int, node["inputs"])), list(map(int, node["outputs"]))
        while waiting:
            op = makers.get(tensor := waiting.pop())
            if op is not None and tensor not in inputs and op not in delegated:
                delegated.add(op)
                waiting += graph.reads(op)
    return [op for op in running_ops(graph) if op not in delegated]
