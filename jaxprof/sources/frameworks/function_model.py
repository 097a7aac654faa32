"""Plain functions and other callables, which take their weights as arguments or close over them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.marks import ModulePath
from jaxprof.sources.frameworks import module_paths
from jaxprof.sources.frameworks.closures import Closure, modules_in
from jaxprof.sources.frameworks.detection import adapter, framework_of
from jaxprof.sources.model import Model, Source, parameters_of
from jaxprof.sources.pytrees import TreePath, split_arrays
from jaxprof.sources.weights.weight_args import state_collection
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights, changed_arrays


def adapt(source: Source) -> Model:
    function, given = source.target, dict(source.weight_args)
    names = dict(enumerate(parameters_of(function)))
    prefixes = {at: (names.get(at, str(at)),) if len(given) > 1 else () for at in given}
    skeleton, leaves = split_arrays(given)
    paths = [
        path
        for at in sorted(given)
        for path in _weight_paths(
            given[at], prefixes[at], state_collection(names.get(at, ""), given[at])
        )
    ]
    weights = Weights.of_arrays(replace(skeleton, paths=paths), leaves)
    closure = Closure(function)
    call = source.filter_jit.wrap(function) if source.filter_jit else function

    def apply(
        arrays: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Any]]:
        trees, arguments = weights.tree(arrays), list(args)
        modules: list[tuple[ModulePath, Any]] = list(closure.modules)
        for at in sorted(trees):
            arguments.insert(at, trees[at])
            modules += modules_in(trees[at], (names.get(at, str(at)),))
        with ExitStack() as tags:
            for path, module in modules:
                tags.enter_context(module_paths.tagging(module, path if len(modules) > 1 else ()))
            return call(*arguments, **kwargs), changed_arrays(arrays, trees)

    in_refs = {  # A `jax.Ref` is no array, so the trace closes over it.
        id(leaf)
        for at, tree in given.items()
        if not state_collection(names.get(at, ""), tree)
        for leaf in _parameters_in(tree)
        if internals.is_ref(leaf)
    }

    def is_parameter(constant: Any) -> bool:
        if given or internals.is_ref(constant):
            return id(constant) in in_refs or closure.is_modules_parameter(constant)
        return closure.is_parameter(constant)

    return Model("function", weights, apply, is_parameter=is_parameter, on_root=closure.add_module)


def _weight_paths(argument: Any, prefix: TreePath, state: str | None) -> Iterator[TreePath]:
    """Each array's collection, and then its path as a checkpoint would have it."""
    skeleton, arrays = split_arrays(argument)
    parameters = set() if state else set(map(id, _parameters_in(argument)))
    for path, array in zip(skeleton.paths, arrays, strict=True):
        if id(array) in parameters:
            yield PARAMETERS, *prefix, *(path[1:] if path[:1] == (PARAMETERS,) else path)
        elif state:
            yield state, *prefix, *path
        else:
            yield path[0], *prefix, *path[1:]


def _parameters_in(tree: Any) -> Iterator[Any]:
    """Every leaf of a tree of weights, except the leaves that their framework calls state."""

    def has_own_rule(node: Any) -> bool:
        if isinstance(node, Mapping):
            return PARAMETERS in node
        return (
            hasattr(node, PARAMETERS) or hasattr(node, "get_metadata") or bool(framework_of(node))
        )

    for node in jax.tree.leaves(tree, is_leaf=has_own_rule):
        framework = "nnx" if hasattr(node, "get_metadata") else framework_of(node)
        if framework in ("nnx", "equinox"):
            yield from jax.tree.leaves(adapter(framework).collections_of(node)[PARAMETERS])
        elif has_own_rule(node) and not framework:
            yield from _parameters_in(
                node[PARAMETERS] if isinstance(node, Mapping) else node.params
            )
        else:
            yield node
