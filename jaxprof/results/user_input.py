"""Reads values as users type them: amounts with their units, and paths."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from jaxprof.errors import RequestError

_BYTES = {
    **{"": 1, "b": 1},
    **{"k": 10**3, "kb": 10**3, "kib": 2**10},
    **{"m": 10**6, "mb": 10**6, "mib": 2**20},
    **{"g": 10**9, "gb": 10**9, "gib": 2**30},
    **{"t": 10**12, "tb": 10**12, "tib": 2**40},
}
_IN_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_IN_MILLISECONDS = {
    "s": 1000,
    "ms": 1,
    "us": 0.001,
    "µs": 0.001,
    "\N{GREEK SMALL LETTER MU}s": 0.001,
}


def parse_amount(text: object, units: Mapping[str, float], flag: str, wanted: str) -> float | None:
    """A number may come without a unit if "" is one of `units`."""
    if text is None:
        return None
    number = r"(?:\d{1,15}(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?"
    found = re.fullmatch(rf"\+?({number}) ?(\D*)", str(text).strip().lower())
    if not found or found[2] not in units:
        raise RequestError(f"{flag} cannot be '{text}'.", f"Give {wanted}.")
    return float(found[1]) * units[found[2]]


def parse_percentage(text: object, flag: str) -> float | None:
    """As a fraction."""
    return parse_amount(text, {"%": 0.01}, flag, "a percentage, as in 5%")


def parse_byte_size(text: object, flag: str) -> int | None:
    size = parse_amount(text, _BYTES, flag, "a size, as in 500MB or 16GiB")
    return None if size is None else round(size)


def parse_budget(text: object) -> float | None:
    """In milliseconds."""
    return parse_amount(text, _IN_MILLISECONDS, "--budget", "a time and its unit, as in 30ms")


def parse_seconds(given: object, flag: str) -> float | None:
    seconds = parse_amount(given, _IN_SECONDS, flag, "a time, as in 90s or 5m")
    if seconds == 0:
        raise RequestError(f"{flag} cannot be 0.", "Give a time, as in 90s or 5m.")
    return seconds


def expand_user(path: str | os.PathLike[str]) -> Path:
    """pathlib would raise for an unknown `~user`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: str | os.PathLike[str]) -> bool:
    """pathlib would raise for too long a name."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Splits at the separators that are outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", text, re.DOTALL):
        if token == separator and depth <= 0:
            items.append("")
            continue
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        items[-1] += token
    return [item.strip() for item in items]
