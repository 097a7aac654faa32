"""What JAX's cache sees of a call's arguments, and how two calls differ in that."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxprof.job.captured import reaches_large_arrays
from jaxprof.job.jit_callers import JitCall
from jaxprof.results import secrets
from jaxprof.results.job import DTYPE, SHAPE, SHARDING, STATIC, STRUCTURE, Change
from jaxprof.results.profile import format_shape
from jaxprof.sources.model import parameters_of

_DEEPEST, _LONGEST_TEXT, _LONGEST_SEARCHED = 8, 60, 10_000


class _Array(NamedTuple):
    shape: str
    dtype: str
    sharding: str


class _Static(NamedTuple):
    value: Any


@dataclasses.dataclass(frozen=True, repr=False)
class _Unheld:
    """Stands for a static value that holds arrays, which the job must be able to free."""

    kind: str
    identity: int

    def __repr__(self) -> str:
        return f"a {self.kind}"


class _Node(NamedTuple):
    kind: str
    keys: tuple[str, ...]
    settings: Any  # what the container itself holds that is static


Signature = dict[str, _Array | _Static | _Node]


def signature_of(call: JitCall) -> Signature:
    """By each part's path."""
    parameters = parameters_of(call.function).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{at}]" for at in range(len(names), len(call.args))]
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    statics = {names[x] if isinstance(x, int) and x < len(names) else x for x in call.statics or ()}
    signature: Signature = {"the call": _Node(f"{len(call.args)} positional", tuple(given), None)}
    for name, value in given.items():
        if name in statics:
            signature[name] = _Static(_without_arrays(value))
        else:
            signature.update(_parts_of(name, value, traces_numbers=call.statics is not None))
    return signature


def _parts_of(path: str, tree: Any, traces_numbers: bool) -> Iterator[tuple[str, Any]]:
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if node := cast(Any, structure).node_data():
        keys = tuple(jax.tree_util.keystr(key) for key, _ in children)
        yield path, _Node(node[0].__name__, keys, _without_arrays(node[1]))
        for key, (_, child) in zip(keys, children, strict=True):
            yield from _parts_of(path + key, child, traces_numbers)
    elif isinstance(tree, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)) or (
        traces_numbers and isinstance(tree, (int, float, complex))
    ):
        kind = jax.typeof(tree)
        dtype = f"weak {kind.dtype}" if getattr(kind, "weak_type", False) else str(kind.dtype)
        yield path, _Array(format_shape(kind.shape), dtype, _placement(tree))
    else:
        yield path, _Static(_without_arrays(tree))


def _without_arrays(value: Any) -> Any:
    if not reaches_large_arrays([value]):
        return value
    try:
        return _Unheld(type(value).__name__, hash(value))
    except Exception:  # It is the user's own method.
        return _Unheld(type(value).__name__, id(value))


def _placement(array: Any) -> str:
    if not getattr(array, "committed", False):
        return "uncommitted"
    sharding = array.sharding
    if isinstance(sharding, jax.NamedSharding):
        axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"P({', '.join(map(repr, sharding.spec))}) on {axes}"
    return ", ".join(sorted(f"{each.platform}:{each.id}" for each in sharding.device_set))


def changes(old: Signature, new: Signature) -> list[Change]:
    found = []
    for path in (path for path in new if path in old):
        before, after = old[path], new[path]
        if isinstance(before, _Array) and isinstance(after, _Array):
            pairs = zip((SHAPE, DTYPE, SHARDING), before, after, strict=True)
            found += [Change(path, what, a, b) for what, a, b in pairs if a != b]
        elif isinstance(before, _Static) and isinstance(after, _Static):
            found += _static_changes(path, before.value, after.value)
        elif isinstance(before, _Node) and isinstance(after, _Node) and before[:2] == after[:2]:
            found += _static_changes(path, before.settings, after.settings)
        else:
            found.append(
                Change(path, STRUCTURE, _structure(before, after), _structure(after, before))
            )
    return found


def _structure(part: Any, other: Any) -> str:
    if isinstance(part, _Array):
        return "an array"
    if isinstance(part, _Static):
        return _shown(repr(part.value))
    if part.kind == "NoneType":
        return "None"
    if part.kind.endswith(" positional"):
        return f"{part.kind} of {len(part.keys)} arguments"
    own = [key for key in part.keys if key not in getattr(other, "keys", part.keys)]
    return f"{part.kind} of {len(part.keys)}" + f" with {', '.join(own[:3])}" * bool(own)


def _static_changes(path: str, old: Any, new: Any, depth: int = 0) -> Iterator[Change]:
    """It goes down to the attribute that differs."""
    if _is_equal(old, new):
        return
    before, after = _attributes(old), _attributes(new)
    if depth < _DEEPEST and before and type(old) is type(new) and before.keys() == after.keys():
        inner = [
            change
            for name in before
            for change in _static_changes(
                path + name * (name[0] == "."), before[name], after[name], depth + 1
            )
        ]
        if inner:
            yield from inner
            return
    texts = _text(old), _text(new)
    after_text = "a new object" if texts[0] == texts[1] else _shown(texts[1])
    yield Change(path, STATIC, _shown(texts[0]), after_text)


def _is_equal(old: Any, new: Any) -> bool:
    try:
        return old is new or (type(old) is type(new) and bool(old == new))
    except Exception:  # It is the user's own comparison.
        return False


def _attributes(value: Any) -> Mapping[str, Any]:
    """Each key is what it adds to a path. A bare number adds nothing."""
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, _Unheld)):
        return {f".{x.name}": getattr(value, x.name, None) for x in dataclasses.fields(value)}
    if not isinstance(value, (tuple, list)) or all(type(x) in (int, float) for x in value):
        return {}
    if all(type(x) is tuple and len(x) == 2 and isinstance(x[0], str) for x in value):
        return {f".{name}": each for name, each in value}
    parts = {str(at): each for at, each in enumerate(value)}
    names, values = ((), (), *value)[-2:]  # as a module lists its static attributes
    is_listing = type(names) is type(values) is tuple and len(names) == len(values)
    if is_listing and names and all(isinstance(name, str) for name in names):
        del parts[str(len(value) - 1)]
        parts |= {f".{name}": each for name, each in zip(names, values, strict=True)}
    return parts


def _text(value: Any) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return f"the function {value.__name__}"
    return f"a {type(value).__name__}" if " at 0x" in repr(value) else repr(value)


def _shown(text: str) -> str:
    """It is masked first, since shortening could cut off the name that marks a secret."""
    text = secrets.mask_text(text[:_LONGEST_SEARCHED], secrets.secrets_in_environment())
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[: half - 2]} ... {text[3 - half :]}"
