"""Marks the calls of NNX and Equinox modules, which leave no trace of which instance they are.

Each module in jaxprof's own copy of the model carries its path as a static attribute, which
survives `scan`, `vmap`, `remat` and `jit`. While the model is traced, and no longer, the methods
of its classes are wrapped to read that attribute.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxprof.graph.marks import ModulePath, current_path, module_call


class PathTag(str):
    """A module's path. All tags are equal, so that layers of one shape can still be stacked."""

    path: ModulePath

    @classmethod
    def of(cls, module: object, path: ModulePath) -> "PathTag":
        tag = cls(type(module).__qualname__)
        tag.path = path
        return tag

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PathTag)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return 0


@contextmanager
def marking_calls(modules: Iterable[tuple[ModulePath, Any]], tag_name: str) -> Iterator[None]:
    """Marks calls of these modules and of their copies, then puts their classes back."""
    modules = list(modules)
    path_by_id: dict[int, ModulePath] = {id(module): path for path, module in reversed(modules)}
    thread = threading.current_thread()

    def path_of(module: object) -> ModulePath | None:
        if threading.current_thread() is not thread:
            return None
        tag: object = vars(module).get(tag_name)
        if isinstance(tag, PathTag):
            return tag.path
        # A module that is made during the call has no place in the model but where it is called.
        return path_by_id.get(id(module), (*current_path(), type(module).__name__))

    owners = {owner for _, module in modules for owner in type(module).__mro__}
    with ExitStack() as restore:
        for owner in owners:
            for name, method in _methods(owner).items():
                type.__setattr__(owner, name, _marked(method, name, path_of))
                restore.callback(type.__setattr__, owner, name, method)
        yield


def _methods(owner: type) -> Mapping[str, Any]:
    # The frameworks' base classes, and mix-ins such as `Sequence`, compute nothing.
    is_base = owner.__module__.startswith(("flax.nnx.module", "flax.nnx.pytreelib", "equinox._"))
    if is_base or owner.__module__ in ("builtins", "typing", "abc", "collections.abc"):
        return {}
    return {
        name: value
        for name, value in vars(owner).items()
        if (name == "__call__" or not name.startswith("_"))
        and callable(value)
        and hasattr(type(value), "__get__")  # a function, or a jitted one
        and not isinstance(value, (staticmethod, classmethod))
    }


def _marked(method: Any, name: str, path_of: Callable[[object], ModulePath | None]) -> Any:
    def marked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(self, type(self))
        path = path_of(self)
        if path is None:
            return bound(*args, **kwargs)
        with module_call(path, type(self), name):
            return bound(*args, **kwargs)

    # Callers may look at the signature, as NNX does to find `rngs`.
    return functools.wraps(method)(marked) if inspect.isfunction(method) else marked
