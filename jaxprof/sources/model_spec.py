"""Which model to profile and how to call it, before anything is loaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxprof.results.user_input import expand_user
from jaxprof.sources.notation import Size


@dataclass(frozen=True)
class ModelSpec:
    target: Any  # a name, or the model itself
    inputs: Sequence[Any] = ()
    input_texts: Sequence[str] = ()  # as --input takes them
    weights: Any = None  # a path, or a tree of arrays
    args: Mapping[str, Any] = field(default_factory=dict)
    call_args: Mapping[str, Any] = field(default_factory=dict)
    method: str | None = None
    backward: bool = False
    cpu_devices: int | None = None  # how many JAX must have before the model is loaded
    records_files: bool = False  # whether to note the files that a named model is built from

    @property
    def is_named(self) -> bool:
        return isinstance(self.target, (str, os.PathLike))

    @property
    def tflite_file(self) -> Path | None:
        path = expand_user(self.target) if self.is_named else None
        return path if path and path.suffix.lower() in (".tflite", ".lite") else None

    @property
    def weights_are_a_path(self) -> bool:
        return isinstance(self.weights, (str, os.PathLike))


@dataclass(frozen=True)
class Variant:
    """What sets one case's model apart from another's. None leaves the model as it is."""

    batch: int | None = None
    size: Size | None = None
    dtype: str | None = None
