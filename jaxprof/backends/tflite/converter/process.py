"""Converts, maps, quantises and checks one model, in a process of its own, since that can abort.

Run with a folder that holds a `ConversionJob` and its arrays, and the folder for the result.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter import graph_edits
from jaxprof.backends.tflite.converter.conversion import (
    CALL_PREFIX,
    MODEL,
    REFERENCES,
    Conversion,
    ConversionJob,
    Stage,
    calls_named_in,
)
from jaxprof.backends.tflite.converter.float_model import FloatModel, pair_ops
from jaxprof.backends.tflite.converter.mapping import OpMap, OutputMatcher, map_ops
from jaxprof.backends.tflite.converter.own_errors import own_errors
from jaxprof.backends.tflite.converter.quantizing import calibrate
from jaxprof.backends.tflite.converter.references import OutputErrors, write_references
from jaxprof.backends.tflite.flatbuffer import model_file
from jaxprof.backends.tflite.flatbuffer.interpreting import ops_outside_delegates, run_once
from jaxprof.backends.tflite.flatbuffer.joining import share_buffers
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.flatbuffer.op_versions import declare_versions
from jaxprof.backends.tflite.flatbuffer.writer import write_model
from jaxprof.data.array_files import open_npy

_WEIGHTS_ONLY = ("fp16", "dynamic", "int4")


def main(work: Path, result: Path) -> None:
    job = ConversionJob.load(work)
    calls, layers = job.calls, range(len(job.layer_names))
    inputs, expected = (list(_load_arrays(work, name).values()) for name in ("input", "output"))

    graph = Graph(model_file.parse(_convert((work / "model.stablehlo").read_bytes())))
    graph_edits.narrow_paddings(graph)
    if job.quantize:
        graph_edits.use_embedding_lookups(graph, only_tied=job.quantize not in _WEIGHTS_ONLY)
    write_model(graph.model, work / MODEL)
    scopes = [" ".join(map(graph.name, graph.writes(op))) for op in graph.ops]
    interpreter = _run_or_exit(work / MODEL, graph, scopes, inputs, keeps_all=True)
    float_errors = OutputErrors(graph)
    float_errors.add(interpreter, expected)

    written = [t for op in graph.ops for t in graph.writes(op) if 0 not in graph.shape(t)]
    matches = OutputMatcher(_load_arrays(work, "layer")).matches(
        (t, interpreter.get_tensor(t)) for t in written if graph.dtype(t).startswith("float")
    )
    op_map = map_ops(graph, calls, job.output_calls, lambda tensor: matches.get(tensor, ()))
    op_layers = {op: calls[call].layer for op, call in op_map.owners.items()}
    graph_edits.name_tensors(graph, {op: job.layer_names[layer] for op, layer in op_layers.items()})
    graph_edits.add_signature(graph)

    final = _quantize(graph, op_map, job, work, result) if job.quantize else graph
    share_buffers(final.model)
    write_model(final.model, result / MODEL)
    float_op_of = pair_ops(final, graph)
    owners = [op_map.owners.get(float_op_of[op]) if op in float_op_of else None for op in final.ops]
    scopes = ["" if call is None else f"{CALL_PREFIX}{call}" for call in owners]
    errors = OutputErrors(final)
    deployed = _run_or_exit(result / MODEL, final, scopes, inputs)
    errors.add(deployed, expected)
    builtin_ops = ops_outside_delegates(deployed, final)
    del deployed  # It holds a packed copy of the weights.
    layer_errors: dict[int, float] = {}
    if job.quantize:
        twins = {float_op: op for op, float_op in float_op_of.items()}
        layer_errors = own_errors(graph, final, twins, op_layers, interpreter.get_tensor)

    # For each of the final model's tensors that has JAX's values: its layer, and those values.
    references: dict[int, tuple[int | None, Any]] = {}
    for op, float_op in float_op_of.items():
        for tensor, float_tensor in zip(final.writes(op), graph.writes(float_op), strict=True):
            if (call := op_map.holds.get(float_tensor)) is not None:
                references[tensor] = calls[call].layer, matches[float_tensor][call]
    for tensor, last, array in zip(final.subgraph.outputs, job.output_calls, expected, strict=True):
        references[tensor] = calls[last[-1]].layer if last else None, array

    layers_ended: dict[int | None, list[int]] = {}
    for call, op in op_map.ended_by.items():
        layers_ended.setdefault(op, []).append(calls[call].layer)
    varying = {call.layer for call in calls if call.varies}
    unmatched = calls[max(op_map.holds.values(), default=-1) + 1 :]
    Conversion(
        op_layers=[None if call is None else calls[call].layer for call in owners],
        op_ends=[layers_ended.get(float_op_of.get(op), []) for op in final.ops],
        constant_layers=[layer for layer in layers if layer not in varying],
        references=write_references(result / REFERENCES, final, references),
        float_error=float_errors.largest("most"),
        error=errors.largest("most"),
        first_unmatched=next((call.layer for call in unmatched if call.varies), None),
        rms_error=errors.largest("rms"),
        own_errors=[layer_errors.get(layer) for layer in layers],
        builtin_ops=builtin_ops,
    ).save(result)


def _quantize(graph: Graph, op_map: OpMap, job: ConversionJob, work: Path, result: Path) -> Graph:
    assert job.quantize
    Stage(quantize=job.quantize).save(work)
    named = work / "named.tflite"
    write_model(graph.model, named)
    files = (work / f"calibration-{position}.npy" for position in range(len(graph.subgraph.inputs)))
    stacks = [open_npy(file, file.name) for file in files] if job.quantize == "int8" else []
    calibration = calibrate(named, graph, zip(*stacks, strict=True)) if stacks else None
    op_layers = {op: job.calls[call].layer for op, call in op_map.owners.items()}
    op_ends: dict[int, list[int]] = {}
    for call, op in op_map.ended_by.items():
        op_ends.setdefault(op, []).append(job.calls[call].layer)
    model = FloatModel(named, op_layers, op_ends, calibration)
    model = model.ready_for(job.precision, zip(*stacks, strict=True))
    if job.keeps_float_model:
        model.save(result)
    quantized = Graph(model_file.parse(model.quantize(job.quantize, job.precision)))
    declare_versions(quantized)
    return quantized


def try_each(work: Path, count: int) -> None:
    """Converts and loads one layer after another. The last `Stage` names a layer that fails."""
    from ai_edge_litert.interpreter import Interpreter

    for number in range(count):
        if program := (work / f"{number}.stablehlo").read_bytes():
            Stage(single_layer=number).save(work)
            Interpreter(model_content=_convert(program)).allocate_tensors()


def _load_arrays(folder: Path, prefix: str) -> dict[Any, Any]:
    """The arrays by the numbers in their files' names, in order."""
    files = {tuple(map(int, f.stem.split("-")[1:])): f for f in folder.glob(f"{prefix}-*.npy")}
    return {key: np.load(files[key], mmap_mode="r") for key in sorted(files)}


