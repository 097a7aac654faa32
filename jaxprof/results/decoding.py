"""Builds dataclasses from JSON that may be damaged, checking it against their annotations."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from jaxprof.results.deployment import Celsius

_Record = TypeVar("_Record")


def decode(expected: type[_Record], value: Any) -> _Record:
    """Raises ValueError, with the place of the first fault."""
    record: _Record = _decoder(typing.cast(Any, expected))(value)
    return record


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
    if expected is Celsius:
        return lambda value: _number(value, float, least=-273)
    if expected in (int, float):
        return lambda value: _number(value, expected)
    return lambda value: _checked(value, expected)


def _dataclass_decoder(record_type: type) -> Callable[[Any], Any]:
    fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(record_type).items()}

    def decode_record(value: Any) -> Any:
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

    return decode_record


def _number(value: Any, expected: type, least: int = 0) -> Any:
    if type(value) not in (int, expected) or not least <= value < 1e30:
        raise ValueError(f"{value!r:.40} is not a count or a time")
    return expected(value)


def _checked(value: Any, expected: type) -> Any:
    if not isinstance(value, expected):
        raise ValueError(f"{value!r:.40} is not a {expected.__name__}")
    return value
