"""Marks that module calls leave in a jaxpr while a model is traced."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from jaxprof.graph import internals, user_code

ModulePath = tuple[str, ...]

_numbers = itertools.count()


class ModuleCall(str):
    """One call of a module. It is a string so that it can ride in JAX's name stack."""

    path: ModulePath
    module_type: type
    label: str  # what to call a root, which has no path
    method: str
    calls_modules: bool
    trace_level: object
    caller: user_code.CodeLocation | None
    made_at: user_code.CodeLocation | None  # where the module was constructed, if that was noted
    is_named_by_scope: bool  # The framework opened a scope for the call, so `path` names no row.

    @property
    def is_framework_layer(self) -> bool:
        return self.module_type.__module__.startswith(("flax.", "equinox.", "keras.", "haiku."))

    @property
    def is_leaf(self) -> bool:
        """A user's top module is never a leaf, or the table would have a single row."""
        return not self.calls_modules and (bool(self.path) or self.is_framework_layer)


_current: ContextVar[ModuleCall | None] = ContextVar("module_call", default=None)


def current_call() -> ModuleCall | None:
    return _current.get()


def path_for_newcomer(module_type: type) -> ModulePath:
    """A module with no place in the model goes where it is called, or else is a root."""
    caller = _current.get()
    return (*caller.path, module_type.__name__) if caller else ()


@contextmanager
def module_call(
    path: ModulePath,
    module_type: type,
    method: str,
    label: str | None = None,
    is_named_by_scope: bool = False,
    made_at: user_code.CodeLocation | None = None,
) -> Iterator[None]:
    """Marks the equations traced inside as the work of the module at `path`."""
    caller = _current.get()
    if caller and caller.path == path and caller.module_type.__name__ == module_type.__name__:
        yield  # A module's helper method is part of the call that it helps.
        return

    call = ModuleCall(f"{module_type.__name__}@{next(_numbers)}")
    call.path = path
    call.module_type = module_type
    call.method = method
    call.calls_modules = False
    call.label = label or module_type.__name__
    call.is_named_by_scope = is_named_by_scope
    call.trace_level = internals.trace_level()
    call.caller = user_code.caller()
    call.made_at = made_at
    if not caller or caller.trace_level != call.trace_level:
        # The next module of this shape would get this one's cached trace, and so its name.
        internals.forget_cached_traces()
    if caller:
        caller.calls_modules = True
    token = _current.set(call)
    try:
        with jax.named_scope(call):
            yield
    finally:
        _current.reset(token)
