"""Plain functions and other callables, which take their weights or close over them."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax

from jaxprof.graph.marks import ModulePath
from jaxprof.sources import instances, linen_model
from jaxprof.sources.frameworks import adapter, framework_of
from jaxprof.sources.model import Model, Source, parameters_of
from jaxprof.sources.trees import is_float
from jaxprof.sources.weights import PARAMETERS, Weights, as_collections

_WEIGHTS_NAME = re.compile(
    r"(\w+_)?(params?|parameters|weights?|variables|theta|kernel|bias)|p|ws|w_?\d*", re.IGNORECASE
)
_BIAS_NAME = re.compile(r"bs|b_?\d*")


def weight_positions(function: Callable[..., Any]) -> list[int]:
    """The positional arguments that hold weights, going by their names."""
    names = [
        name
        for name, parameter in parameters_of(function).items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    positions = [index for index, name in enumerate(names) if _WEIGHTS_NAME.fullmatch(name)]
    if positions:  # `b` is a bias beside `w`, but not in `matmul(a, b)`.
        positions += [index for index, name in enumerate(names) if _BIAS_NAME.fullmatch(name)]
    return sorted(positions)


def adapt(source: Source) -> Model:
    function, given = source.target, source.weight_args
    positions = sorted(given)
    names = dict(enumerate(parameters_of(function)))
    if len(positions) == 1:
        collections = as_collections(given[positions[0]])
    else:
        collections = {PARAMETERS: {names.get(at, str(at)): given[at] for at in positions}}
    weights = Weights.of(collections)
    closure = _Closure(function)

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        tree, arguments = weights.tree(arrays), list(args)
        for at in positions:
            if len(positions) > 1:
                arguments.insert(at, tree[PARAMETERS][names.get(at, str(at))])
            else:
                arguments.insert(at, tree if collections is given[at] else tree[PARAMETERS])
        with closure.marking_calls():
            return function(*arguments, **kwargs), []

    if positions:
        return Model("function", weights, apply)
    return Model("function", weights, apply, is_parameter=closure.is_parameter)


class _Closure:
    """The modules that a function reaches without being given them, and their arrays."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._modules: dict[str, list[tuple[ModulePath, Any]]] = {}
        self._parameters: list[Any] = []
        self._state: list[Any] = []
        captured = list({id(m): (path, m) for path, m in _captured_modules(function)}.values())
        for prefix, module in captured:
            framework = str(framework_of(module))
            self._learn(adapter(framework).collections_of(module))
            self._modules.setdefault(framework, []).extend(
                (prefix + path if len(captured) > 1 else path, submodule)
                for path, submodule in adapter(framework).submodules(module)
            )

    def marking_calls(self) -> ExitStack:
        with ExitStack() as stack:
            stack.enter_context(linen_model.marking_calls(lambda m: self._learn(m.variables)))
            for framework, modules in self._modules.items():
                stack.enter_context(instances.marking_calls(modules, adapter(framework).TAG_NAME))
            return stack.pop_all()

    def is_parameter(self, constant: Any) -> bool:
        if any(constant is array for array in self._parameters):
            return True
        if not is_float(constant) or not constant.shape:
            return False
        if any(_may_be(constant, array) for array in self._state):
            return False
        if self._parameters and not isinstance(constant, jax.Array):
            # Beside known modules, a NumPy array is a table of constants unless it is theirs.
            return any(_may_be(constant, array) for array in self._parameters)
        return True

    def _learn(self, collections: Mapping[str, Any]) -> None:
        for name, tree in collections.items():
            (self._parameters if name == PARAMETERS else self._state).extend(jax.tree.leaves(tree))


def _may_be(constant: Any, array: Any) -> bool:
    """JAX closes over its own arrays as they are, and over NumPy's as views or copies."""
    if isinstance(constant, jax.Array) or isinstance(array, jax.Array):
        return constant is array
    return bool(getattr(array, "shape", None) == constant.shape and (constant == array).all())


def _captured_modules(
    value: Any, path: ModulePath = (), depth: int = 0
) -> Iterator[tuple[ModulePath, Any]]:
    if framework_of(value) in ("nnx", "equinox") and not inspect.isclass(value):
        yield path, value
    elif depth < 4:
        for name, inner in _references(value, is_callee=not path).items():
            yield from _captured_modules(inner, (*path, name) if name else path, depth + 1)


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
