"""Flax Linen modules."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import flax.linen as nn
import jax

from jaxprof.graph.marks import module_call
from jaxprof.sources.fresh_weights import fresh_weights
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source
from jaxprof.sources.weights import PARAMETERS, Weights, as_collections, changed_arrays


@contextmanager
def marking_calls(on_root: Callable[[nn.Module], None]) -> Iterator[None]:
    """Marks each call of any Linen module. Linen's own scopes cannot tell two calls apart."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or context.method_name == "setup":
            return method(*args, **kwargs)
        if not module.path:
            on_root(module)
        with module_call(tuple(module.path), type(module), context.method_name, module.name):
            return method(*args, **kwargs)

    with nn.override_named_call(False), nn.intercept_methods(intercept):
        yield


def collections_of(module: nn.Module) -> Mapping[str, Any]:
    return module.variables


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    module, call = source.target, source.call
    variables = as_collections(source.weight_args[0]) if source.weight_args else None
    if inspect.isclass(module):
        module = module(**source.constructor_args)
    elif module.scope is not None:
        module, bound_variables = module.unbind()
        variables = variables or bound_variables

    # Linen serves a stream of any other name from "params".
    streams = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

    def initialise(*arrays: Any) -> Any:
        args, kwargs = inputs.arguments(arrays)
        return module.init(streams, method=lambda m: call(m, *args, **kwargs))

    weights = fresh_weights(initialise, inputs) if variables is None else Weights.of(variables)

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        collections = weights.tree(arrays)
        output, state = module.apply(
            collections,
            rngs=streams,
            mutable=[name for name in collections if name != PARAMETERS],
            method=lambda m: call(m, *args, **kwargs),
        )
        return output, changed_arrays(arrays, state)

    return Model("linen", weights, apply)
