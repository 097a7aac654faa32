"""Separates the arrays in a pytree from the static things around them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxprof.graph.shardings import sharding_of

TreePath = tuple[str, ...]


def is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct))


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def is_random_key(array: Any) -> bool:
    is_raw_key = array.shape == (2,) and array.dtype == np.uint32
    return is_raw_key or bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def shape_dtype_of(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    """An array's shape and dtype as JAX will see them, which is 32 bits unless told otherwise."""
    dtype = array.dtype if dtype is None else dtype
    canonical = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, canonical, sharding=sharding_of(array))


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any
    static_leaves: dict[int, Any]
    paths: list[TreePath]  # of the arrays
    has_split_objects: bool = False

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        static, count = self.static_leaves, self.structure.num_leaves
        tree = self.structure.unflatten(
            [static[index] if index in static else next(remaining) for index in range(count)]
        )
        return (
            jax.tree.map(_merge_if_split, tree, is_leaf=_is_split)
            if self.has_split_objects
            else tree
        )


def split_arrays(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten_with_path(tree)
    if has_objects := any(_is_nnx_object(leaf) for _, leaf in leaves):
        tree = jax.tree.map(_SplitObject.of, tree)
        leaves, structure = jax.tree.flatten_with_path(tree)
    static = {index: leaf for index, (_, leaf) in enumerate(leaves) if not is_array(leaf)}
    paths = [tree_path(keys) for keys, leaf in leaves if is_array(leaf)]
    arrays = [leaf for _, leaf in leaves if is_array(leaf)]
    return Skeleton(structure, static, paths, has_objects), arrays


def nnx_objects_in(tree: Any) -> list[Any]:
    """The NNX modules and variables in a tree, which a call can change in place."""
    return list(filter(_is_nnx_object, jax.tree.leaves(tree, is_leaf=_is_nnx_object)))


def _is_nnx_object(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, (nnx.Pytree, nnx.Variable))


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _SplitObject:
    """Stands for an NNX module with `pytree=False`, whose arrays JAX would not find."""

    definition: Any
    state: dict[Any, Any]

    @classmethod
    def of(cls, leaf: Any) -> Any:
        if not _is_nnx_object(leaf):
            return leaf
        definition, state = sys.modules["flax.nnx"].split(leaf)
        return cls(definition, dict(state))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(key), child) for key, child in self.state.items()]
        return children, (self.definition, tuple(self.state))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        return cls(static[0], dict(zip(static[1], children, strict=True)))


def _is_split(node: object) -> bool:
    return isinstance(node, _SplitObject)


def _merge_if_split(node: Any) -> Any:
    if not _is_split(node):
        return node
    nnx = sys.modules["flax.nnx"]
    return nnx.merge(node.definition, nnx.State(node.state))


def tree_path(keys: Sequence[Any]) -> TreePath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
