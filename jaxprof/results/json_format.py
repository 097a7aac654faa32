"""`profile.json`: a `Profile`'s fields as they are, after a format version."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.results.profile import Profile

FORMAT_VERSION = 1

_WHAT_TO_GIVE = "Give a run's ID or folder, or a file that --format json wrote."


def to_json(profile: Profile) -> str:
    document = {"format_version": FORMAT_VERSION, **vars(profile)}
    return json.dumps(document, default=vars, allow_nan=False) + "\n"


def read_json(file: Path) -> Profile:
    try:
        # As bytes, so that a byte-order mark, or the UTF-16 of a PowerShell redirect, is detected.
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.", _WHAT_TO_GIVE) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{file} is not whole JSON: {error}.", _WHAT_TO_GIVE) from error

    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise RequestError(f"{file} is not a jaxprof run.", _WHAT_TO_GIVE)
    if version > FORMAT_VERSION:
        raise RequestError(
            f"{file} has format version {version}, and this jaxprof reads up to {FORMAT_VERSION}.",
            "Upgrade jaxprof to open it.",
        )
    try:
        profile: Profile = _decoder(Profile)(document)
    except ValueError as error:
        raise RequestError(f"{file} is damaged: {error}.", "Measure the model again.") from error
    return profile


@cache
def _decoder(expected: Any) -> Callable[[Any], Any]:
    """A function that checks a JSON value against an annotation, and builds the dataclasses."""
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if origin is types.UnionType or origin is typing.Union:
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _decoder(arguments[0])
        return lambda value: [item(entry) for entry in _checked(value, list)]
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value: {key: item(entry) for key, entry in _checked(value, dict).items()}
    if isinstance(expected, type) and dataclasses.is_dataclass(expected):
        return _dataclass_decoder(expected)
    if expected in (int, float):
        return lambda value: _number(value, expected)
    return lambda value: _checked(value, expected)


def _dataclass_decoder(record_type: type) -> Callable[[Any], Any]:
    fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(record_type).items()}

    def decode(value: Any) -> Any:
        decoded = {}
        for name, entry in _checked(value, dict).items():
            try:
                if name in fields:
                    decoded[name] = fields[name](entry)
            except ValueError as error:
                raise ValueError(f"in '{name}', {error}") from None
        try:
            return record_type(**decoded)
        except TypeError:
            raise ValueError(f"a {record_type.__name__.lower()} lacks a field it needs") from None

    return decode


def _number(value: Any, expected: type) -> Any:
    # Every number in a run is a count or a duration.
    if type(value) not in (int, expected) or not 0 <= value < 1e30:
        raise ValueError(f"{value!r:.40} is not a count or a time")
    return expected(value)


def _checked(value: Any, expected: type) -> Any:
    if not isinstance(value, expected):
        raise ValueError(f"{value!r:.40} is not a {expected.__name__}")
    return value
