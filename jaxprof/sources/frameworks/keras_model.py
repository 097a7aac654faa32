"""Keras 3 on JAX. Keras is imported only when the user's model has imported it."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import keras

from jaxprof.errors import RequestError
from jaxprof.graph.marks import current_call, module_call
from jaxprof.sources.frameworks.keras_lines import MADE_AT
from jaxprof.sources.frameworks.modes import note_mode
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source, mode_name
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights

_BUILT_HERE: weakref.WeakSet[Any] = weakref.WeakSet()
_DTYPE_FIX = (
    "Keras layers compute in their own dtype policy. In place of --dtype, call "
    'keras.config.set_dtype_policy("{}") before you build the model.'
)


@contextmanager
def marking_calls(on_root: Callable[[Any], None]) -> Iterator[None]:
    """Keras names each layer with a scope. The marks add the layer's kind and source line."""
    call, thread = keras.Layer.__call__, threading.current_thread()

    @functools.wraps(call)
    def marked(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread or keras.backend.backend() != "jax":
            return call(layer, *args, **kwargs)
        if not (caller := current_call()):
            on_root(layer)
        if kwargs.get("training"):  # Otherwise the layer is in its caller's mode.
            note_mode(layer, layer.call, args, kwargs)
        path, line = (*(caller.path if caller else ()), layer.name), MADE_AT.get(layer)
        mark = module_call(path, type(layer), "__call__", is_named_by_scope=True, made_at=line)
        with layer._open_name_scope(), mark:  # The call then does not open that scope again.
            return call(layer, *args, **kwargs)

    keras.Layer.__call__ = marked
    try:
        yield
    finally:
        keras.Layer.__call__ = call


def collections_of(model: Any) -> dict[str, Any]:
    return dict(jax.tree.map(lambda variable: variable.value, _variables(model)))


def _variables(model: Any) -> dict[str, dict[str, Any]]:
    """A frozen layer's kernels are still parameters, which only the layer's private list tells."""
    learnt = {id(x) for layer in model._flatten_layers() for x in layer._trainable_variables}
    weights = set(map(id, model.weights))
    found: dict[str, dict[str, Any]] = {PARAMETERS: {}, "state": {}, "rngs": {}}
    seen: Counter[str] = Counter()
    for variable in model.variables:
        if id(variable) in learnt:
            collection = PARAMETERS
        elif id(variable) in weights:
            collection = "state"
        else:
            collection = "rngs"
        path = variable.path
        seen[path] += 1
        if seen[path] > 1:
            path = f"{path}#{seen[path]}"
        found[collection][path] = variable
    return found


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    if (backend := keras.backend.backend()) != "jax":
        cause = f"Keras is using {backend}, and jaxprof measures JAX."
        raise RequestError(cause, "Set KERAS_BACKEND=jax before Keras is imported.")
    model, call = source.target, source.call
    args, given = inputs.arguments(
        [keras.KerasTensor(x.shape, x.dtype.name) for x in inputs.shapes]
    )
    if not model.built:
        model(*args, **given)
        _BUILT_HERE.add(model)
    variables = _variables(model)
    weights = Weights.of(collections_of(model))
    if model in _BUILT_HERE and weights.items:
        weights = replace(weights, origin="random")
    takes_mode = source.method == "__call__" or "training" in source.parameters
    # `training=False` would override a layer's own default, as that of Monte Carlo dropout.
    mode_args = {"training": True} if takes_mode and source.is_backward else {}

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        values = weights.tree(arrays)
        for path, variable in variables[PARAMETERS].items():
            if source.is_backward and not variable.trainable:
                values[PARAMETERS][path] = jax.lax.stop_gradient(values[PARAMETERS][path])
        pairs = [
            (x, values[kind][path]) for kind in variables for path, x in variables[kind].items()
        ]
        with keras.StatelessScope(pairs) as scope:
            before = [scope.get_current_value(variable) for variable, _ in pairs]
            output = call(model, *args, **{**mode_args, **kwargs})
        after = (scope.get_current_value(variable) for variable, _ in pairs)
        return output, [new for old, new in zip(before, after, strict=True) if new is not old]

    default = getattr(source.parameters.get("training"), "default", None)
    is_training = {"training": default, **mode_args, **given}["training"] is True
    mode = mode_name(is_training) if takes_mode else None
    return Model("keras", weights, apply, mode=mode, dtype_fix=_DTYPE_FIX)
