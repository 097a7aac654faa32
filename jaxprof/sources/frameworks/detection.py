"""Tells which framework a model is from, without importing one that the user has not."""

import importlib
import inspect
import sys
from types import ModuleType
from typing import Any

# Each framework's package, and the classes of its models there.
_BASES = {
    "linen": ("flax.linen", ["Module"]),
    "nnx": ("flax.nnx", ["Module"]),
    "equinox": ("equinox", ["Module"]),
    "keras": ("keras", ["Layer"]),
    "haiku": ("haiku", ["Transformed", "TransformedWithState"]),
}


def framework_of(target: object) -> str | None:
    """The framework of a module or of its class; None for anything else."""
    target_type = target if inspect.isclass(target) else type(target)
    if is_equinox_wrapper(target_type):
        return None
    bases = imported_base_classes()
    return next((name for name, own in bases.items() if issubclass(target_type, own)), None)


def imported_base_classes() -> dict[str, tuple[type, ...]]:
    return {
        name: tuple(filter(None, (getattr(sys.modules[package], x, None) for x in classes)))
        for name, (package, classes) in _BASES.items()
        if package in sys.modules
    }


def is_equinox_wrapper(target_type: type) -> bool:
    """What `filter_jit` and its like return is a module in name, and a function in all else."""
    return target_type.__module__.startswith(("equinox._", "equinox.debug._"))


def written_function(target: Any) -> Any:
    """The function given to `hk.transform`, for its result or that result's `apply`. Else None."""
    if framework_of(target) == "haiku":
        target = target.apply
    return getattr(target, "_original_fn", None)


def adapter(framework: str) -> ModuleType:
    """A framework's adapter, which is the module `FRAMEWORK_model.py` beside this one."""
    return importlib.import_module(f"{__package__}.{framework}_model")


def adapter_for(module: object) -> ModuleType:
    return adapter(str(framework_of(module)))
