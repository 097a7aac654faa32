"""Flax NNX modules. The user's own instance is never called or changed."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxprof.graph.marks import ModulePath
from jaxprof.sources.frameworks import module_paths
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source, is_left_to_jaxprof, mode_of, parameters_of
from jaxprof.sources.weights.initialization import fresh_weights
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights, changed_arrays

_COLLECTIONS: dict[str, Any] = {PARAMETERS: nnx.Param, "rngs": nnx.RngState, "state": ...}


def submodules(root: Any) -> list[tuple[ModulePath, Any]]:
    """Each module with its path, in the order of definition. A shared module has its first path."""
    found: dict[int, tuple[ModulePath, Any]] = {}

    def visit(node: Any, path: ModulePath) -> None:
        children: Iterable[tuple[Any, Any]] = ()
        if isinstance(node, (nnx.Dict, dict)):
            children = node.items()
        elif isinstance(node, (nnx.List, list, tuple)):
            children = enumerate(node)
        elif isinstance(node, nnx.Module) and id(node) not in found:
            found[id(node)] = path, node
            children = vars(node).items()
        for key, child in children:
            visit(child, (*path, str(key)))

    visit(root, ())
    return list(found.values())


def tag_attributes(module: Any, tag: module_paths.PathTag) -> dict[str, Any]:
    # Code that goes through a module's attributes, as `ToNNX` does, passes over this prefix.
    return {"_pytree__jaxprof_path": tag}


def collections_of(module: Any) -> dict[str, Any]:
    return _split(module)[1]


def _split(module: Any) -> tuple[Any, dict[str, Any]]:
    definition, *states = nnx.split(module, *_COLLECTIONS.values())
    return definition, dict(zip(_COLLECTIONS, states, strict=True))


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    call = source.call
    definition: Any = None
    mode: str | None = None
    takes_rngs = is_left_to_jaxprof("rngs", source, inputs)
    trains = source.is_backward and source.is_training
    gets_rngs = takes_rngs and source.gets_rng
    key = jax.random.key(0) if gets_rngs else None

    def build(*_: Any) -> dict[str, Any]:
        nonlocal definition, mode
        module = source.target
        if inspect.isclass(source.target):
            needs_rngs = "rngs" in parameters_of(module.__init__)
            rngs = {"rngs": nnx.Rngs(0)} if needs_rngs else {}
            module = module(**rngs | dict(source.constructor_args))
            if not source.is_training:
                module.eval()
        mode = "training" if trains else _mode(module)
        with module_paths.tagging(module):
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
        if trains:
            module.train()
        if source.dtype:
            _cast_embeddings(module)
        if gets_rngs:
            kwargs = {**kwargs, "rngs": nnx.Rngs(key)}
        output = call(module, *args, **kwargs)
        return output, changed_arrays(arrays, nnx.state(module, nnx.Not(nnx.Intermediate)))

    # A `jax.Ref` is no array, so it stays in the tree, and the trace closes over it.
    leaves = jax.tree.leaves(weights.tree([item.like for item in weights.items])[PARAMETERS])
    return Model(
        "nnx",
        weights,
        apply,
        mode=mode,
        is_parameter=lambda constant: any(constant is x for x in leaves),
        rngs=("rngs",) if gets_rngs else (),
        source_to_retry=lambda error: source.with_rng() if takes_rngs else None,
    )


def _cast_embeddings(module: Any) -> None:
    """An `Embed` notes its table's dtype when it is built, and would undo --dtype."""
    for _, submodule in submodules(module):
        if isinstance(submodule, nnx.Embed) and submodule.dtype == submodule.param_dtype:
            submodule.dtype = submodule.embedding.dtype


def _mode(module: Any) -> str | None:
    names = ("deterministic", "use_running_average")
    return mode_of(vars(each).get(name) for _, each in submodules(module) for name in names)
