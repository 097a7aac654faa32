"""Haiku's transformed functions. Haiku is imported only when the user's model has imported it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from jaxprof.graph.marks import current_call, module_call
from jaxprof.sources.frameworks.modes import note_mode
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source, parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES
from jaxprof.sources.weights.initialization import fresh_weights
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights, changed_arrays


@contextmanager
def marking_calls(on_root: Callable[[Any], None]) -> Iterator[None]:
    """Haiku opens a named scope for each module. The marks add the kind of each Haiku layer."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        # A batch norm's moving averages are modules, whose rows take the batch norm's kind.
        if name == "__init__" or isinstance(module, hk.ExponentialMovingAverage):
            return method(*args, **kwargs)
        if name == "__call__":
            note_mode(module, context.orig_method, args, kwargs)
        if not type(module).__module__.startswith("haiku."):
            if caller := current_call():
                caller.calls_modules = True
            return method(*args, **kwargs)
        with module_call((module.module_name,), type(module), name, is_named_by_scope=True):
            return method(*args, **kwargs)

    with hk.intercept_methods(intercept):
        yield


def _with_unit_variances(state: Mapping[str, Any]) -> dict[str, Any]:
    """Haiku's variances start at zero, so each norm would magnify its input 300 times."""
    return {
        name: {**own, "average": jnp.ones_like(own["average"])}
        if name.endswith("/var_ema")
        else own
        for name, own in state.items()
    }


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    transformed, key = source.target, jax.random.key(0)
    has_state = isinstance(transformed, hk.TransformedWithState)
    takes_key = "rng" in parameters_of(transformed.apply)  # `hk.without_apply_rng` drops it.

    def initialise(*arrays: Any) -> dict[str, Any]:
        args, kwargs = inputs.arguments(arrays)
        # A batch norm makes its state only in training mode.
        named = zip_longest(source.input_names[: len(args)], args)
        args = tuple(TRAINING_SWITCHES.get(name, value) for name, value in named)
        kwargs = {name: TRAINING_SWITCHES.get(name, value) for name, value in kwargs.items()}
        initial = transformed.init(key, *args, **kwargs)
        if not has_state:
            return {PARAMETERS: initial}
        parameters, state = initial
        return {PARAMETERS: parameters, "state": _with_unit_variances(state)}

    if given := source.weight_args:
        weights = Weights.of({PARAMETERS: given[0], "state": given.get(1, {})})
    else:
        weights = fresh_weights(initialise, inputs)

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        trees = weights.tree(arrays)
        leading = [trees[PARAMETERS]]
        if has_state:
            leading.append(trees["state"])
        if takes_key:
            leading.append(key if source.gets_rng else None)
        result = transformed.apply(*leading, *args, **kwargs)
        if not has_state:
            return result, []
        output, state = result
        return output, changed_arrays(arrays, state)

    return Model(
        "haiku",
        weights,
        apply,
        rngs=("rng",) if takes_key and source.gets_rng else (),
        source_to_retry=lambda error: source.with_rng() if takes_key else None,
    )
