"""Turns a picture into a model's input: with the user's function, or with a stated default."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxprof.errors import RequestError, first_line
from jaxprof.results.profile import format_shape

_CONTRACT = "It gets an upright RGB PIL image, and must return one example as the model takes it"


@dataclass(frozen=True)
class InputType:
    """One of a model's inputs, as examples must fit it."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    is_quantized: bool = False  # Then it also takes real numbers, which its scale converts.


@dataclass(frozen=True)
class Preprocessing:
    description: str  # for a table's header
    shape: tuple[int, ...]  # of one example
    apply: Callable[[Any, str], Any]  # takes a picture, and its name for errors


def preprocessing_for(given: Any, wanted: InputType) -> Preprocessing:
    """`given` is FILE.py:NAME, a function, or None."""
    # Only an input of up to three axes can be one picture with no axis for the batch.
    has_batch = len(wanted.shape) != 3 or wanted.shape[0] == 1 or wanted.shape[2] not in (1, 3)
    shape = wanted.shape[1:] if has_batch else wanted.shape
    return _default(wanted, shape) if given is None else _users(given, wanted, shape)


def _default(wanted: InputType, shape: tuple[int, ...]) -> Preprocessing:
    is_pixels = wanted.dtype == np.uint8
    is_last = len(shape) == 3 and shape[2] in (1, 3)
    is_first = len(shape) == 3 and shape[0] in (1, 3) and not is_last
    takes_numbers = is_pixels or wanted.is_quantized or wanted.dtype.kind == "f"
    if not ((is_last or is_first) and takes_numbers):
        raise RequestError(
            f"The input is {format_shape(wanted.shape)} {wanted.dtype}, which is not a picture "
            "with one or three channels.",
            f"Give --preprocess FILE.py:NAME. {_CONTRACT}.",
        )
    height, width, channels = shape if is_last else (*shape[1:], shape[0])

    def apply(picture: Any, name: str) -> Any:
        from PIL import Image, ImageOps

        fitted = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
        pixels = np.asarray(fitted.convert("L" if channels == 1 else "RGB"))
        pixels = pixels.reshape(height, width, channels)
        pixels = pixels.transpose(2, 0, 1) if is_first else pixels
        return pixels if is_pixels else pixels / np.float32(255)

    values = f"{'grey' if channels == 1 else 'RGB'} from 0 to {255 if is_pixels else 1}"
    words = f"default preprocessing: a centre crop, resized to {height}x{width}, {values}"
    return Preprocessing(words, shape, apply)


def _users(given: Any, wanted: InputType, shape: tuple[int, ...]) -> Preprocessing:
    from jaxprof.sources.importing import import_path  # It imports JAX, which a file does not need.

    title = given if isinstance(given, str) else getattr(given, "__name__", "the function")
    function, is_checked = _load(given), False

    def call(picture: Any, name: str) -> Any:
        try:
            with import_path(given):
                result = function(picture)
            return np.asarray(result)
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[1:2]
            where = "".join(f" at line {frame.lineno}" for frame in place)
            raise RequestError(
                f"--preprocess {title} raised {type(error).__name__}{where}, on {name}: "
                f"{first_line(error)}",
                f"{_CONTRACT}, which is {format_shape(shape)}.",
            ) from error

    def apply(picture: Any, name: str) -> Any:
        nonlocal is_checked
        array = call(picture if is_checked else picture.copy(), name)
        if array.dtype.kind not in "biuf" or array.shape not in (shape, (1, *shape)):
            found = format_shape(array.shape) if array.dtype.kind in "biuf" else "no array"
            raise RequestError(
                f"--preprocess {title} gave {found} for {name}, and the input is "
                f"{format_shape(wanted.shape)}.",
                f"{_CONTRACT}, which is {format_shape(shape)}.",
            )
        if not is_checked and array.tobytes() != call(picture, name).tobytes():
            raise RequestError(
                f"--preprocess {title} gave two different results for {name}.",
                "Give the preprocessing for inference, without random crops or flips.",
            )
        is_checked = True
        return array.reshape(shape)

    return Preprocessing(f"preprocessed by {title}", shape, apply)


def _load(given: Any) -> Any:
    from jaxprof.sources.importing import import_path, import_target

    if isinstance(given, str):
        with import_path(given):
            function = import_target(given)
        if not callable(function):
            raise RequestError(f"--preprocess {given} is not a function.", f"{_CONTRACT}.")
        return function
    return given
