"""Tells which framework a model is from, without importing one that the user has not."""

import importlib
import inspect
import sys
from types import ModuleType

_PACKAGES = {"linen": "flax.linen", "nnx": "flax.nnx", "equinox": "equinox"}


def framework_of(target: object) -> str | None:
    """The framework of a module or of its class; None for anything else."""
    target_type = target if inspect.isclass(target) else type(target)
    if is_equinox_wrapper(target_type):
        return None
    bases = imported_base_classes()
    return next((name for name, base in bases.items() if issubclass(target_type, base)), None)


def imported_base_classes() -> dict[str, type]:
    return {
        name: sys.modules[package].Module
        for name, package in _PACKAGES.items()
        if package in sys.modules
    }


def is_equinox_wrapper(target_type: type) -> bool:
    """What `filter_jit` and its like return is a module in name, and a function in all else."""
    return target_type.__module__.startswith("equinox._")


def adapter(framework: str) -> ModuleType:
    return importlib.import_module(f"jaxprof.sources.{framework}_model")
