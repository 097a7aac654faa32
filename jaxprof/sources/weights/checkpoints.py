"""Reads a checkpoint into arrays by path, and restores a model's weights from the arrays."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprof.errors import JaxprofError, RequestError, first_few, first_line
from jaxprof.results.profile import format_shape
from jaxprof.sources.locations import WEIGHT_FORMATS, orbax_folder
from jaxprof.sources.pytrees import TreePath, is_float, is_random_key, shape_dtype_of, tree_path
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weight, Weights, without_box


def read_checkpoint(path: Path) -> dict[TreePath, Any]:
    if not path.exists():
        raise RequestError(f"There are no weights at {path}.", WEIGHT_FORMATS)
    read = _read_orbax if path.is_dir() else _READERS.get(path.suffix.lower())
    if read is None:
        raise RequestError(f"{path} is not in a format that jaxprof knows.", WEIGHT_FORMATS)
    try:
        arrays = flatten_weights(read(path))
    except (JaxprofError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise RequestError(
            f"Cannot read the weights in {path}: {first_line(error)}",
            f"It may be damaged or incomplete. {WEIGHT_FORMATS}",
        ) from error
    if not arrays:
        raise RequestError(f"{path} holds no arrays.", WEIGHT_FORMATS)
    return arrays


def flatten_weights(tree: Any) -> dict[TreePath, Any]:
    """Arrays by path, whether the keys are nested, or joined by slashes or dots."""
    return {
        without_box(split_path(tree_path(keys))): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, (np.ndarray, np.generic, jax.Array))
    }


def split_path(path: TreePath) -> TreePath:
    return tuple(part for key in path for part in re.split(r"[/.]", key) if part)


def nest(arrays: Mapping[TreePath, Any]) -> Any:
    """The tree that a plain function takes: dictionaries, and lists where keys count from 0."""
    if () in arrays:
        return arrays[()]
    groups: dict[str, dict[TreePath, Any]] = {}
    for (head, *rest), array in arrays.items():
        groups.setdefault(head, {})[tuple(rest)] = array
    if set(groups) == set(map(str, range(len(groups)))):
        return [nest(groups[str(index)]) for index in range(len(groups))]
    return {key: nest(group) for key, group in groups.items()}


def _read_npz(path: Path) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        try:
            arrays = dict(archive)
        except ValueError as error:
            raise RequestError(
                f"{path} holds pickled objects, which could run code when they are read.",
                "Save plain arrays: np.savez(path, **flax.traverse_util.flatten_dict(v, sep='/')).",
            ) from error
    # NumPy saves bfloat16 as two raw bytes.
    return {key: x.view(jnp.bfloat16) if x.dtype == "V2" else x for key, x in arrays.items()}


def _read_msgpack(path: Path) -> Any:
    from flax import serialization

    return serialization.msgpack_restore(path.read_bytes())


def _read_safetensors(path: Path) -> Any:
    from safetensors.numpy import load_file

    return load_file(path)


def _read_orbax(path: Path) -> Any:
    import orbax.checkpoint as ocp

    folder = orbax_folder(path.resolve())
    with ExitStack() as stack:
        # Orbax warns that an item lacks its step's metadata, which is as it should be.
        log = logging.getLogger("absl")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        checkpointer = stack.enter_context(ocp.PyTreeCheckpointer())
        metadata = checkpointer.metadata(folder).item_metadata.tree
        # As NumPy arrays, since the devices that saved them may not be here.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        return checkpointer.restore(folder, restore_args=as_numpy)


_READERS: dict[str, Callable[[Path], Any]] = {
    ".msgpack": _read_msgpack,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
}


def restore(
    weights: Weights, arrays: Mapping[TreePath, Any], origin: str
) -> tuple[Weights, list[Weight]]:
    """Returns the weights, and the state that the checkpoint lacks, which stays as it was.

    The checkpoint must have every parameter.
    """
    if not any(weight.collection == PARAMETERS for weight in weights.items):
        raise RequestError(
            f"The model has no parameters for {origin} to replace.",
            "A function must take them as an argument named `params`, and not close over them.",
        )
    found: dict[tuple[str, TreePath], Any] = {}
    for collection in {weight.collection for weight in weights.items} - {"rngs"}:
        paths = [split_path(w.path) for w in weights.items if w.collection == collection]
        prefix = _find_collection(collection, paths, arrays, origin)
        found |= {(collection, p): arrays[prefix + p] for p in paths if prefix + p in arrays}

    items, missing = [], []
    for weight in weights.items:
        key = (weight.collection, split_path(weight.path))
        if key in found and not is_random_key(weight.like):
            _check_shape(weight, found[key], origin)
            like = (
                shape_dtype_of(weight.like, found[key].dtype)
                if is_float(found[key])
                else weight.like
            )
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


def _find_collection(
    collection: str, paths: Sequence[TreePath], arrays: Mapping[TreePath, Any], origin: str
) -> TreePath:
    """The path to a collection, in a checkpoint that may hold a whole training state."""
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
