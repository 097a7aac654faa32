"""Starts the converter's process, and says at which layer a conversion failed, and why."""

import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxprof.backends.tflite.converter import cache
from jaxprof.backends.tflite.converter.conversion import (
    CALL_PREFIX,
    LayerCall,
    Stage,
    calls_named_in,
)
from jaxprof.errors import JaxprofError, OutOfMemory, RequestError, first_few, first_line
from jaxprof.graph import primitives
from jaxprof.graph.layers import Layer, LayerGraph

REWRITE_ADVICE = "Write that layer with other operations, or profile the model with --device cpu."
_SCATTER_REASON = (
    "TFLite's scatter runs x.at[indices].set, but not .add, .multiply, .min or .max, on which "
    "segment_sum is also built"
)
_SCATTER_ADVICE = (
    "If no index repeats, write x.at[indices].set(x[indices] + y). To sum over repeated indices, "
    "write x + jax.nn.one_hot(indices, len(x)).T @ y."
)
EXPORT_ERRORS = (ValueError, NotImplementedError)


def run_converter(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-P", "-m", "jaxprof.backends.tflite.converter.process", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def explain(
    graph: LayerGraph,
    calls: Sequence[LayerCall],
    done: subprocess.CompletedProcess[str],
    export: Callable[[Layer], bytes],
    work: Path,
) -> JaxprofError:
    """The error for a process that failed. `export` gives the program of one layer alone."""
    stderr = done.stderr
    if done.returncode == -signal.SIGKILL or "MemoryError" in stderr or "bad_alloc" in stderr:
        return OutOfMemory(
            "The converter ran out of memory.",
            "It needs about seven times the size of the weights. Close other programs.",
        )
    if "No space left on device" in stderr:
        return cache.write_error("No space left on device")
    last = stderr.strip().rpartition("\n")[2]
    named = calls_named_in(last) if last.startswith("error: ") else []
    layer = graph.layers[calls[max(named)].layer] if named else None
    if mode := Stage.load(work).quantize:
        what = f"The layer {layer.name}" if layer else "The model"
        reason = _reason(stderr).removesuffix(".") or "the quantiser gave no reason"
        return RequestError(
            f"{what} converts, but cannot be quantised to {mode}: {reason}.",
            "Try another --quantize, or none.",
        )
    if layer:
        return _cannot_convert(layer, _reason(last))
    return find_failing_layer(graph, export, work, _reason(stderr))


def find_failing_layer(
    graph: LayerGraph, export: Callable[[Layer], bytes], work: Path, reason: str
) -> RequestError:
    """The converter seldom says where it failed, so each distinct layer is tried alone."""
    layers = list({each.piece.signature: each for each in reversed(graph.layers)}.values())
    layers.sort(key=graph.layers.index)
    for number, layer in enumerate(layers):
        try:
            (work / f"{number}.stablehlo").write_bytes(export(layer))
        except EXPORT_ERRORS as error:
            return _cannot_convert(layer, first_line(error))
    done = run_converter("--each", work, str(len(layers)))
    if done.returncode and (last_tried := Stage.load(work).single_layer) is not None:
        return _cannot_convert(layers[last_tried], _reason(done.stderr))
    return _cannot_convert(None, reason)


def _reason(stderr: str) -> str:
    if needed := sorted(set(re.findall(r"^\s*tf\.(\w+)\(", stderr, re.MULTILINE))):
        return f"it needs TensorFlow's {first_few(needed)}"
    if "'sdy'" in stderr:  # That dialect comes with calls into libraries such as LAPACK.
        return ""
    found = re.findall(r"\berror: (.*)", stderr) or re.findall(
        r"^\w*Error: (.*)", stderr, re.MULTILINE
    )
    reason = re.sub(rf"\S*{CALL_PREFIX}\S*", "", found[0] if found else "").strip()
    return "" if reason.endswith(":") else textwrap.shorten(reason, 300, placeholder=" ...")


def _cannot_convert(layer: Layer | None, reason: str) -> RequestError:
    if layer is None:
        cause = (
            f"The model cannot be converted to TFLite: {reason or 'the converter gave no reason'}."
        )
        return RequestError(
            cause,
            "Each layer converts by itself, so only the whole model fails. Profile it with "
            "--device cpu.",
        )
    names = dict.fromkeys(op.primitive for op in layer.piece.primitive_ops)
    unusual = [name for name in names if name not in primitives.LIGHT] or list(names)
    advice = REWRITE_ADVICE
    if re.search(r"xb?f16>", reason):
        advice = (
            "Pass --dtype float32, and --quantize fp16 for smaller weights. A model that sets "
            "its own dtype also needs that argument, such as --arg dtype=float32."
        )
    elif "supported for stablehlo.scatter" in reason:
        # The runtime's own message lists Add as supported, and then refuses it.
        reason, advice = _SCATTER_REASON, _SCATTER_ADVICE
    because = f": {reason.removesuffix('.')}" if reason else ""
    return RequestError(
        f"The layer {layer.name} ({first_few(unusual)}) cannot be converted to TFLite{because}.",
        advice,
    )
