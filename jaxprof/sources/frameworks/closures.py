"""The modules and arrays that a function reaches without being given them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxprof.graph.marks import ModulePath
from jaxprof.sources.frameworks.detection import adapter_for, framework_of
from jaxprof.sources.model import parameters_of
from jaxprof.sources.pytrees import is_float
from jaxprof.sources.weights.weight_tree import PARAMETERS

_MOST_DEPTH = 4  # how many references are followed in search of a module


class Closure:
    def __init__(self, function: Callable[..., Any]) -> None:
        # Each module with the name of its variable. Other modules are met only when called.
        self.modules = list({id(m): (path, m) for path, m in modules_in(function)}.values())
        self._parameters: list[Any] = []
        self._state: list[Any] = []
        for _, module in self.modules:
            self.add_module(module)

    def is_modules_parameter(self, constant: Any) -> bool:
        return any(_may_be(constant, array) for array in self._parameters)

    def is_parameter(self, constant: Any) -> bool:
        """For a function that takes no weights: its other float arrays must be its weights."""
        if self.is_modules_parameter(constant):
            return True
        # Beside known modules, a NumPy array is a table of constants.
        is_table = bool(self._parameters) and not isinstance(constant, jax.Array)
        is_state = any(_may_be(constant, array) for array in self._state)
        return is_float(constant) and bool(constant.shape) and not is_table and not is_state

    def add_module(self, module: Any) -> None:
        """Notes which of a module's arrays are parameters."""
        for name, tree in adapter_for(module).collections_of(module).items():
            if name == PARAMETERS:
                self._parameters += jax.tree.leaves(tree)
            else:
                self._state += jax.tree.leaves(tree)


def _may_be(constant: Any, array: Any) -> bool:
    """JAX closes over its own arrays as they are, and over NumPy's as views or copies."""
    if any(isinstance(each, (jax.Array, jax.Ref)) for each in (constant, array)):
        return constant is array
    return bool(getattr(array, "shape", None) == constant.shape and (constant == array).all())


def modules_in(
    value: Any, path: ModulePath = (), depth: int = 0
) -> Iterator[tuple[ModulePath, Any]]:
    if framework_of(value) in ("nnx", "equinox") and not inspect.isclass(value):
        yield path, value
    elif depth < _MOST_DEPTH:
        for name, inner in _references(value, is_callee=not path).items():
            yield from modules_in(inner, (*path, name) if name else path, depth + 1)


def _references(value: Any, is_callee: bool) -> Mapping[str, Any]:
    if isinstance(value, functools.partial):
        names = parameters_of(value.func)
        return {"": value.func, **dict(zip(names, value.args, strict=False)), **value.keywords}
    if hasattr(value, "__wrapped__"):
        return {"": value.__wrapped__}
    if inspect.ismethod(value):
        return {"": value.__self__}
    if inspect.isfunction(value):
        try:
            found = inspect.getclosurevars(value)
        except ValueError:  # A variable of the closure has no value yet.
            return {}
        return {**found.globals, **found.nonlocals}
    if isinstance(value, (list, tuple)):
        return {str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        return {str(key): item for key, item in value.items()}
    return getattr(value, "__dict__", {}) if is_callee else {}
