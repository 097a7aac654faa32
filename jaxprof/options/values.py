"""Checks the values of options, and gives each one form, however it was written."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from jaxprof.analysis.usage import check_watts
from jaxprof.errors import RequestError
from jaxprof.sources import notation

_Value = TypeVar("_Value")
_MOST_PROCESSES = 100


def several(given: Any) -> tuple[Any, ...]:
    """Takes one value or a list of them."""
    return tuple(given) if isinstance(given, (list, tuple, range)) else (given,)


def texts(given: Any) -> tuple[str, ...]:
    return tuple(map(str, several(given)))


def axis(parse: Callable[[str], _Value]) -> Callable[[Any], tuple[_Value, ...]]:
    """An axis takes a value or a list of them, and a text may hold several with commas."""
    return lambda given: tuple(dict.fromkeys(map(parse, notation.parse_list(given))))


def sizes(given: Any) -> tuple[notation.Size, ...]:
    # A tuple is a height and a width, as everywhere else in Python.
    return axis(notation.parse_size)([given] if isinstance(given, tuple) else given)


def devices(given: Any) -> tuple[str, ...]:
    """Takes what --device does, and members of `jax.devices()`."""
    if not (chosen := several(given)):
        raise RequestError("No device was given.", f"Choose {notation.DEVICES}.")
    return tuple(map(_device_text, chosen))


def _device_text(device: Any) -> str:
    jax = sys.modules.get("jax")
    if jax and isinstance(device, jax.Device):
        return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"
    return str(device)


def at_least(least: int, flag: str) -> Callable[[Any], int]:
    def parse(given: Any) -> int:
        if not isinstance(given, int) or given < least:
            raise RequestError(f"{flag} cannot be {given!r}.", f"Give {least} or more.")
        return given

    return parse


def processes(given: Any) -> int:
    if not isinstance(given, int) or not 1 <= given <= _MOST_PROCESSES:
        fix = f"Give a number from 1 to {_MOST_PROCESSES}."
        raise RequestError(f"--repeat cannot be {given!r}.", fix)
    return given


def watts(given: float) -> float:
    check_watts(given)
    return given


def text_values(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in given.items()}


def sbatch_pairs(words: Iterable[str]) -> dict[str, str]:
    """An option of sbatch such as `exclusive` has no value."""
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def sbatch_values(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: "" if value is True else str(value) for name, value in given.items()}


def file_names(given: Iterable[Any]) -> str:
    """Lists files and arrays in words."""
    return ", ".join(str(x) if isinstance(x, (str, os.PathLike)) else "array" for x in given)
