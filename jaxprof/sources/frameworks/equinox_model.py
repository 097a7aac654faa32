"""Equinox modules. Equinox is imported only when the user's model has imported it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax

from jaxprof.graph.marks import ModulePath
from jaxprof.sources.frameworks import module_paths
from jaxprof.sources.frameworks.closures import modules_in
from jaxprof.sources.frameworks.detection import is_equinox_wrapper
from jaxprof.sources.inputs import Inputs, is_state
from jaxprof.sources.model import Model, Source, is_left_to_jaxprof, mode_of, parameters_of
from jaxprof.sources.pytrees import is_float, tree_path
from jaxprof.sources.weights.initialization import fresh_weights
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights


def submodules(tree: Any, path: ModulePath = ()) -> Iterator[tuple[ModulePath, Any]]:
    is_wrapper = is_equinox_wrapper(type(tree))
    if isinstance(tree, eqx.Module) and not is_wrapper:
        yield path, tree
    children, _ = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: node is not tree and isinstance(node, eqx.Module)
    )
    for keys, child in children:
        if isinstance(child, eqx.Module) and not _is_state_index(child):
            yield from submodules(child, path if is_wrapper else path + tree_path(keys))


def collections_of(module: Any) -> dict[str, Any]:
    parameters, rest = eqx.partition(module, _is_parameter, is_leaf=_is_state_index)
    return {PARAMETERS: parameters, "state": rest}


def _is_parameter(leaf: object) -> bool:
    return eqx.is_inexact_array(leaf) or (isinstance(leaf, jax.ShapeDtypeStruct) and is_float(leaf))


def _is_state_index(node: object) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def adapt(source: Source, inputs: Inputs, trace_constructor: bool) -> Model:
    call = source.call
    takes_key, takes_state = (is_left_to_jaxprof(name, source, inputs) for name in ("key", "state"))
    gets_key = takes_key and source.gets_rng
    call_key = jax.random.key(0) if gets_key else None

    def build(*_: Any) -> dict[str, Any]:
        module = source.target
        if inspect.isclass(module):
            key = {"key": jax.random.key(0)} if "key" in parameters_of(module.__init__) else {}
            module = module(**key | dict(source.constructor_args))
            module = eqx.nn.inference_mode(module, value=not source.is_training)
        elif source.is_backward and source.is_training:
            module = eqx.nn.inference_mode(module, value=False)
        return collections_of(module)

    if inspect.isclass(source.target) and trace_constructor:
        weights = fresh_weights(build, inputs, outputs_first=True)
    else:
        weights = Weights.of(build(), outputs_first=True)

    # A mask for `eqx.partition` must have the same tags as the model, or their structures differ.
    masks = [
        each
        for _, each in (modules_in(source.method) if callable(source.method) else ())
        if isinstance(each, eqx.Module) and _is_mask(each)
    ]

    def combine(arrays: Sequence[Any]) -> Any:
        return eqx.combine(*weights.tree(arrays).values(), is_leaf=_is_state_index)

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        module = combine(arrays)
        if gets_key:
            kwargs = {**kwargs, "key": call_key}
        if takes_state and any(map(_is_state_index, _nodes(module))):
            kwargs = {**kwargs, "state": eqx.nn.State(module)}
        with ExitStack() as tags:
            for each in (module, *masks):
                tags.enter_context(module_paths.tagging(each))
            return call(module, *args, **kwargs), []

    return Model(
        "equinox",
        weights,
        apply,
        _mode(combine([weight.like for weight in weights.items])),
        rngs=("key",) if gets_key else (),
        source_to_retry=lambda error: source.with_rng() if takes_key else None,
    )


def vmap_model(model: Model, inputs: Inputs) -> Model:
    """Makes a model of one example take a batch."""

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        leaves = [
            leaf for leaf in jax.tree.leaves((tuple(args), dict(kwargs))) if eqx.is_array(leaf)
        ]

        def one_example(*example: Any) -> tuple[Any, Any]:
            output, _ = model.apply(arrays, *inputs.arguments(example))
            return eqx.partition(output, lambda node: not is_state(node), is_leaf=is_state)

        axes = tuple(0 if index in inputs.examples else None for index in range(len(leaves)))
        # "batch" is the axis name that Equinox's documentation gives to BatchNorm.
        output, state = jax.vmap(one_example, axes, (0, None), axis_name="batch")(*leaves)
        return output, jax.tree.leaves(state)

    return replace(model, apply=apply)


def tag_attributes(module: Any, tag: module_paths.PathTag) -> dict[str, Any]:
    """Of the attributes that are not fields, Equinox copies only those that a function has.

    A copy gets placeholders for any of them that are not set, which confuses `jax.vmap`.
    """
    names = ("__module__", "__name__", "__doc__")
    return {"__qualname__": tag, **{name: getattr(type(module), name) for name in names}}


def _is_mask(module: Any) -> bool:
    leaves = jax.tree.leaves(module)
    return any(isinstance(x, bool) for x in leaves) and not any(map(eqx.is_array, leaves))


def _nodes(module: Any) -> list[Any]:
    return jax.tree.leaves(module, is_leaf=_is_state_index)


def _mode(module: Any) -> str | None:
    return mode_of(getattr(each, "inference", None) for _, each in submodules(module))
