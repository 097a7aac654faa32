"""Plans the cases that run on TFLite, and refuses the options that would have no effect."""

import importlib.util
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

from jaxprof.backends.protocol import Axes, Backend, CaseSpec
from jaxprof.errors import RequestError
from jaxprof.hosts.target import Target
from jaxprof.request import Request
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.models_of_run import Models

NAME = "tflite"
INSTALL_EDGE = 'Run: pip install "jaxprof[edge]"'


def takes(device: Any, model: ModelSpec) -> bool:
    return _target(device, model) is not None


def target_of(device: Any) -> Target | None:
    """This machine for `tflite`, a board for its address, and None for any other device."""
    text = device.strip() if isinstance(device, str) else ""
    return Target(NAME) if text.lower() == NAME else Target.at(text)


def _target(device: Any, model: ModelSpec) -> Target | None:
    return target_of(NAME if model.tflite_file and device == "auto" else device)


def axes(request: Request, devices: Sequence[Any]) -> list[Axes]:
    targets = [target for device in devices if (target := _target(device, request.model))]
    _check_options(request, targets)
    if not targets:
        return []
    _check_model(request)
    if not importlib.util.find_spec("ai_edge_litert"):
        raise RequestError("TFLite needs ai-edge-litert, which is not installed.", INSTALL_EDGE)
    signatures: Sequence[str | None] = (None,)
    if path := request.model.tflite_file:
        from jaxprof.backends.tflite.given_file import signatures_of

        signatures = signatures_of(path, request.model.method)
    threads, modes = request.threads or (1,), request.quantizations or (None,)
    return [Axes(target.label, target.host, threads, modes, signatures) for target in targets]


def start(plan: Sequence[CaseSpec], models: Models) -> AbstractContextManager[Backend]:
    from jaxprof.backends.tflite.backend import TFLiteBackend

    return closing(TFLiteBackend(plan, models))


def _check_options(request: Request, targets: Sequence[Target]) -> None:
    edge, flags = request.edge, request.edge_flags()
    if "int8" not in request.quantizations and len(edge.calibration_data):
        raise RequestError(
            "Only int8 is calibrated.", "Add --quantize int8, or drop --calibration."
        )
    if edge.delegate_args and not edge.delegate:
        raise RequestError("--delegate-arg is for a delegate.", "Name it with --delegate PATH.")
    if edge.delegate is not None and not edge.delegate.strip():
        raise RequestError("--delegate is empty.", "Give the library's path on the device.")
    needless = [flag for flag in flags if flag in ("ssh-config", "board-python")]
    if needless and not any(target.host for target in targets):
        raise RequestError(f"--{needless[0]} is for a board.", "Add --device ssh://host.")
    if flags and not targets:
        fix = "Add --device tflite or --device ssh://host."
        raise RequestError(f"--{next(iter(flags))} applies to TFLite alone.", fix)
    if len(targets) == len(request.devices) and not request.sampling.alone:
        raise RequestError("TFLite's layers can only be timed alone.", "Drop --no-alone.")


def _check_model(request: Request) -> None:
    model = request.model
    if model.backward:
        fix = "Drop --backward, or use --device cpu or gpu."
        raise RequestError("TFLite has no backward pass.", fix)
    if model.tflite_file:
        fixed = {"dtype": request.dtypes, "weights": model.weights is not None, "arg": model.args}
        fixed |= {"call-arg": model.call_args, "quantize": request.quantizations}
        if flag := next((flag for flag, value in fixed.items() if value), None):
            fix = "Drop it, or give the JAX model that the file was made from."
            raise RequestError(f"--{flag} cannot change a .tflite file.", fix)
    elif others := [dtype for dtype in request.dtypes if dtype != "float32"]:
        raise RequestError(
            f"TFLite models are converted from float32, not from {' or '.join(others)}.",
            "Drop --dtype. For smaller types, pass --quantize fp16, dynamic or int8.",
        )
