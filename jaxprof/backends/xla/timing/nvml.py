"""An NVIDIA GPU's count of the energy that it has used."""

import ctypes
import importlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxprof.backends.xla.devices import Device

# The counter ticks every 20 to 100 ms, and the draw takes some ticks to settle.
LAG_S = 0.4


@contextmanager
def energy_counter(device: Device) -> Iterator[Callable[[], float | None]]:
    """Gives a function that reads joules. Raises OSError, with the reason, if there is none."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise OSError("NVML's bindings are missing; run: pip install nvidia-ml-py") from None

    def joules() -> float | None:
        try:
            return float(nvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000
        except nvml.NVMLError:
            return None

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise OSError(f"NVML did not start ({error})") from None
    try:
        handle = _handle_of(nvml, device)
        nvml.nvmlDeviceGetTotalEnergyConsumption(handle)  # A Jetson gets this far.
        yield joules
    except nvml.NVMLError as error:
        raise OSError(f"NVML does not count the energy of {device.name} ({error})") from None
    finally:
        nvml.nvmlShutdown()


def _handle_of(nvml: Any, device: Device) -> Any:
    """NVML and CUDA number the GPUs differently, so only a UUID tells which GPU a device is."""
    if nvml.nvmlDeviceGetCount() == 1:
        return nvml.nvmlDeviceGetHandleByIndex(0)
    cuda, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    identifier = ctypes.create_string_buffer(16)
    if (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(number), device.jax_device.local_hardware_id)
        or cuda.cuDeviceGetUuid(identifier, number)
    ):
        raise OSError(f"CUDA does not say which of NVML's GPUs {device.label} is")
    return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(bytes=identifier.raw)}")
