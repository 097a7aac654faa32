"""Builds dataclasses from JSON that may be damaged, checking it against their annotations."""

from typing import Any, TypeVar

_Record = TypeVar("_Record")
_ABSOLUTE_ZERO_C, _TOO_LARGE = -273, 1e30


def decode(expected: type[_Record], value: Any) -> _Record:
    """Builds a record from JSON that may be damaged, checking it against its annotations.

    Raises ValueError, with the place of the first fault.
    """
    import msgspec

    try:
        record = msgspec.convert(value, expected)
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(error) from None
    if expected is not object:
        _check_figures(record, "the value")
    return record


def _least_value(field_name: str) -> float:
    """Only a temperature, or the value of a warning, can be negative."""
    if field_name == "value":
        return -_TOO_LARGE
    return _ABSOLUTE_ZERO_C if field_name.endswith("_c") else 0


def _check_figures(value: Any, name: str) -> None:
    if type(value) in (int, float):
        if not _least_value(name) <= value < _TOO_LARGE:
            raise ValueError(f"in '{name}', {value!r:.40} is not a count or a time")
    elif type(value) in (list, dict):
        for item in value.values() if type(value) is dict else value:
            _check_figures(item, name)
    elif hasattr(value, "__dataclass_fields__"):
        for field, item in vars(value).items():
            if item is not None:
                _check_figures(item, field)
