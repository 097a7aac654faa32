"""Flax NNX modules. The user's own instance is never called or changed."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxprof.graph.marks import ModulePath
from jaxprof.sources import instances
from jaxprof.sources.fresh_weights import fresh_weights
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source, parameters_of, unfilled_parameters
from jaxprof.sources.weights import PARAMETERS, Weights, changed_arrays

TAG_NAME = "_jaxprof_path"
_COLLECTIONS: dict[str, Any] = {PARAMETERS: nnx.Param, "rngs": nnx.RngState, "state": ...}


def submodules(module: Any) -> list[tuple[ModulePath, Any]]:
    return [
        (tuple(map(str, path)), node)
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Module) and not isinstance(node, (nnx.List, nnx.Dict))
    ]


def collections_of(module: Any) -> dict[str, Any]:
    return _split(module)[1]


def _split(module: Any) -> tuple[Any, dict[str, Any]]:
    definition, *states = nnx.split(module, *_COLLECTIONS.values())
    return definition, dict(zip(_COLLECTIONS, states, strict=True))


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    call, key = source.call, jax.random.key(0)
    definition: Any = None
    mode: str | None = None

    def build(*_: Any) -> dict[str, Any]:
        nonlocal definition, mode
        module = source.target
        if inspect.isclass(source.target):
            needs_rngs = "rngs" in parameters_of(module.__init__)
            rngs = {"rngs": nnx.Rngs(0)} if needs_rngs else {}
            module = module(**rngs | dict(source.constructor_args))
            module.eval()
        mode = _mode(module)
        definition, collections = _split(module)
        return collections

    if inspect.isclass(source.target) and trace_constructor:
        weights = fresh_weights(build, inputs)
    else:
        weights = Weights.of(build())

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        module = nnx.merge(definition, *weights.tree(arrays).values())
        modules = submodules(module)
        for path, submodule in modules:
            vars(submodule)[TAG_NAME] = instances.PathTag.of(submodule, path)
            # An `Embed` notes its table's dtype when it is built, and would undo --dtype.
            if isinstance(submodule, nnx.Embed) and submodule.dtype == submodule.param_dtype:
                submodule.dtype = submodule.embedding.dtype
        method = getattr(module, source.method) if isinstance(source.method, str) else None
        if method and "rngs" in unfilled_parameters(method, args, kwargs):
            kwargs = {**kwargs, "rngs": nnx.Rngs(key)}
        with instances.marking_calls(modules, TAG_NAME):
            output = call(module, *args, **kwargs)
        return output, changed_arrays(arrays, nnx.state(module, nnx.Not(nnx.Intermediate)))

    return Model("nnx", weights, apply, mode)


def _mode(module: Any) -> str | None:
    switches = [
        value
        for _, submodule in submodules(module)
        for name in ("deterministic", "use_running_average")
        if isinstance(value := vars(submodule).get(name), bool)
    ]
    return None if not switches else "inference" if all(switches) else "training"
