"""Shapes, dtypes, sizes and settings, read as people type them."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.user_input import split_outside_brackets

DEVICES = "auto, cpu, gpu, gpu:N, tpu, tflite or ssh://[user@]host[:port]"
FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
_DTYPES = (
    *FLOAT_DTYPES,
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
    "complex64",
)
_DTYPE_WORDS = {"float": "float32", "half": "float16", "double": "float64", "int": "int32"}
_DTYPE_PREFIXES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
# Arguments that set a model's mode, with their value in training.
TRAINING_SWITCHES = {
    **dict.fromkeys(("train", "training", "is_training"), True),
    **dict.fromkeys(("deterministic", "inference", "use_running_average"), False),
}
_QUANTIZATIONS = ("none", "fp16", "dynamic", "int8", "int4")
# What --keep-float calls the inputs and the outputs of an int8 file. Outputs in float keep close
# scores from being rounded to a tie.
INPUT_TENSORS, OUTPUT_TENSORS = "(input)", "(output)"
RANGES = ("min-max", "percentile", "least-error")
MIN_MAX, PERCENTILE, LEAST_ERROR = RANGES
_ACCELERATORS = ("cpu", "gpu")
_QUANTIZATION_WORDS = {"float16": "fp16", "f16": "fp16", "float32": "none", "fp32": "none"}
# Names that people may try to sweep as a model's arguments, and the flags that sweep those things.
OWN_FLAGS = {
    **{name: f"--{name}" for name in ("batch", "size", "dtype", "threads", "quantize")},
    "batch_size": "--batch",
    "data_parallel": "--data-parallel",
}
MOST_CASES = 200
_LARGEST_COUNT = 256

Size = tuple[int, ...]


def parse_dtype(text: str, allowed: Iterable[str] = _DTYPES) -> str:
    name = re.sub(r"^(jnp|np|numpy|jax\.numpy)\.", "", text.strip().lower())
    if short := re.fullmatch(r"(f|fp|bf|i|u)(\d+)", name):
        name = _DTYPE_PREFIXES[short[1]] + short[2]
    name = _DTYPE_WORDS.get(name, name)
    if name not in allowed:
        raise RequestError(
            f"'{text}' is not a dtype that can be used here.",
            f"{did_you_mean(name, allowed)}Choose from: {', '.join(allowed)}.",
        )
    return name


def parse_input(text: str) -> tuple[tuple[int, ...], str]:
    """Reads `1x224x224x3`, `1,224,224,3` or `(1, 224, 224, 3)`, with an optional `:dtype`."""
    shape, colon, dtype = text.partition(":")
    dimensions = _dimensions(shape)
    if dimensions is None:
        raise RequestError(
            f"Cannot read the input '{text}'.",
            "Give whole numbers above zero, as in 1x224x224x3 or 1x128:int32, or a .npy file.",
        )
    return dimensions, parse_dtype(dtype) if colon else "float32"


def _dimensions(text: str) -> tuple[int, ...] | None:
    text = text.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip().removesuffix(",")
        if not text:
            return ()
    parts = re.split(r"\s*[xX×*,]\s*|\s+", text)
    if not all(re.fullmatch(r"[0-9]{1,12}", part) and int(part) for part in parts):
        return None
    return tuple(map(int, parts))


def parse_size(text: str) -> Size:
    size = _dimensions(text)
    if not size or len(size) > 2:
        raise RequestError(
            f"Cannot read the size '{text}'.",
            "Give one number above zero, as in 416, or a height and a width, as in 1024x2048.",
        )
    return size


def parse_batch(text: str) -> int:
    batch = _dimensions(text)
    if not batch or len(batch) > 1:
        raise RequestError(f"Cannot use a batch of '{text}'.", "Give a whole number above zero.")
    return batch[0]


def parse_count(flag: str, text: str) -> int:
    """Reads a count of threads or of devices."""
    text = text.strip()
    if not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= _LARGEST_COUNT):
        fix = f"Give a whole number from 1 to {_LARGEST_COUNT}."
        raise RequestError(f"{flag} cannot be '{text}'.", fix)
    return int(text)


def parse_quantization(text: str) -> str | None:
    name = _QUANTIZATION_WORDS.get(text.lower(), text.lower())
    if name not in _QUANTIZATIONS:
        fix = f"{did_you_mean(name, _QUANTIZATIONS)}Choose from: {', '.join(_QUANTIZATIONS)}."
        raise RequestError(f"Cannot quantise to '{name}'.", fix)
    return None if name == "none" else name


def parse_ranges(given: Any) -> str:
    name = str(given).strip().lower()
    if name not in RANGES:
        fix = f"{did_you_mean(name, RANGES)}Choose from: {', '.join(RANGES)}."
        raise RequestError(f"--ranges cannot be '{given}'.", fix)
    return name


def parse_accelerator(text: str) -> str:
    if text.lower() not in _ACCELERATORS:
        fix = f"{did_you_mean(text, _ACCELERATORS)}Choose cpu or gpu. For others, see --delegate."
        raise RequestError(f"There is no accelerator '{text}'.", fix)
    return text.lower()


def parse_list(given: Any) -> list[str]:
    """Takes a value or a list of them, and splits text at commas. Each item is as it is typed."""
    if given is None:
        return []
    values = [given]
    if isinstance(given, (list, tuple, range)):
        values = list(given) or [""]  # An empty list is then refused, as empty text is.
    return _with_series([item.strip() for value in values for item in _as_typed(value).split(",")])


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return value.__name__ if isinstance(value, type) else str(value)


def _with_series(items: list[str]) -> list[str]:
    """`1,2,4,...,128` goes on by the factor, and `2,4,...,10` by the step."""
    gap = next((at for at, item in enumerate(items) if item in ("...", "…")), None)
    if gap is None:
        return items
    known = [*items[max(gap - 3, 0) : gap], *items[gap + 1 : gap + 2]]
    has_both_ends = 2 <= gap < len(items) - 1
    if has_both_ends and all(re.fullmatch(r"[1-9][0-9]{0,11}", x) for x in known):
        *start, end = map(int, known)
        if rest := _continue_series(start, end):
            return [*items[:gap], *map(str, rest), *_with_series(items[gap + 2 :])]
    raise RequestError(
        f"Cannot expand the series '{','.join(items)}'.",
        "Give each number, or a series that reaches its last number exactly: 1,2,4,...,128 or "
        "8,16,...,64.",
    )


def _continue_series(start: list[int], end: int) -> list[int]:
    """The numbers after the two or three of `start`. Empty unless a series leads up to `end`.

    A series that is too long to run is cut short, for the limit on cases to refuse.
    """
    before, last = start[-2:]
    has_three = len(start) == 3
    if has_three and start[0] * last == before * before and last // before > 1:
        factor, step = last // before, 0
        is_regular = last % before == 0
    else:
        factor, step = 1, last - before
        is_regular = not has_three or before - start[0] == step
    rest: list[int] = []
    while is_regular and before < last < end and len(rest) <= MOST_CASES:
        last = last * factor + step
        rest.append(last)
    return rest if last == end or len(rest) > MOST_CASES else []


def parse_pairs(pairs: Iterable[str], flag: str) -> dict[str, str]:
    """Reads `name=value` pairs as text."""
    found = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name:
            raise RequestError(f"Cannot read {flag} '{pair}'.", f"Write it as {flag} name=value.")
        found[name] = text
    return found


def parse_settings(pairs: Iterable[str], flag: str) -> dict[str, Any]:
    """Reads keyword arguments. A value is a Python literal, or else text."""
    return {name: _setting(name, text, flag) for name, text in parse_pairs(pairs, flag).items()}


def _setting(name: str, text: str, flag: str) -> Any:
    pair = f"{name}={text}"
    if not name.isidentifier():
        raise RequestError(f"Cannot read {flag} '{pair}'.", f"Write it as {flag} name=value.")
    value = _literal(text)
    if isinstance(value, str) and name.endswith("dtype"):
        with suppress(RequestError):
            return parse_dtype(value)
    elif isinstance(value, str) and name in TRAINING_SWITCHES:  # Any text would count as true.
        raise RequestError(f"Cannot read {flag} '{pair}'.", f"Give {name}=True or {name}=False.")
    return value


def parse_swept_values(name: str, text: str) -> list[Any]:
    """Reads `16,32,...,256` or `(3,3),(5,5)`, with each value as `parse_settings` reads it."""
    items = split_outside_brackets(text, ",")
    if not all(items):
        raise RequestError(
            f"--sweep {name} has {'an empty value' if text.strip() else 'no values'}.",
            f"List them with commas and without spaces, as in --sweep {name}=16,32,64.",
        )
    return [_setting(name, item, "--sweep") for item in _with_series(items)]


def write_setting(value: Any) -> str:
    """A value as it would be typed. An object that cannot be typed is given by its name."""
    if isinstance(value, str):
        is_word = re.fullmatch(r"[\w./~+:@-]+", value) and _literal(value) == value
        return value if is_word else repr(value)
    if isinstance(value, (tuple, list, dict)) and "'" not in repr(value):
        return _without_addresses(repr(value)).replace(" ", "")
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else _without_addresses(" ".join(str(value).split()))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _literal(text: str) -> Any:
    # Left as text, `train=false` would be true.
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
