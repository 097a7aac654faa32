"""The agent's faults while it runs a TFLite model, as errors with a cause and a fix."""

import re
from collections.abc import Sequence

from jaxprof.backends.tflite.flatbuffer.op_versions import VERSIONS
from jaxprof.errors import JaxprofError, OutOfMemory, RequestError, RunError
from jaxprof.hosts import faults
from jaxprof.hosts.faults import FaultKind
from jaxprof.hosts.target import Target


def explain(target: Target, fault: faults.AgentFault, owners: Sequence[str] = ()) -> JaxprofError:
    """`owners` has the layer of each slice."""
    where, general = target.name, faults.explain(target, fault)
    match fault.kind:
        case FaultKind.OUT_OF_MEMORY:
            fix = "Lower --batch or --size, try --quantize int8, or stop other programs there."
            return OutOfMemory(general.cause, fix)
        case FaultKind.DIED if fault.is_crash:
            fix = "The model may be damaged, or too new for that runtime or delegate."
            return RunError(general.cause, fix)
        case FaultKind.DELEGATE:
            fix = "Give the path that the library has there, built for that runtime's version."
            return RequestError(f"The delegate did not load on {where}: {fault.brief}.", fix)
        case FaultKind.NO_OP_ON_GPU:
            return RequestError(
                f"The GPU on {where} supports none of the model's ops. It said: {fault.brief}.",
                "Rewrite those layers with other operations, or use --accelerator cpu.",
            )
        case FaultKind.MODEL:
            return _unloadable(where, fault.brief)
        case FaultKind.SLICE if fault.slice_index is not None and fault.slice_index < len(owners):
            return RunError(
                f"The whole model runs on {where}, but {owners[fault.slice_index]} does not run by "
                f"itself: {fault.detail:.300}",
                "With --delegate, try without it. Otherwise, please report this with the model.",
            )
    return general


def _unloadable(where: str, detail: str) -> RequestError:
    if "Flex" in detail or "Select TensorFlow op" in detail:
        return RequestError(
            f"The model needs TensorFlow's own ops (Flex), which the runtime on {where} lacks.",
            "Convert it again with builtin ops only.",
        )
    if custom := re.search(r"unresolved custom op: ([\w-]+)", detail):
        return RequestError(
            f"The model needs the custom op {custom[1]}, which the runtime on {where} lacks.",
            "Give --delegate a library that provides it, or convert the model without it.",
        )
    missing = {kind for (kind, _), n in VERSIONS.items() if f"'{kind}' version '{n}'" in detail}
    if missing:
        return RequestError(
            f"The runtime on {where} is too old for {min(missing)} with quantised weights and "
            "float values, as in --quantize dynamic and int4.",
            "Use --quantize int8 or fp16, which it runs, or a Python that has ai-edge-litert.",
        )
    detail = re.split(r"\.(?=[a-z]\w+ )", detail)[0]  # The runtime repeats itself for each tensor.
    is_too_new = "Didn't find op" in detail or ("out of range" in detail and "builtin" in detail)
    return RequestError(
        f"The runtime on {where} cannot run the model: {detail}.",
        "Install a newer runtime there, or name a Python that has one with --board-python."
        if is_too_new
        else "Check that the file is whole and for this runtime, and that it takes these inputs.",
    )
