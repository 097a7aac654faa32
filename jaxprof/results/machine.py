"""Facts about this machine and its packages, which a run needs to be repeated."""

import os
import platform
import sys
from functools import cache
from importlib import metadata

from jaxprof import agent_code
from jaxprof.version import __version__

# Settings in the environment that change what XLA compiles or how it runs.
_VARIABLES = ("XLA_FLAGS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64", "CUDA_VISIBLE_DEVICES")


@cache
def cpu_name() -> str:
    """Unlike machines share an ARM core, so on Linux the core's name comes with the board's."""
    identity = agent_code.identity
    name = identity.cpu() or platform.processor() or platform.machine()
    if platform.machine().startswith(("aarch", "arm")) and (board := identity.product()):
        return f"{name} in {board}"
    return name


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine_facts() -> dict[str, str]:
    return {"os": platform.platform(), "cpu": cpu_name(), **process_facts()}


def process_facts() -> dict[str, str]:
    """The facts that differ between the processes of one machine."""
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {"cores": str(usable_cores()), **variables}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions_in_use() -> dict[str, str]:
    imported = [
        name
        for name in ("jax", "jaxlib", "flax", "equinox", "keras", "haiku", "numpy")
        if name in sys.modules
    ]
    versions: dict[str, str] = {name: str(sys.modules[name].__version__) for name in imported}
    return {"jaxprof": __version__, "python": platform.python_version(), **versions}