def _convert(program: bytes) -> bytes:
    from litert_converter import converter_api_ext as converter
    from litert_converter.mlir import ir, passmanager
    from litert_converter.mlir.dialects import stablehlo

    with ir.Context() as context, ir.Location.unknown():
        converter.prepare_mlir_context(context)
        module = stablehlo.deserialize_portable_artifact(context, program)
        config = converter.ConvertToTFLConfig()
        converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), config)
        return bytes(converter.export_flatbuffer_to_bytes(module.operation))


def _run_or_exit(
    path: Path, graph: Graph, scopes: Sequence[str], inputs: Sequence[Any], keeps_all: bool = False
) -> Any:
    """Returns the interpreter, or exits with an error that names calls, as the converter's do.

    `scopes` names the calls that each op may belong to.
    """
    try:
        return run_once(path, graph, inputs, keeps_all)
    except (RuntimeError, ValueError) as error:
        message = " ".join(str(error).split())
        nodes = [int(n) for n in re.findall(r"Node number (\d+)", message) if int(n) in graph.ops]
        blamed = nodes[-1:] or [
            op for op in graph.ops if re.search(rf"\b{graph.kind(op)}\b", message)
        ]
        names = [f"{CALL_PREFIX}{call}" for op in blamed[:1] for call in calls_named_in(scopes[op])]
        sys.exit(f"error: {message} {' '.join(names)}")


if __name__ == "__main__":
    if sys.argv[1] == "--each":
        try_each(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(*map(Path, sys.argv[1:]))
