"""Finds the device that was asked for, and gives a CPU a chosen number of threads.

One device is never swapped for another.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax

from jaxprof.errors import RequestError, first_line, plural
from jaxprof.graph import internals
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import Shardings
from jaxprof.results.machine import cpu_name, installed_version, usable_cores

_CUDA_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
_POOL_SIZE_VARIABLE = "PJRT_NPROC"


@dataclass(frozen=True)
class Device:
    label: str  # as --device takes the label
    name: str
    jax_device: Any
    threads: int | None = None  # a CPU's threads, if a number was chosen
    shardings: Shardings | None = None  # if a whole mesh, with this device, runs the case

    @property
    def members(self) -> list["Device"]:
        """All the devices that run the case, in the mesh's order."""
        if not self.shardings:
            return [self]
        known = {each.jax_device: each for each in devices_of(self.platform)}
        return [known[each] for each in self.shardings.mesh.devices.flat]

    @property
    def without_mesh(self) -> "Device":
        return replace(self, shardings=None)

    def mesh_context(self) -> AbstractContextManager[Any]:
        """Gives the abstract meshes in a trace their devices."""
        return jax.set_mesh(self.shardings.mesh) if self.shardings else nullcontext()

    def sharding_of(self, value: Value) -> Any:
        return self.shardings.of(value) if self.shardings else internals.only_on(self.jax_device)

    @property
    def platform(self) -> str:
        return self.label.partition(":")[0]


def find_device(label: str) -> Device:
    """Takes a label from `runtime.label_of`."""
    platform, _, number = (_default_platform() if label == "auto" else label).partition(":")
    devices, index = devices_of(platform), int(number or 0)
    if index >= len(devices):
        raise RequestError(
            f"There is no {platform}:{index}.",
            f"Choose from: {', '.join(f'{d.label} ({d.name})' for d in devices)}.",
        )
    return devices[index]


def devices_of(platform: str) -> list[Device]:
    failures = "".join(f" A plugin failed: {failure}" for failure in internals.start_platforms())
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
    internals.start_platforms()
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


def check_threads(count: int) -> None:
    if count > usable_cores():
        raise RequestError(
            f"XLA cannot have {count} threads on {plural(usable_cores(), 'core')}.",
            f"Pass --threads {usable_cores()} or fewer.",
        )


@contextmanager
def limiting_threads(device: Device, threads: int | None) -> Iterator[Device]:
    """Gives a CPU device with this many threads. XLA sizes its pools once for each client.

    On Linux the block is also held to that many cores, since the compiler counts the cores, and the
    caller's thread works too.
    """
    if threads is None:
        yield device
        return
    with ExitStack() as restore:
        if hasattr(os, "sched_setaffinity"):  # This binds this thread and its new threads.
            cores = os.sched_getaffinity(0)
            restore.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, sorted(cores)[:threads])
        yield replace(device, jax_device=_cpu_with(threads), threads=threads)


@cache
def _cpu_with(threads: int) -> Any:
    previous = os.environ.get(_POOL_SIZE_VARIABLE)
    os.environ[_POOL_SIZE_VARIABLE] = str(threads)
    try:
        return internals.new_cpu_device()
    finally:
        if previous is None:
            del os.environ[_POOL_SIZE_VARIABLE]
        else:
            os.environ[_POOL_SIZE_VARIABLE] = previous
