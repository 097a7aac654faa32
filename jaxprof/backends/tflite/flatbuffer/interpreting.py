"""Runs a model in this process, to check it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


class Runner:
    """Calls one signature of a file, or of its content, with real numbers in and out."""

    def __init__(self, model: Path | bytes, graph: Graph) -> None:
        from ai_edge_litert.interpreter import Interpreter

        source = (
            {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
        )
        self._graph, self._interpreter = graph, Interpreter(**source)
        self._is_ready = False

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Every call must have the shapes of the first."""
        graph, interpreter = self._graph, self._interpreter
        if graph.index:
            outputs = self._run_signature(inputs)
        else:
            if not self._is_ready:
                for tensor, array in zip(graph.subgraph.inputs, inputs, strict=True):
                    if list(np.shape(array)) != graph.shape(tensor):
                        interpreter.resize_tensor_input(tensor, np.shape(array))
                with without_native_log():
                    interpreter.allocate_tensors()
            interpreter.reset_all_variables()
            invoke(interpreter, graph, inputs)
            outputs = list(map(interpreter.get_tensor, graph.subgraph.outputs))
        self._is_ready = True
        pairs = zip(graph.subgraph.outputs, outputs, strict=True)
        return [to_real(graph, tensor, array) for tensor, array in pairs]

    def _run_signature(self, inputs: Sequence[Any]) -> list[Any]:
        graph = self._graph
        signature = next(x for x in graph.model.signatureDefs if x.subgraphIndex == graph.index)
        arrays = dict(zip(graph.subgraph.inputs, inputs, strict=True))
        fed = {
            x.name.decode(): to_input_type(graph, x.tensorIndex, arrays[x.tensorIndex])
            for x in signature.inputs
        }
        with without_native_log():
            made = self._interpreter.get_signature_runner(signature.signatureKey.decode())(**fed)
        by_tensor = {x.tensorIndex: made[x.name.decode()] for x in signature.outputs}
        return [by_tensor[tensor] for tensor in graph.subgraph.outputs]


def to_real(graph: Graph, tensor: int, array: Any) -> Any:
    """The numbers that a quantised tensor's values stand for. Any other's stay as they are."""
    scaling, array = graph.quantization(tensor), np.asarray(array)
    return np.asarray((array.astype(np.float32) - scaling[1]) * scaling[0]) if scaling else array


@contextmanager
def without_native_log() -> Iterator[None]:
    """The runtime announces its delegate on standard error, and has no setting against that."""
    usual, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(usual, 2)
        os.close(usual)
        os.close(nowhere)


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
