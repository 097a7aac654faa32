"""What to profile, whether it came from the command line or from Python."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.sources import notation


@dataclass(frozen=True)
class Variant:
    """What sets one case's model apart from another's. None leaves the model as it is."""

    batch: int | None = None
    size: notation.Size | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Request:
    model: Any
    inputs: Sequence[Any] = ()
    input_texts: Sequence[str] = ()  # as --input takes them
    devices: Sequence[Any] = ("auto",)
    batch: str | None = None  # these three are lists with commas, as on the command line
    size: str | None = None
    dtype: str | None = None
    weights: Any = None  # a path, or a tree of arrays
    args: Mapping[str, Any] = field(default_factory=dict)
    call_args: Mapping[str, Any] = field(default_factory=dict)
    method: str | None = None
    runs: int | None = None
    warmup: int | None = None
    alone: bool = True
    in_model: bool = True
    command: list[str] | None = None

    def __post_init__(self) -> None:
        for name, value, least in (("runs", self.runs, 1), ("warmup", self.warmup, 0)):
            if value is not None and (not isinstance(value, int) or value < least):
                raise RequestError(f"--{name} cannot be {value!r}.", f"Give {least} or more.")
        if not (self.alone or self.in_model):
            raise RequestError(
                "--no-alone and --no-in-model leave no layer's time to measure.",
                "Pass one of them at most. `jaxprof summary` lists the layers without timing.",
            )
        if not self.devices:
            raise RequestError("No device was given.", "Choose auto, cpu, gpu, gpu:N or tpu.")
        self.variants()

    def variants(self) -> list[Variant]:
        batches = [notation.parse_batch(text) for text in _items(self.batch)]
        sizes = [notation.parse_size(text) for text in _items(self.size)]
        dtypes = [notation.parse_dtype(text, notation.FLOAT_DTYPES) for text in _items(self.dtype)]
        choices: list[Sequence[Any]] = [values or [None] for values in (batches, sizes, dtypes)]
        return [Variant(*values) for values in dict.fromkeys(itertools.product(*choices))]

    def settings(self) -> dict[str, str]:
        """The options that are not in each case's own fields, for whoever repeats the run."""
        given = {
            "args": dict(self.args),
            "call_args": dict(self.call_args),
            "method": self.method,
            "runs": self.runs,
            "warmup": self.warmup,
            **{name: False for name in ("alone", "in_model") if not getattr(self, name)},
        }
        return {name: f"{value!s:.500}" for name, value in given.items() if value not in (None, {})}

    @property
    def weights_are_a_path(self) -> bool:
        return isinstance(self.weights, (str, os.PathLike))


def _items(text: str | None) -> list[str]:
    return [] if text is None else text.split(",")
