"""The request for each of a file's models, by the name of its signature."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from jaxprof.errors import RequestError
from jaxprof.options.groups import EdgeOptions, MeasuringOptions, ModelOptions
from jaxprof.request import Request, make_request, parse_request

DEFAULT_SIGNATURE = "serving_default"
_NAMED = re.compile(r"(\w+)=(.+)", re.DOTALL)
# In Python, a dict for any other option has a value for each signature.
_TAKE_DICTS = ("args", "call_args", "weights", "sweep")
_Group = TypeVar("_Group", ModelOptions, EdgeOptions)


def from_command_line(
    texts: Sequence[str], model_options: ModelOptions, edge: EdgeOptions
) -> dict[str, Request]:
    """A model may be `NAME=MODEL`, and the value of an option that is repeated `NAME=VALUE`."""
    targets = _by_signature(texts)
    return {
        name: make_request(
            target,
            model_options=_for_signature(model_options, name, targets),
            measuring=MeasuringOptions(device=["tflite"]),
            edge=_for_signature(edge, name, targets),
        )
        for name, target in targets.items()
    }


def from_python(
    model: Any, inputs: Sequence[Any], options: Mapping[str, Any]
) -> dict[str, Request]:
    """Takes what `jaxprof.convert` does."""
    if isinstance(model, list) and all(isinstance(each, str) for each in model):
        targets = _by_signature(model)
    else:
        targets = dict(model) if isinstance(model, dict) else {DEFAULT_SIGNATURE: model}
    if not targets or not all(isinstance(name, str) and name for name in targets):
        fix = 'Give a model, or a dict such as {"prefill": (prefill, tokens), "decode": ...}.'
        raise RequestError("Each model needs a name for its signature.", fix)
    separate = {k: x for k, x in options.items() if _is_by_signature(k, x, targets)}
    for option, values in separate.items():
        if unknown := [name for name in values if name not in targets]:
            cause = f"{option} has a value for {unknown[0]!r}, which is not one of the signatures."
            raise RequestError(cause, f"The signatures are: {', '.join(targets)}.")
    shared = {option: x for option, x in options.items() if option not in separate}
    requests = {}
    for name, target in targets.items():
        own = {option: values[name] for option, values in separate.items() if name in values}
        called, *arrays = target if isinstance(target, tuple) else (target, *inputs)
        requests[name] = parse_request(called, *arrays, device="tflite", **shared, **own)
    return requests


def _is_by_signature(option: str, value: Any, targets: Mapping[str, Any]) -> bool:
    """A dict of examples may instead have an array for each input."""
    if not isinstance(value, dict) or option in _TAKE_DICTS:
        return False
    return option not in ("data", "calibration") or not targets.keys().isdisjoint(value)


def _by_signature(texts: Sequence[str]) -> dict[str, Any]:
    targets: dict[str, Any] = {}
    for text in texts:
        if named := _NAMED.fullmatch(text):
            name, text = named.groups()
        else:
            name = DEFAULT_SIGNATURE if len(texts) == 1 else text.rpartition(":")[2]
        if name in targets:
            raise RequestError(
                f"{targets[name]} and {text} would both be the signature '{name}'.",
                f"Name each, as in first={targets[name]} second={text}.",
            )
        targets[name] = text
    return targets


def _for_signature(group: _Group, name: str, names: Collection[str]) -> _Group:
    """The options without the values that are for other signatures."""

    def own(values: Sequence[Any]) -> tuple[Any, ...]:
        kept = []
        for value in values:
            named = _NAMED.fullmatch(value) if isinstance(value, str) else None
            if not named or named[1] not in names:
                kept.append(value)
            elif named[1] == name:
                kept.append(named[2])
        return tuple(kept)

    given = {field.name: getattr(group, field.name) for field in fields(group)}
    lists: dict[str, Any] = {key: own(x) for key, x in given.items() if isinstance(x, tuple | list)}
    return replace(group, **lists)
