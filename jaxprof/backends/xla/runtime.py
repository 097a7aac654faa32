"""Plans the cases that run on JAX's own devices."""

import os
import re
from collections.abc import Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from jaxprof.backends.protocol import Axes, Backend, CaseSpec, Sharing
from jaxprof.cache_folder import cache_folder
from jaxprof.errors import RequestError
from jaxprof.options.declaring import Option
from jaxprof.request import Request
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.models_of_run import Models

NAME = "xla"
PLATFORMS = ("cpu", "gpu", "tpu")
_HEEDED = frozenset({"threads", "data_parallel", "on"})


def takes(device: str, model: ModelSpec) -> bool:
    return label_of(device) is not None


def label_of(device: str) -> str | None:
    """Gives each device one spelling. Only JAX can say what `auto` is."""
    text = device.strip().lower()
    if text == "auto":
        return text
    if not (found := re.fullmatch(r"(cpu|gpu|cuda|tpu)(?::([0-9]{1,9}))?", text)):
        return None
    label = f"{found[1].replace('cuda', 'gpu')}:{int(found[2] or 0)}"
    return "cpu" if label == "cpu:0" else label


def heeds(device: str) -> Set[str]:
    return _HEEDED | {"rate", "duration"}


def refusal(name: str, option: Option) -> RequestError | None:
    if name == "on":
        fix = "For TFLite on a board, use --device ssh://host. For XLA, add --device cpu or gpu."
        return RequestError("--on works only with XLA's devices.", fix)
    if name in _HEEDED:
        return RequestError(f"{option.flag} is for XLA's devices.", "Drop it, or add --device cpu.")
    return None


def axes(request: Request, device: str) -> Axes:
    if request.model.tflite_file:
        fix = "Pass --device tflite for this machine, or --device ssh://host."
        raise RequestError("XLA cannot run a .tflite file.", fix)
    label = str(label_of(device))
    if request.model.cpu_devices and label.startswith(("gpu", "tpu")):
        raise RequestError("--cpu-devices runs the model on the CPU.", "Drop it, or drop --device.")
    return Axes(
        label,
        threads=request.measuring.threads or (None,),
        data_parallel=request.measuring.data_parallel or (None,),
    )


def sharing(spec: CaseSpec, scratch: Path) -> Sharing | None:
    """A process takes all of a TPU, and by default three quarters of a GPU's memory.

    A GPU's autotuner times kernels while compiling, and JAX keeps its choices in the compilation
    cache. So the process that compiles second gets the first's kernels for the same layers.
    """
    if _may_use(spec, "tpu", "libtpu"):
        return None
    cache = cache_folder(NAME)
    variables = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAXPROF_CACHE_DIR": str(cache.parent if cache else scratch),
    }
    return Sharing(variables, loads_in_turn=_may_use(spec, "gpu", "jax_plugins"))


def _may_use(spec: CaseSpec, platform: str, package: str) -> bool:
    """JAX is not started, so `auto` may be any platform whose package is installed."""
    if spec.device != "auto":
        return spec.device.startswith(platform)
    allowed = re.sub("cuda|rocm", "gpu", os.environ.get("JAX_PLATFORMS", "").lower()) or platform
    return platform in allowed and not spec.model.cpu_devices and find_spec(package) is not None


def start(plan: Sequence[CaseSpec], models: Models) -> AbstractContextManager[Backend]:
    from jaxprof.backends.xla.backend import XlaBackend

    return nullcontext(XlaBackend(plan, models))
