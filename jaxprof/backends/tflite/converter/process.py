"""Converts, maps, quantises and checks one model. It is a process of its own, since it can abort.

Run with a folder that holds `job.json` and its arrays, and the folder to write the result to.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxprof.backends.tflite.converter.calls import QUANTIZING, SCOPE_PREFIX, Call, named_in
from jaxprof.backends.tflite.converter.conversion import MODEL, REFERENCES, Conversion
from jaxprof.backends.tflite.converter.lookups import use_embedding_lookups
from jaxprof.backends.tflite.converter.mapping import OpMap, map_ops
from jaxprof.backends.tflite.converter.matching import Matcher
from jaxprof.backends.tflite.converter.own_errors import own_errors
from jaxprof.backends.tflite.converter.quantizing import INNER, quantize
from jaxprof.backends.tflite.converter.ranges import calibrate
from jaxprof.backends.tflite.converter.references import OutputErrors, write_references
from jaxprof.backends.tflite.flatbuffer import model_file
from jaxprof.backends.tflite.flatbuffer.editing import add_constant
from jaxprof.backends.tflite.flatbuffer.interpreting import ran_once
from jaxprof.backends.tflite.flatbuffer.model_file import CONVERSIONS, Graph
from jaxprof.backends.tflite.flatbuffer.op_versions import declare_versions
from jaxprof.backends.tflite.flatbuffer.writer import write_model

_SIGNATURE = "serving_default"
_WEIGHTS_ONLY = ("fp16", "dynamic", "int4")


def main(work: Path, result: Path) -> None:
    job = json.loads((work / "job.json").read_text())
    calls = [Call(**call) for call in job["calls"]]
    inputs, expected, examples = (
        list(_arrays(work, prefix).values()) for prefix in ("input", "output", "calibration")
    )

    graph = Graph(model_file.parse(_converted((work / "model.stablehlo").read_bytes())))
    _narrow_paddings(graph)
    if job["quantize"] in _WEIGHTS_ONLY:
        use_embedding_lookups(graph)
    write_model(graph.model, work / MODEL)
    scopes = [" ".join(map(graph.name, graph.writes(op))) for op in graph.ops]
    interpreter = _checked_run(work / MODEL, graph, scopes, inputs, keeps_all=True)
    written = [t for op in graph.ops for t in graph.writes(op) if 0 not in graph.shape(t)]
    equal = Matcher(_arrays(work, "layer")).matches(
        (t, interpreter.get_tensor(t)) for t in written if graph.dtype(t).startswith("float")
    )
    found = map_ops(graph, calls, job["output_calls"], lambda tensor: equal.get(tensor, ()))
    float_errors = OutputErrors(graph)
    float_errors.add(interpreter, expected)
    _name_tensors(graph, found, [job["layers"][call.layer] for call in calls])
    _add_signature(graph)

    final = graph
    if job["quantize"]:
        print(QUANTIZING, job["quantize"], flush=True)
        write_model(graph.model, work / "named.tflite")
        calibration = None
        if job["quantize"] == "int8":
            calibration = calibrate(work / MODEL, graph, zip(*examples, strict=True))
        in_float = _kept_ops(
            graph, found, {i for i, x in enumerate(calls) if x.layer in job["kept"]}
        )
        content = quantize(work / "named.tflite", graph, job["quantize"], calibration, in_float)
        final = Graph(model_file.parse(content))
        declare_versions(final)
    write_model(final.model, result / MODEL)
    # The quantiser adds ops between the others, and keeps their order.
    kept = [[op for op in g.ops if g.kind(op) not in CONVERSIONS] for g in (final, graph)]
    original = dict(zip(*kept, strict=True))
    owners = [found.owners.get(original.get(op, -1)) for op in final.ops]
    scopes = ["" if call is None else f"{SCOPE_PREFIX}{call}" for call in owners]
    errors = OutputErrors(final)
    errors.add(_checked_run(result / MODEL, final, scopes, inputs), expected)
    caused: dict[int, float] = {}
    if job["quantize"]:
        twins = {theirs: ours for ours, theirs in original.items()}
        layers = {op: calls[call].layer for op, call in found.owners.items()}
        caused = own_errors(graph, final, twins, layers, interpreter.get_tensor)

    held = {
        ours: (calls[found.holds[theirs]].layer, equal[theirs][found.holds[theirs]])
        for op in original
        for ours, theirs in zip(final.writes(op), graph.writes(original[op]), strict=True)
        if theirs in found.holds
    }
    outputs = zip(final.subgraph.outputs, job["output_calls"], expected, strict=True)
    held |= {t: (calls[last[-1]].layer if last else None, array) for t, last, array in outputs}
    references = write_references(result / REFERENCES, final, held)

    ends: dict[int | None, list[int]] = {}
    for call, op in found.ended_by.items():
        ends.setdefault(op, []).append(calls[call].layer)
    varying = {call.layer for call in calls if call.varies}
    matched = max(found.holds.values(), default=-1)
    Conversion(
        op_layers=[None if call is None else calls[call].layer for call in owners],
        op_ends=[ends.get(original.get(op), []) for op in final.ops],
        constant_layers=[layer for layer in range(len(job["layers"])) if layer not in varying],
        references=references,
        float_error=float_errors.largest("most"),
        error=errors.largest("most"),
        first_unmatched=next((call.layer for call in calls[matched + 1 :] if call.varies), None),
        rms_error=errors.largest("rms"),
        own_errors=[caused.get(layer) for layer in range(len(job["layers"]))],
    ).save(result)


def _kept_ops(graph: Graph, found: OpMap, calls: set[int]) -> set[int]:
    """Those of these calls, and those of no layer that would round what passes between them."""
    kept = {op for op, call in found.owners.items() if call in calls}
    kept |= {op for call, op in found.ended_by.items() if call in calls}
    sides = (graph.ops, graph.reads, graph.writes), (graph.ops[::-1], graph.writes, graph.reads)
    reached = []
    for order, takes, gives in sides:
        tensors, ops = set[int](), set[int]()
        for op in order:
            if op in kept or (op not in found.owners and tensors.intersection(takes(op))):
                ops.add(op)
                tensors.update(gives(op))
        reached.append(ops)
    return reached[0] & reached[1]


def try_each(work: Path, count: int) -> None:
    """Converts and loads one layer after another. The last that it names is the one at fault."""
    from ai_edge_litert.interpreter import Interpreter

    for number in range(count):
        if program := (work / f"{number}.stablehlo").read_bytes():
            print(f"trying {number}", flush=True)
            Interpreter(model_content=_converted(program)).allocate_tensors()


def _arrays(folder: Path, prefix: str) -> dict[Any, Any]:
    """By the numbers in their names, in order."""
    files = {tuple(map(int, f.stem.split("-")[1:])): f for f in folder.glob(f"{prefix}-*.npy")}
    return {key: np.load(files[key], mmap_mode="r") for key in sorted(files)}


def _converted(program: bytes) -> bytes:
    from litert_converter import converter_api_ext as converter
    from litert_converter.mlir import ir, passmanager
    from litert_converter.mlir.dialects import stablehlo

    with ir.Context() as context, ir.Location.unknown():
        converter.prepare_mlir_context(context)
        module = stablehlo.deserialize_portable_artifact(context, program)
        config = converter.ConvertToTFLConfig()
        converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), config)
        return bytes(converter.export_flatbuffer_to_bytes(module.operation))


def _narrow_paddings(graph: Graph) -> None:
    """Runtime 2.13 reads int64 paddings as int32."""
    for op in graph.ops:
        if graph.kind(op) in ("PAD", "PADV2"):
            paddings = graph.reads(op)[1]
            if graph.dtype(paddings) == "int64" and graph.data(paddings) is not None:
                sizes = graph.data(paddings).view("<i8").reshape(graph.shape(paddings))
                graph.subgraph.operators[op].inputs[1] = add_constant(graph, sizes)


def _checked_run(
    path: Path, graph: Graph, scopes: Sequence[str], inputs: Sequence[Any], keeps_all: bool = False
) -> Any:
    """`scopes` names the calls that each op may belong to."""
    try:
        return ran_once(path, graph, inputs, keeps_all)
    except (RuntimeError, ValueError) as error:
        said = " ".join(str(error).split())
        nodes = [int(n) for n in re.findall(r"Node number (\d+)", said) if int(n) in graph.ops]
        blamed = nodes[-1:] or [op for op in graph.ops if re.search(rf"\b{graph.kind(op)}\b", said)]
        names = [f"{SCOPE_PREFIX}{call}" for op in blamed[:1] for call in named_in(scopes[op])]
        sys.exit(f"error: {said} {' '.join(names)}")


def _name_tensors(graph: Graph, found: OpMap, names: Sequence[str]) -> None:
    """After their layers, for whoever opens the file. The quantiser needs each to be unique."""
    owners = {t: names[call] for op, call in found.owners.items() for t in graph.writes(op)}
    for op, call in found.owners.items():
        constants = [t for t in graph.reads(op) if t not in owners and graph.is_stored(t)]
        owners |= dict.fromkeys(constants, f"{names[call]}/constant")
    owners |= dict.fromkeys(graph.subgraph.inputs, "input")
    used: Counter[str] = Counter()
    for subgraph in graph.model.subgraphs:
        for index, tensor in enumerate(subgraph.tensors):
            name = owners.get(index, "layout") if subgraph is graph.subgraph else INNER
            tensor.name = f"{name}:{used[name]}".encode(errors="replace")
            used[name] += 1


def _add_signature(graph: Graph) -> None:
    """The converter's own way overwrites the name that says which layer the last op is."""

    def entries(prefix: str, tensors: Sequence[int]) -> Iterator[Any]:
        for position, tensor in enumerate(tensors):
            entry = schema.TensorMapT()
            entry.name, entry.tensorIndex = f"{prefix}_{position}".encode(), tensor
            yield entry

    signature = schema.SignatureDefT()
    signature.signatureKey, signature.subgraphIndex = _SIGNATURE.encode(), 0
    signature.inputs = list(entries("input", graph.subgraph.inputs))
    signature.outputs = list(entries("output", graph.subgraph.outputs))
    graph.model.signatureDefs = [signature]


if __name__ == "__main__":
    if sys.argv[1] == "--each":
        try_each(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main(*map(Path, sys.argv[1:]))
