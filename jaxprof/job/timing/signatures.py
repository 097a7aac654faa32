"""What JAX's cache sees of a call's arguments, and how two calls differ in that."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxprof.job.hooks.user_calls import UserCall
from jaxprof.job.tables.captured import reaches_large_arrays
from jaxprof.results import secrets
from jaxprof.results.job import DTYPE, SHAPE, SHARDING, STATIC, STRUCTURE, ArgumentChange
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
class _StandIn:
    """Stands for a static value that holds arrays, which the job must be able to free."""

    kind: str
    identity: int

    def __repr__(self) -> str:
        return f"a {self.kind}"


class _Node(NamedTuple):
    """A container in a tree of arguments."""

    kind: str
    keys: tuple[str, ...]
    settings: Any  # what the container itself holds that is static


class _Call(NamedTuple):
    positional: int  # how many of the arguments are
    names: tuple[str, ...]


_Part = _Array | _Static | _Node | _Call
Signature = dict[str, _Part]  # by each part's path


def signature_of(call: UserCall) -> Signature:
    parameters = parameters_of(call.function).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{at}]" for at in range(len(names), len(call.args))]
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    statics = {names[x] if isinstance(x, int) and x < len(names) else x for x in call.statics or ()}
    signature: Signature = {"the call": _Call(len(call.args), tuple(given))}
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
        return _StandIn(type(value).__name__, hash(value))
    except Exception:  # `__hash__` is the user's own code.
        return _StandIn(type(value).__name__, id(value))


def _placement(array: Any) -> str:
    if not getattr(array, "committed", False):
        return "uncommitted"
    sharding = array.sharding
    if isinstance(sharding, jax.NamedSharding):
        axes = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
        return f"P({', '.join(map(repr, sharding.spec))}) on {axes}"
    return ", ".join(sorted(f"{each.platform}:{each.id}" for each in sharding.device_set))


def changes_between(old: Signature, new: Signature) -> list[ArgumentChange]:
    found = []
    for path in (path for path in new if path in old):
        before, after = old[path], new[path]
        if isinstance(before, _Array) and isinstance(after, _Array):
            pairs = zip((SHAPE, DTYPE, SHARDING), before, after, strict=True)
            found += [ArgumentChange(path, what, a, b) for what, a, b in pairs if a != b]
        elif isinstance(before, _Static) and isinstance(after, _Static):
            found += _static_changes(path, before.value, after.value)
        elif isinstance(before, _Node) and isinstance(after, _Node) and _are_alike(before, after):
            found += _static_changes(path, before.settings, after.settings)
        elif not (isinstance(before, _Call) and before == after):
            texts = _describe_structure(before, after), _describe_structure(after, before)
            found.append(ArgumentChange(path, STRUCTURE, *texts))
    return found


def _are_alike(one: _Node, other: _Node) -> bool:
    return one.kind == other.kind and one.keys == other.keys


def _describe_structure(part: _Part, other: _Part) -> str:
    """Names the first few keys that `part` has and `other` lacks."""
    if isinstance(part, _Array):
        return "an array"
    if isinstance(part, _Static):
        return _shorten(repr(part.value))
    if isinstance(part, _Call):
        return f"{part.positional} positional of {len(part.names)} arguments"
    if part.kind == "NoneType":
        return "None"
    text = f"{part.kind} of {len(part.keys)}"
    if isinstance(other, _Node) and (own := [key for key in part.keys if key not in other.keys]):
        text += f" with {', '.join(own[:3])}"
    return text


def _static_changes(path: str, old: Any, new: Any, depth: int = 0) -> Iterator[ArgumentChange]:
    """Compares two static values, down to the attributes that differ."""
    if _is_equal(old, new):
        return
    before, after = _attributes(old), _attributes(new)
    if depth < _DEEPEST and before and type(old) is type(new) and before.keys() == after.keys():
        inner: list[ArgumentChange] = []
        for key in before:
            inner_path = f"{path}.{key}" if isinstance(key, str) else path
            inner += _static_changes(inner_path, before[key], after[key], depth + 1)
        if inner:
            yield from inner
            return
    texts = _text(old), _text(new)
    after_text = "a new object" if texts[0] == texts[1] else _shorten(texts[1])
    yield ArgumentChange(path, STATIC, _shorten(texts[0]), after_text)


def _is_equal(old: Any, new: Any) -> bool:
    try:
        return old is new or (type(old) is type(new) and bool(old == new))
    except Exception:  # `__eq__` is the user's own code.
        return False


def _attributes(value: Any) -> Mapping[str | int, Any]:
    """A static value's parts, by name or by position. Only a name is shown in a path."""
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, _StandIn)):
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    if not isinstance(value, (tuple, list)) or all(type(x) in (int, float) for x in value):
        return {}
    if all(type(x) is tuple and len(x) == 2 and isinstance(x[0], str) for x in value):
        return dict(value)
    parts: dict[str | int, Any] = {}
    parts.update(enumerate(value))
    if len(value) >= 2:
        names, values = value[-2], value[-1]  # as a module lists its static attributes
        is_listing = type(names) is type(values) is tuple and len(names) == len(values)
        if is_listing and names and all(isinstance(name, str) for name in names):
            del parts[len(value) - 1]
            parts.update(zip(names, values, strict=True))
    return parts


def _text(value: Any) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return f"the function {value.__name__}"
    return f"a {type(value).__name__}" if " at 0x" in repr(value) else repr(value)


def _shorten(text: str) -> str:
    """The text is masked first, since shortening could cut off the name that marks a secret."""
    text = secrets.mask_text(text[:_LONGEST_SEARCHED], secrets.secrets_in_environment())
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[: half - 2]} ... {text[3 - half :]}"
