"""Checks the values of options, and gives each one form, however it was written."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from jaxprof.analysis.usage import check_watts
from jaxprof.errors import RequestError
from jaxprof.results.user_input import parse_amount, parse_seconds
from jaxprof.sources import notation

_Value = TypeVar("_Value")
_MOST_PROCESSES = 100
# A system's timer wakes a process about 100 µs late, so it could keep no higher rate.
_HIGHEST_RATE = 5000
_LONGEST_DURATION_H = 168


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


def sweep_pairs(words: Iterable[str]) -> dict[str, str]:
    """A name that is given twice has the values of both."""
    found: dict[str, str] = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        found[name] = f"{found[name]},{text}" if name in found else text
    return found


def swept_values(given: Any) -> dict[str, tuple[Any, ...]]:
    """Each name takes a list of values, one value, or text as --sweep takes it."""
    if not isinstance(given, Mapping):
        cause = f"sweep cannot be a {type(given).__name__}."
        raise RequestError(cause, 'Give names with their values, as in {"width": [16, 32, 64]}.')
    return {name: _values_of(name, each) for name, each in given.items()}


def _values_of(name: Any, given: Any) -> tuple[Any, ...]:
    if not (isinstance(name, str) and name.isidentifier()):
        raise RequestError(
            f"--sweep needs the name of an argument, and '{name}' is not a valid name.",
            "Write it as in --sweep width=16,32,64.",
        )
    if isinstance(given, str):
        given = notation.parse_swept_values(name, given)
    elif hasattr(given, "tolist") and not isinstance(given, type):  # as from np.arange
        given = given.tolist()
    is_several = isinstance(given, Iterable) and not isinstance(given, Mapping)
    # One value over the limit is enough for the sweep to be refused.
    listed = list(islice(given, notation.MOST_CASES + 1)) if is_several else [given]
    if not listed:
        raise RequestError(f"--sweep {name} has no values.", "Give one or more.")
    distinct: dict[str, Any] = {}
    for value in listed:
        text = notation.write_setting(value)
        if (earlier := distinct.setdefault(text, value)) is not value and (
            hasattr(value, "shape") or earlier != value
        ):
            raise RequestError(
                f"Two values of {name} would both be shown as {text}.",
                "Sweep a number or a word, and choose the object by that in a factory.",
            )
    return tuple(distinct.values())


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


def rate(given: Any) -> float:
    wanted = f"calls a second, above 0 and up to {_HIGHEST_RATE:,}, as in 30"
    found = parse_amount(given, {"": 1, "hz": 1, "fps": 1, "/s": 1}, "--rate", wanted)
    if not found or found > _HIGHEST_RATE:
        fix = f"Give {wanted}. Without --rate, --duration runs calls back to back."
        raise RequestError(f"--rate cannot be '{given}'.", fix)
    return found


def duration(given: Any) -> float:
    seconds = round(parse_seconds(given, "--duration") or 0, 3)
    if not 0 < seconds <= _LONGEST_DURATION_H * 3600:
        fix = f"Give a time of up to {_LONGEST_DURATION_H}h, as in 90s or 10m."
        raise RequestError(f"--duration cannot be '{given}'.", fix)
    return seconds


def text_values(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in given.items()}


def sbatch_pairs(words: Iterable[str]) -> dict[str, str]:
    """An option of sbatch such as `exclusive` has no value."""
    return {name: value for name, _, value in (word.partition("=") for word in words)}


def sbatch_values(given: Mapping[str, Any]) -> dict[str, str]:
    return {name: "" if value is True else str(value) for name, value in given.items()}


def function_or_name(given: Any) -> Any:
    if not (callable(given) or (isinstance(given, str) and given.rpartition(":")[0])):
        raise RequestError(
            f"--preprocess cannot be {given!r:.60}.",
            "Give a file and a function in it, as in --preprocess prepare.py:preprocess.",
        )
    return given


def function_name(given: Any) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


def file_names(given: Iterable[Any]) -> str:
    """Lists files and arrays in words."""
    return ", ".join(str(x) if isinstance(x, (str, os.PathLike)) else "array" for x in given)
