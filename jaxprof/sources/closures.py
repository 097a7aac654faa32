"""The modules and arrays that a function reaches without being given them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxprof.graph.marks import ModulePath
from jaxprof.sources.frameworks import adapter, framework_of
from jaxprof.sources.model import parameters_of
from jaxprof.sources.trees import is_float
from jaxprof.sources.weights import PARAMETERS


class Closure:
    def __init__(self, function: Callable[..., Any]) -> None:
        # Each with the name of the variable that holds it. Others are met only when called.
        self.modules = list({id(m): (path, m) for path, m in modules_in(function)}.values())
        self._parameters: list[Any] = []
        self._state: list[Any] = []
        for _, module in self.modules:
            self.learn(module)

    def is_modules_parameter(self, constant: Any) -> bool:
        return any(_may_be(constant, array) for array in self._parameters)

    def is_parameter(self, constant: Any) -> bool:
        """For a function that takes no weights, whose other arrays of floats must be them."""
        if self.is_modules_parameter(constant):
            return True
        # Beside known modules, a NumPy array is a table of constants.
        is_table = bool(self._parameters) and not isinstance(constant, jax.Array)
        is_state = any(_may_be(constant, array) for array in self._state)
        return is_float(constant) and bool(constant.shape) and not is_table and not is_state

    def learn(self, module: Any) -> None:
        """Notes which of a module's arrays are parameters."""
        for name, tree in adapter(str(framework_of(module))).collections_of(module).items():
            (self._parameters if name == PARAMETERS else self._state).extend(jax.tree.leaves(tree))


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
    elif depth < 4:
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
