"""The runtimes that there are, and which of them takes a device."""

from jaxprof.backends.protocol import Runtime
from jaxprof.backends.tflite import runtime as tflite
from jaxprof.backends.xla import runtime as xla
from jaxprof.errors import RequestError, did_you_mean
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.notation import DEVICES

RUNTIMES: dict[str, Runtime] = {tflite.NAME: tflite, xla.NAME: xla}


def runtime_for(device: str, model: ModelSpec) -> str:
    for name, runtime in RUNTIMES.items():
        if runtime.takes(device, model):
            return name
    raise unknown_device(device)


def unknown_device(device: str) -> RequestError:
    known = ["auto", *xla.PLATFORMS, tflite.NAME]
    fix = f"{did_you_mean(device, known)}Choose {DEVICES}."
    return RequestError(f"Unknown device '{device}'.", fix)
