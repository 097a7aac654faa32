"""Finds the device that was asked for. One is never swapped for another."""

import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax

from jaxprof.errors import RequestError, did_you_mean, first_line
from jaxprof.results.machine import cpu_name, installed_version
from jaxprof.sources.notation import DEVICES

PLATFORMS = ("cpu", "gpu", "tpu")
_CUDA_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")


@dataclass(frozen=True)
class Device:
    label: str  # as --device takes it
    name: str
    jax_device: Any
    threads: int | None = None  # of a CPU, if they were chosen

    @property
    def platform(self) -> str:
        return self.label.partition(":")[0]


@cache
def start_backends() -> list[str]:
    """Returns why any plugin failed, which JAX would log with a traceback and then pass over."""
    failures = []

    def keep(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        if error:
            failures.append(first_line(error))
        return not error

    log = logging.getLogger("jax._src.xla_bridge")
    log.addFilter(keep)
    with suppress(RuntimeError, AssertionError):  # Asking for a device reports these.
        jax.devices()
    log.removeFilter(keep)
    return failures


def find_device(text: Any) -> Device:
    """Takes what --device does, or one of `jax.devices()`."""
    if isinstance(text, jax.Device):
        return next(d for d in devices_of(text.platform) if d.jax_device == text)
    wanted = re.fullmatch(r"(auto)|(cpu|gpu|cuda|tpu)(?::([0-9]+))?", str(text).strip().lower())
    if not wanted:
        raise RequestError(
            f"Unknown device '{text}'.",
            f"{did_you_mean(str(text), ['auto', *PLATFORMS, 'tflite'])}Choose {DEVICES}.",
        )
    platform = _default_platform() if wanted[1] else wanted[2].replace("cuda", "gpu")
    devices, index = devices_of(platform), int(wanted[3] or 0)
    if index >= len(devices):
        raise RequestError(
            f"There is no {platform}:{index}.",
            f"Choose from: {', '.join(f'{d.label} ({d.name})' for d in devices)}.",
        )
    return devices[index]


def devices_of(platform: str) -> list[Device]:
    failures = "".join(f" A plugin failed: {failure}" for failure in start_backends())
    try:
        found = jax.local_devices(backend=platform)
    except (RuntimeError, AssertionError) as error:
        raise RequestError(
            f"JAX finds no {platform.upper()} here.{failures}", how_to_get(platform)
        ) from error
    if platform == "cpu":
        return [Device(f"cpu:{i}" if i else "cpu", cpu_name(), d) for i, d in enumerate(found)]
    return [Device(f"{platform}:{i}", str(d.device_kind), d) for i, d in enumerate(found)]


def _default_platform() -> str:
    start_backends()
    try:
        return str(jax.default_backend())
    except (RuntimeError, AssertionError) as error:
        raise RequestError(
            f"JAX cannot start any device: {first_line(error)}",
            "Check JAX_PLATFORMS, or run `jaxprof doctor`.",
        ) from error


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def how_to_get(platform: str) -> str:
    allowed = jax.config.values["jax_platforms"]
    names = ("cuda", "rocm", "gpu") if platform == "gpu" else (platform,)
    hidden = allowed and not any(name in allowed for name in names)
    unhide = f"JAX_PLATFORMS is '{allowed}', which hides it: unset that. " if hidden else ""
    if platform == "cpu":
        return unhide or "Check JAX_PLATFORMS."
    if platform == "tpu":
        return f'{unhide}On a TPU machine, run: pip install "jax[tpu]". Or pass --device cpu.'
    if any(map(installed_version, _CUDA_PLUGINS)):
        return (
            f"{unhide}JAX's CUDA plugin is installed, so check that nvidia-smi lists the GPU "
            "and that CUDA_VISIBLE_DEVICES does not hide it. Or pass --device cpu."
        )
    driver = "" if has_nvidia_driver() else "its driver (nvidia-smi is missing) and "
    return (
        f"{unhide}For an NVIDIA GPU, install {driver}JAX's CUDA plugin: "
        'pip install "jax[cuda13]", or "jax[cuda12]" for an older driver. Or pass --device cpu.'
    )
