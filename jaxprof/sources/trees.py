"""Separates the arrays in a pytree from the static things around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TreePath = tuple[str, ...]


def is_array(leaf: object) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct))


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def is_random_key(array: Any) -> bool:
    is_raw_key = array.shape == (2,) and array.dtype == np.uint32
    return is_raw_key or bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def describe(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    """An array's shape and dtype as JAX will see them, which is 32 bits unless told otherwise."""
    dtype = array.dtype if dtype is None else dtype
    canonical = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, canonical)


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays."""

    structure: Any
    static_leaves: dict[int, Any]
    paths: list[TreePath]  # of the arrays

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        static, count = self.static_leaves, self.structure.num_leaves
        return self.structure.unflatten(
            [static[index] if index in static else next(remaining) for index in range(count)]
        )


def split_arrays(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, structure = jax.tree.flatten_with_path(tree)
    static = {index: leaf for index, (_, leaf) in enumerate(leaves) if not is_array(leaf)}
    paths = [tree_path(keys) for keys, leaf in leaves if is_array(leaf)]
    return Skeleton(structure, static, paths), [leaf for _, leaf in leaves if is_array(leaf)]


def tree_path(keys: Sequence[Any]) -> TreePath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
