"""Flax Linen modules."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax import errors
from flax.core.scope import in_filter, union_filters

from jaxprof.graph.marks import module_call
from jaxprof.sources.frameworks.modes import note_mode
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source
from jaxprof.sources.weights.initialization import fresh_weights
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights, as_collections, changed_arrays

_TRAINING_STREAMS = ("params", "dropout")


@dataclass(frozen=True, kw_only=True)
class LinenModel(Model):
    mutable_filter: Any  # `mutable` as Flax is given it, with the collections that a call makes
    # `module.apply`: takes variables, a `mutable`, and the positional and keyword arguments.
    apply_to: Callable[[Any, Any, Sequence[Any], Mapping[str, Any]], tuple[Any, Any]]


@contextmanager
def marking_calls(on_root: Callable[[nn.Module], None]) -> Iterator[None]:
    """Marks each call of any Linen module. Linen's own scopes cannot tell two calls apart."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None or context.method_name == "setup":
            return method(*args, **kwargs)
        if not module.path:
            on_root(module)
        if context.method_name == "__call__":
            note_mode(module, context.orig_method, args, kwargs)
        with module_call(tuple(module.path), type(module), context.method_name, module.name):
            return method(*args, **kwargs)

    with nn.override_named_call(False), nn.intercept_methods(intercept):
        yield


def collections_of(module: nn.Module) -> Mapping[str, Any]:
    return module.variables


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    module, call = source.target, source.call
    variables = as_collections(source.weight_args[0]) if source.weight_args else None
    # The user may have said what `apply` is to be given, to `bind` or with --call-arg mutable=.
    is_for_apply = "mutable" not in source.parameters
    asked_mutable = is_for_apply and inputs.arguments(inputs.shapes)[1].get("mutable", False)
    streams = list(source.needs_rngs)
    if source.is_training:
        streams += _TRAINING_STREAMS
    is_for_training = source.is_training
    if inspect.isclass(module):
        module = module(**source.constructor_args)
    elif module.scope is not None:
        asked_mutable = asked_mutable or module.scope.mutable
        streams += module.scope.rngs
        # Without --backward, what was given to `bind` decides which collections are mutable.
        is_for_training = source.is_training and source.is_backward
        module, bound_variables = module.unbind()
        variables = variables or bound_variables

    def method(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[Any], Any]:
        own = {name: x for name, x in kwargs.items() if not (is_for_apply and name == "mutable")}
        return lambda bound: call(bound, *args, **own)

    def initialise(*arrays: Any) -> Any:
        # Linen serves a stream of any other name from "params".
        return module.init(_rng_keys(_TRAINING_STREAMS), method=method(*inputs.arguments(arrays)))

    weights = fresh_weights(initialise, inputs) if variables is None else Weights.of(variables)
    mutable = tuple(
        name
        for name in dict.fromkeys(weight.collection for weight in weights.items)
        if name in source.needs_mutable
        or in_filter(asked_mutable, name)
        or (is_for_training and name not in (PARAMETERS, "cache"))
    )
    # The call may also make a collection, such as "intermediates" or a cache at its first use.
    mutable_filter = union_filters([*mutable, *source.needs_mutable], asked_mutable)
    keys = _rng_keys(streams)

    def apply_to(given: Any, writable: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return module.apply(given, rngs=keys, mutable=writable, method=method(args, kwargs))

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        output, state = apply_to(weights.tree(arrays), mutable_filter, args, kwargs)
        return output, changed_arrays(arrays, state)

    return LinenModel(
        "linen",
        weights,
        apply,
        mutable=mutable,
        rngs=tuple(keys),
        source_to_retry=partial(_source_to_retry, source),
        mutable_filter=mutable_filter,
        apply_to=apply_to,
    )


def _rng_keys(streams: Sequence[str]) -> dict[str, Any]:
    return {name: jax.random.key(seed) for seed, name in enumerate(dict.fromkeys(streams))}


def _source_to_retry(source: Source, error: BaseException) -> Source | None:
    """The source with the mutable collection or the random stream that the call lacked.

    Flax's errors name the collection or the stream only in their messages.
    """
    named = re.search(r'(?:collection|needs PRNG for) "([^"]+)"', str(error))
    if not named or named[1] in (*source.needs_mutable, *source.needs_rngs):
        return None
    if isinstance(error, errors.ModifyScopeVariableError):
        return replace(source, needs_mutable=(*source.needs_mutable, named[1]))
    if isinstance(error, errors.InvalidRngError):
        return replace(source, needs_rngs=(*source.needs_rngs, named[1]))
    return None
