"""Puts the arrays of a checkpoint in the places of a model's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxprof.errors import RequestError, first_few
from jaxprof.results.profile import format_shape
from jaxprof.sources.checkpoints import split_path
from jaxprof.sources.trees import TreePath, describe, is_float, is_random_key
from jaxprof.sources.weights import PARAMETERS, Weight, Weights


def restore(
    weights: Weights, arrays: Mapping[TreePath, Any], origin: str
) -> tuple[Weights, list[Weight]]:
    """Every parameter must be there. Also returns the state that is not, and so stays as it is."""
    if not any(weight.collection == PARAMETERS for weight in weights.items):
        raise RequestError(
            f"The model has no parameters for {origin} to replace.",
            "A function must take them as an argument named `params`, and not close over them.",
        )
    found: dict[tuple[str, TreePath], Any] = {}
    for collection in {weight.collection for weight in weights.items} - {"rngs"}:
        paths = [split_path(w.path) for w in weights.items if w.collection == collection]
        prefix = _prefix(collection, paths, arrays, origin)
        found |= {(collection, p): arrays[prefix + p] for p in paths if prefix + p in arrays}

    items, missing = [], []
    for weight in weights.items:
        key = (weight.collection, split_path(weight.path))
        if key in found and not is_random_key(weight.like):
            _check_shape(weight, found[key], origin)
            like = describe(weight.like, found[key].dtype) if is_float(found[key]) else weight.like
            weight = replace(weight, like=like, load=partial(found.__getitem__, key))
        elif weight.collection != "rngs":
            missing.append(weight)
        items.append(weight)

    if lacking := ["/".join(w.path) for w in missing if w.collection == PARAMETERS]:
        raise RequestError(
            f"{origin} lacks {len(lacking)} of the model's parameters: {first_few(lacking)}.",
            f"It has {first_few(['/'.join(path) for path in arrays])}. "
            "Check that it was saved from this model, built with the same --arg values.",
        )
    return replace(weights, items=items, origin=origin), missing


def _prefix(
    collection: str, paths: Sequence[TreePath], arrays: Mapping[TreePath, Any], origin: str
) -> TreePath:
    """Where a collection sits in a checkpoint that may hold a whole training state."""
    wanted = set(paths)
    candidates = {
        path[:cut] for path in arrays for cut in range(len(path) + 1) if path[cut:] in wanted
    }

    def merit(prefix: TreePath) -> tuple[int, bool, bool, int]:
        is_optimiser = any(part.startswith("opt") for part in prefix)
        matches = sum(prefix + path in arrays for path in paths)
        return matches, not is_optimiser, set(prefix) == {collection}, -len(prefix)

    merits = {prefix: merit(prefix) for prefix in candidates}
    highest = max(merits.values(), default=None)
    best = sorted(prefix for prefix in merits if merits[prefix] == highest)
    if len(best) > 1 and highest and highest[0] == len(paths):
        raise RequestError(
            f"{origin} holds several sets of '{collection}' that fit the model: "
            f"{first_few(['/'.join(prefix) for prefix in best])}.",
            "Save the set that you want to profile by itself.",
        )
    return best[0] if best else ()


def _check_shape(weight: Weight, array: Any, origin: str) -> None:
    if tuple(array.shape) != weight.like.shape:
        raise RequestError(
            f"'{'/'.join(weight.path)}' is {format_shape(array.shape)} in {origin}, "
            f"but the model needs {format_shape(weight.like.shape)}.",
            "Give the --input shape and the --arg values that the model was trained with.",
        )
