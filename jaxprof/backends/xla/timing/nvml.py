"""An NVIDIA GPU's sensors, and its count of the energy that it has used."""

import ctypes
import importlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from jaxprof.backends.sustained import Reading
from jaxprof.backends.xla.devices import Device

# The counter ticks every 20 to 100 ms, and the draw takes some ticks to settle.
LAG_S = 0.4
# The reasons for a lower clock that are throttling, by their bits in NVML. Being idle is none.
_THROTTLING = {
    0x04: "the power cap",
    0x08: "a hardware slowdown",
    0x20: "thermal throttling",
    0x40: "thermal throttling by the hardware",
    0x80: "the power brake",
}


@contextmanager
def energy_counter(device: Device) -> Iterator[Callable[[], float | None]]:
    """Gives a function that reads joules. Raises OSError, with the reason, if there is none."""
    with _opened(device, "count the energy of") as (nvml, handle):

        def joules() -> float | None:
            found = _ask(nvml, ["TotalEnergyConsumption"], handle)
            return None if found is None else float(found) / 1000

        nvml.nvmlDeviceGetTotalEnergyConsumption(handle)  # A Jetson gets this far.
        yield joules


@contextmanager
def sensors(device: Device) -> Iterator[Callable[[], Reading]]:
    """Gives a function that reads them. Raises OSError, with the reason, if NVML lacks the GPU."""
    with _opened(device, "know") as (nvml, handle):

        def read() -> Reading:
            milliwatts = _ask(nvml, ["PowerUsage"], handle)
            memory = _ask(nvml, ["MemoryInfo"], handle)
            bits = _ask(nvml, ["CurrentClocksEventReasons", "CurrentClocksThrottleReasons"], handle)
            degrees = _ask(nvml, ["TemperatureV", "Temperature"], handle, nvml.NVML_TEMPERATURE_GPU)
            causes = [name for bit, name in _THROTTLING.items() if (bits or 0) & bit]
            return Reading(
                at_s=time.perf_counter(),
                clock_mhz=_ask(nvml, ["ClockInfo"], handle, nvml.NVML_CLOCK_SM) or None,
                temperature_c=degrees,
                watts=milliwatts / 1000 if milliwatts else None,
                memory_bytes=None if memory is None else int(memory.used),
                slowed_by=None if bits is None else causes,
            )

        yield read


def _ask(nvml: Any, names: Sequence[str], *arguments: Any) -> Any:
    """The answer of the first function that both the bindings and the driver have, or None."""
    for name in names:
        if function := getattr(nvml, f"nvmlDeviceGet{name}", None):
            with suppress(nvml.NVMLError):
                return function(*arguments)
    return None


@contextmanager
def _opened(device: Device, verb: str) -> Iterator[tuple[Any, Any]]:
    """Gives the bindings and the GPU's handle. `verb` says what NVML does not do, if it fails."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        raise OSError("NVML's bindings are missing; run: pip install nvidia-ml-py") from None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise OSError(f"NVML did not start ({error})") from None
    try:
        yield nvml, _handle_of(nvml, device)
    except nvml.NVMLError as error:
        raise OSError(f"NVML does not {verb} {device.name} ({error})") from None
    finally:
        with suppress(nvml.NVMLError):  # as when the GPU has fallen off the bus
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
