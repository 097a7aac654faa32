"""Reads a user's .npy file. NumPy is imported only then."""

from typing import Any

from jaxprof.errors import RequestError
from jaxprof.results.user_input import expand_user


def is_npy(text: str) -> bool:
    return text.strip().lower().endswith(".npy")


def read_npy(text: str, role: str = "input") -> Any:
    import numpy as np

    fix = "Give a file that numpy.save wrote from one array of numbers"
    fix += ", or a shape." if role == "input" else "."
    try:
        array = np.load(expand_user(text), allow_pickle=False)
    except OSError as error:
        raise RequestError(f"Cannot read the {role} {text}: {error.strerror}.", fix) from error
    except Exception as error:  # NumPy has many ways to reject a damaged header.
        raise RequestError(f"{text} is damaged, or is not a plain .npy array.", fix) from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc" or not array.size:
        raise RequestError(f"{text} does not hold an array of numbers.", fix)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
