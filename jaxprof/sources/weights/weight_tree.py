"""A model's weights, described at once and loaded only when they are needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax

from jaxprof.sources.pytrees import Skeleton, TreePath, is_float, shape_dtype_of, split_arrays
from jaxprof.sources.random_arrays import neutral_state, random_parameter

PARAMETERS = "params"


@dataclass(frozen=True)
class Weight:
    collection: str  # "params", or a kind of state such as "batch_stats"
    path: TreePath
    like: jax.ShapeDtypeStruct
    load: Callable[[], Any]


@dataclass(frozen=True)
class Weights:
    """A tree of collections such as `{"params": ..., "batch_stats": ...}`."""

    items: list[Weight]
    skeleton: Skeleton
    slots: list[int]  # which item goes in each place of the tree; a tied array is in several
    origin: str  # "model", "random", "none", or the file that the weights came from

    @classmethod
    def of(cls, collections: Mapping[str, Any], *, outputs_first: bool = False) -> Self:
        return cls.of_arrays(*split_arrays(collections), outputs_first=outputs_first)

    @classmethod
    def of_arrays(
        cls, skeleton: Skeleton, arrays: Sequence[Any], *, outputs_first: bool = False
    ) -> Self:
        """Takes the arrays that a model has. A model from `eval_shape` has only their shapes."""

        def load(index: int) -> Any:
            if not isinstance(arrays[index], jax.ShapeDtypeStruct):
                return arrays[index]
            path = without_box(skeleton.paths[index])
            if path[0] == PARAMETERS and is_float(arrays[index]):
                return random_parameter(path[-1], arrays[index].shape, index, outputs_first)
            return neutral_state(path[-1], arrays[index])

        loaders = [partial(load, index) for index in range(len(arrays))]
        origin = "random" if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays) else "model"
        return cls.from_leaves(
            skeleton, arrays, [shape_dtype_of(x) for x in arrays], loaders, origin
        )

    @classmethod
    def from_leaves(
        cls,
        skeleton: Skeleton,
        identities: Sequence[object],
        shapes: Sequence[jax.ShapeDtypeStruct],
        loaders: Sequence[Callable[[], Any]],
        origin: str,
    ) -> Self:
        items: list[Weight] = []
        slots: list[int] = []
        slot_of: dict[tuple[str, int], int] = {}
        for path, leaf, like, load in zip(skeleton.paths, identities, shapes, loaders, strict=True):
            # State is never tied: two counters may start as one array and then part ways.
            key = (path[0], id(leaf) if path[0] == PARAMETERS else len(slots))
            if key not in slot_of:
                slot_of[key] = len(items)
                items.append(Weight(path[0], without_box(path[1:]), like, load))
            slots.append(slot_of[key])
        return cls(items, skeleton, slots, origin if items else "none")

    def tree(self, arrays: Sequence[Any]) -> Any:
        return self.skeleton.fill([arrays[slot] for slot in self.slots])

    def with_dtype(self, dtype: str) -> Self:
        items = [
            replace(item, like=shape_dtype_of(item.like, dtype)) if is_float(item.like) else item
            for item in self.items
        ]
        return replace(self, items=items)


def without_box(path: TreePath) -> TreePath:
    """Drops the step that an `nnx.Variable` or an `nn.Partitioned` adds to a path."""
    return path[:-1] if len(path) > 1 and path[-1] in ("value", "raw_value", "_raw_value") else path


def as_collections(variables: Any) -> Mapping[str, Any]:
    """Accepts either `{"params": ...}` or the bare parameters."""
    has_collections = isinstance(variables, Mapping) and PARAMETERS in variables
    return variables if has_collections else {PARAMETERS: variables}


def changed_arrays(before: Sequence[Any], state: Any) -> list[Any]:
    """The state that a call updated. Returning unchanged state too would time a copy."""
    unchanged = set(map(id, before))
    return [array for array in split_arrays(state)[1] if id(array) not in unchanged]
