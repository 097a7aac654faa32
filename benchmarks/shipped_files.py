"""The size and the speed of language models' files, with trained weights."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.figure import Figure, folders, known, ratio_of
from benchmarks.processes import HERE, command, measured
from jaxprof.backends.tflite.flatbuffer.copies import PRIMITIVES, written_inputs
from jaxprof.backends.tflite.flatbuffer.model_file import read_model

_MODELS = HERE.resolve() / "language_models.py"
_ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
_COPIES = {*PRIMITIVES, "DYNAMIC_UPDATE_SLICE", "STABLEHLO_SCATTER", "SLICE", "RESHAPE"}
_PAIRS, _CALLS, _RUNS = 30, 5, 3


def minilm_dynamic() -> Iterator[Figure]:
    """128 tokens on one thread; 30 alternating pairs against model_quantized.onnx of
    Xenova/all-MiniLM-L6-v2. It needs onnxruntime.
    """
    import onnxruntime
    from ai_edge_litert.interpreter import Interpreter
    from huggingface_hub import hf_hub_download

    from benchmarks.language_models import minilm

    encode, params, *inputs = minilm()
    expected, inputs = np.asarray(encode(params, *inputs)), list(map(np.asarray, inputs))
    onnx_file, options = hf_hub_download(*_ONNX_FILE), onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_file, options, ["CPUExecutionProvider"])
    names = "input_ids", "attention_mask", "token_type_ids"
    for_onnx = {name: x.astype("int64") for name, x in zip(names, inputs, strict=True)}
    for folder in folders(1):
        file = _convert(folder, "minilm")
        size = file.stat().st_size / 1e6
        runner = Interpreter(str(file), num_threads=1).get_signature_runner()

        def ours(runner: Any = runner) -> Any:
            return runner(**{f"input_{at}": x for at, x in enumerate(inputs)})["output_0"]

        def theirs() -> Any:
            return session.run(None, for_onnx)[0]

        pairs = _in_alternation(ours, theirs)
        errors = [np.linalg.norm(f() - expected) / np.linalg.norm(expected) for f in (ours, theirs)]
    detail = f"{size:.1f} MB; the ONNX file has {Path(onnx_file).stat().st_size / 1e6:.1f} MB"
    yield Figure("MiniLM's `dynamic` file / 25 MB", size / 25, 1, detail)
    figure = ratio_of("Its time / that of ONNX Runtime's int8 file", pairs, 1.1, "ms")
    detail = f"{figure.detail}; errors against JAX {errors[0]:.1%} and {errors[1]:.1%}"
    yield replace(figure, detail=detail)


def distilgpt2_dynamic() -> Iterator[Figure]:
    """A prompt of 32 tokens and a cache of 128. The share is the median of three runs of
    `layers`.
    """
    for folder in folders(1):
        file = _convert(folder, "prefill", "decode")
        size = file.stat().st_size / 1e6
        cases = [
            measured(str(file), "--method=decode", "--no-alone", folder=folder)
            for _ in range(_RUNS)
        ]
        pairs = _in_alternation(_decoding_step(file, True), _decoding_step(file, False))
    yield Figure(
        "distilgpt2's prefill and decode in one `dynamic` file / 95 MB",
        size / 95,
        1,
        f"{size:.1f} MB",
    )
    shares = []
    for case in cases:
        copying = (row for row in case.rows if row.kind.upper() in _COPIES)
        shares.append(sum(case.time_of(row) or 0 for row in copying) / known(case.rows_ms))
    step_ms = statistics.median(known(case.model_ms) for case in cases)
    detail = f"{min(shares):.1%} to {max(shares):.1%} of {step_ms:.2f} ms"
    yield Figure("Copies and transposes / a decoding step", statistics.median(shares), 0.15, detail)
    yield ratio_of("That step with its caches in place / with two buffers each", pairs, 1, "ms")


def _convert(folder: Path, *functions: str) -> Path:
    file, models = folder / "model.tflite", [f"{_MODELS}:{name}" for name in functions]
    command("convert", *models, "--quantize=dynamic", "-o", str(file), folder=folder)
    return file


def _decoding_step(file: Path, is_in_place: bool) -> Callable[[], Any]:
    from ai_edge_litert.compiled_model import CompiledModel

    model, graph = CompiledModel.from_file(str(file)), read_model(file).signatures()["decode"]
    index = model.get_signature_index("decode")
    names: Mapping[str, list[str]] = model.get_signature_list()["decode"]
    inputs = dict(zip(names["inputs"], model.create_input_buffers(index), strict=True))
    outputs = dict(zip(names["outputs"], model.create_output_buffers(index), strict=True))
    for at, tensor in enumerate(graph.subgraph.inputs):
        inputs[f"input_{at}"].write(np.ones(graph.shape(tensor) or 1, graph.dtype(tensor)))
    if is_in_place:
        outputs |= {f"output_{new}": inputs[f"input_{old}"] for old, new in written_inputs(graph)}
    return lambda: model.run_by_name("decode", inputs, outputs)


def _in_alternation(
    ours: Callable[[], Any], theirs: Callable[[], Any]
) -> list[tuple[float, float]]:
    def turn(call: Callable[[], Any]) -> float:
        call()
        times = []
        for _ in range(_CALLS):
            start = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - start))
        return statistics.median(times)

    return [
        (turn(ours), turn(theirs)) if number % 2 else (turn(theirs), turn(ours))[::-1]
        for number in range(_PAIRS)
    ]
