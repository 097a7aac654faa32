"""Plans the cases that run on TFLite, and refuses the options that would have no effect."""

import importlib.util
from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, closing
from pathlib import Path

from jaxprof.backends.protocol import Accelerator, Axes, Backend, CaseSpec, Sharing
from jaxprof.errors import RequestError
from jaxprof.hosts.target import Target
from jaxprof.options.declaring import Option
from jaxprof.options.groups import EdgeOptions
from jaxprof.request import Request
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.models_of_run import Models
from jaxprof.sources.notation import LEAST_ERROR

NAME = "tflite"
INSTALL_EDGE = 'With Python 3.11 to 3.14, run: pip install "jaxprof[edge]"'
_HEEDED = frozenset(
    {
        "threads",
        "accelerator",
        "quantize",
        "keep_float",
        "rules",
        "keep_int16",
        "ranges",
        "calibration",
        "data",
        "preprocess",
        "delegate",
        "delegate_args",
    }
)
_HEEDED_ON_BOARDS = frozenset({"ssh_config", "board_python"})


def takes(device: str, model: ModelSpec) -> bool:
    return _target(device, model) is not None


def target_of(device: str) -> Target | None:
    """This machine for `tflite`, a board for its address, and None for any other device."""
    return Target(NAME) if device.strip().lower() == NAME else Target.at(device)


def _target(device: str, model: ModelSpec) -> Target | None:
    return target_of(NAME if model.tflite_file and device == "auto" else device)


def heeds(device: str) -> Set[str]:
    heeded = _HEEDED | {"rate", "duration"}
    return heeded | _HEEDED_ON_BOARDS if Target.at(device) else heeded


def refusal(name: str, option: Option) -> RequestError | None:
    if name in _HEEDED_ON_BOARDS:
        return RequestError(f"{option.flag} is for a board.", "Add --device ssh://host.")
    if name not in _HEEDED:
        return None
    fix = "Add --device tflite or --device ssh://host."
    if name == "accelerator":
        fix += " For a GPU through XLA, use --device gpu."
    return RequestError(f"{option.flag} applies only to TFLite.", fix)


def axes(request: Request, device: str) -> Axes:
    target, edge = _target(device, request.model), request.edge
    assert target
    _check_options(edge)
    _check_model(request)
    if not importlib.util.find_spec("ai_edge_litert"):
        raise RequestError("TFLite needs ai-edge-litert, which is not installed.", INSTALL_EDGE)
    signatures: Sequence[str | None] = (None,)
    if path := request.model.tflite_file:
        from jaxprof.backends.tflite.given_file import signatures_of

        signatures = signatures_of(path, request.model.method)
    # --dtype says what a GPU computes in. The file itself stays in float32.
    dtypes, accelerators = request.model_options.dtype, []
    for name in edge.accelerator or ("cpu",):
        if name == "gpu" and dtypes:
            accelerators += [Accelerator(name, dtype) for dtype in dtypes]
        else:
            accelerators.append(Accelerator(name))
    return Axes(
        target.label,
        target.host,
        threads=request.measuring.threads or (1,),
        quantizations=edge.quantize or (None,),
        signatures=signatures,
        accelerators=accelerators,
        dtypes=["float32"] if dtypes and not path else [],
    )


def sharing(spec: CaseSpec, scratch: Path) -> Sharing | None:
    """A board has one agent. Here an agent locks the machine for a run, and one lock is enough."""
    lock = {"JAXPROF_LOCK_FILE": str(scratch / "lock")}
    return None if spec.host else Sharing(variables_of_second=lock)


def start(plan: Sequence[CaseSpec], models: Models) -> AbstractContextManager[Backend]:
    from jaxprof.backends.tflite.backend import TFLiteBackend

    return closing(TFLiteBackend(plan, models))


def has_ranges(quantize: str | None, ranges: str) -> bool:
    """int8 has ranges for its activations, and int4 can clip its weights for the least error."""
    return quantize == "int8" or (quantize == "int4" and ranges == LEAST_ERROR)


def _check_options(edge: EdgeOptions) -> None:
    if edge.calibration and "int8" not in edge.quantize:
        raise RequestError(
            "Only int8 is calibrated.", "Add --quantize int8, or drop --calibration."
        )
    if edge.keep_int16 and "int8" not in edge.quantize:
        raise RequestError("--keep-int16 is for an int8 model.", "Add --quantize int8.")
    if edge.ranges and not any(has_ranges(mode, edge.ranges) for mode in edge.quantize):
        raise RequestError(f"--ranges {edge.ranges} is for an int8 model.", "Add --quantize int8.")
    if edge.preprocess is not None and not (edge.data or edge.calibration):
        raise RequestError("--preprocess is for pictures.", "Give their folder with --data.")
    if edge.delegate_args and not edge.delegate:
        raise RequestError("--delegate-arg is for a delegate.", "Name it with --delegate PATH.")
    if edge.delegate is not None and not edge.delegate.strip():
        raise RequestError("--delegate is empty.", "Give the library's path on the device.")
    if edge.keep_float and not any(edge.quantize):
        raise RequestError("--keep-float is for a quantised model.", "Add --quantize int8.")
    if edge.delegate and "gpu" in edge.accelerator:
        raise RequestError(
            "--accelerator gpu uses LiteRT's own accelerator, and cannot be combined with "
            "--delegate.",
            "Pass one of them.",
        )


def _check_model(request: Request) -> None:
    model, uses_gpu = request.model, "gpu" in request.edge.accelerator
    if model.backward:
        fix = "Drop --backward, or use --device cpu or gpu."
        raise RequestError("TFLite has no backward pass.", fix)
    of_the_gpu = ("float32", "float16") if uses_gpu else ()
    casts = [dtype for dtype in request.model_options.dtype if dtype not in of_the_gpu]
    if model.tflite_file:
        changes = {
            "--dtype": casts,
            "--weights": model.weights is not None,
            "--arg": model.args,
            "--sweep": model.sweep,
            "--call-arg": model.call_args,
            "--quantize": request.edge.quantize,
            "--rule": request.edge.rules,
        }
        if flag := next((flag for flag, is_given in changes.items() if is_given), None):
            fix = "Drop it, or give the JAX model that the file was made from."
            if uses_gpu and flag == "--quantize":
                fix += " For fp16 on the GPU, pass --dtype float16."
            raise RequestError(f"{flag} cannot change a .tflite file.", fix)
    elif others := [dtype for dtype in casts if dtype != "float32"]:
        raise RequestError(
            f"TFLite models are converted from float32, not from {' or '.join(others)}.",
            "Drop --dtype. For smaller types, pass --quantize fp16, dynamic, int8 or int4.",
        )
