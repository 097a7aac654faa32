"""What `tune` takes beside the options of `layers`."""

from dataclasses import dataclass
from typing import Self

from jaxprof.errors import RequestError
from jaxprof.results.user_input import parse_amount, parse_byte_size, parse_seconds


@dataclass(frozen=True)
class Limits:
    max_error: float | None = None  # None allows only rounding
    max_memory: int | None = None
    seconds: float | None = None  # None goes by how long the model takes to profile
    wants_module: bool = False  # The best change is for --emit, which cannot hold a diff.
    min_agreement: float | None = None  # on --data, with the float model's top class

    @classmethod
    def of(
        cls, max_error: object, max_memory: object, time: object, min_agreement: object = None
    ) -> Self:
        wanted = "a percentage or a fraction, as in 1% or 0.01"
        error = parse_amount(max_error, {"%": 0.01, "": 1}, "--max-error", wanted)
        if error and error > 1 and "%" not in str(max_error):
            cause = f"--max-error {max_error} would allow an error of {error:.0%}."
            raise RequestError(cause, f"Give {wanted}.")
        seconds = parse_seconds(time, "--time")
        return cls(
            error,
            parse_byte_size(max_memory, "--max-memory"),
            seconds,
            min_agreement=_parse_agreement(min_agreement),
        )


def _parse_agreement(given: object) -> float | None:
    wanted = "a percentage or a fraction, as in 99% or 0.99"
    share = parse_amount(given, {"%": 0.01, "": 1}, "--min-agreement", wanted)
    if share == 1:
        cause = "No number of examples can show an agreement of 100%."
        raise RequestError(cause, "Give --min-agreement 99.9%, or drop it to allow only rounding.")
    if share is not None and not 0 < share < 1:
        raise RequestError(f"--min-agreement cannot be '{given}'.", f"Give {wanted}.")
    return None if share is None else round(share, 12)
