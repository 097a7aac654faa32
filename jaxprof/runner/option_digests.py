"""Salted digests of a request's options, by which `--resume` checks them without their text."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from typing import Any

from jaxprof.options.declaring import options_of
from jaxprof.options.groups import GROUPS
from jaxprof.request import Request
from jaxprof.sources.notation import write_setting

MAY_CHANGE = {
    name
    for group in GROUPS
    for name, option in options_of(group).items()
    if option.may_change_on_resume
}
# Each guess at a password costs so many hashes.
_ITERATIONS = 10_000


def option_digests(request: Request, salt: str) -> dict[str, str] | None:
    """None if the weights are a live tree, or if an input is no plain array."""
    model = request.model
    has_live_weights = model.weights is not None and not model.weights_are_a_path
    if has_live_weights or not all(map(_is_array, model.inputs)):
        return None
    options = {
        **{
            name: value for name, value in request.saved_options().items() if name not in MAY_CHANGE
        },
        "model": str(model.target),
        "inputs": [*model.inputs, *model.input_texts],
        "weights": model.weights_are_a_path,  # Which they are, their files tell.
        "calibration": list(request.edge.calibration),
    }
    if request.edge.data:
        options["data"] = list(request.edge.data)
    if model.sweep:
        options["sweep"] = {name: list(map(write_setting, x)) for name, x in model.sweep.items()}
    try:
        return {name: _digest(value, salt) for name, value in options.items()}
    except (TypeError, RuntimeError):  # An array is a random key, or has been deleted.
        return None


def _digest(value: Any, salt: str) -> str:
    whole = hashlib.sha256()
    for part in _parts_of(value):
        whole.update(part)
    return hashlib.pbkdf2_hmac("sha256", whole.digest(), salt.encode(), _ITERATIONS).hex()


def _parts_of(value: Any) -> Iterator[bytes]:
    """The `repr` of a large array leaves out its middle, and that of a set has no fixed order."""
    if _is_array(value):
        yield f"{value.shape} {value.dtype}".encode()
        if hasattr(value, "tobytes"):
            yield value.tobytes()
    elif isinstance(value, (Mapping, Set, list, tuple)):
        yield f"{type(value).__name__} of {len(value)}".encode()
        if isinstance(value, Mapping):
            value = sorted(value.items(), key=lambda item: repr(item[0]))
        for item in sorted(value, key=repr) if isinstance(value, Set) else value:
            yield from _parts_of(item)
    else:
        yield ascii(value).encode() + b"\0"


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)
