"""What to profile, whether it came from the command line or from Python."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxprof.analysis.energy import check_watts
from jaxprof.errors import RequestError
from jaxprof.hosts.target import LOCAL, Target
from jaxprof.results.paths import expanded
from jaxprof.results.sampling import Sampling
from jaxprof.runner.edge_options import EdgeOptions
from jaxprof.sources import notation

_MOST_PROCESSES = 100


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
    batch: str | None = None  # these four are lists with commas, as on the command line
    size: str | None = None
    dtype: str | None = None
    threads: str | None = None
    backward: bool = False
    weights: Any = None  # a path, or a tree of arrays
    args: Mapping[str, Any] = field(default_factory=dict)
    call_args: Mapping[str, Any] = field(default_factory=dict)
    method: str | None = None
    runs: int | None = None
    warmup: int | None = None
    repeat: int = 1  # processes
    alone: bool = True
    in_model: bool = True
    energy: bool = False
    power: float | None = None  # assumed, in watts
    edge: EdgeOptions = field(default_factory=EdgeOptions)
    command: list[str] | None = None

    def __post_init__(self) -> None:
        for name, value, least in (("runs", self.runs, 1), ("warmup", self.warmup, 0)):
            if value is not None and (not isinstance(value, int) or value < least):
                raise RequestError(f"--{name} cannot be {value!r}.", f"Give {least} or more.")
        if not isinstance(self.repeat, int) or not 1 <= self.repeat <= _MOST_PROCESSES:
            fix = f"Give a number from 1 to {_MOST_PROCESSES}."
            raise RequestError(f"--repeat cannot be {self.repeat!r}.", fix)
        if self.repeat > 1 and not isinstance(self.model, (str, os.PathLike)):
            raise RequestError(
                "repeat builds the model anew in each process, so it needs the model's name.",
                'Give "file.py:name" or "package.module:name".',
            )
        if not (self.alone or self.in_model):
            raise RequestError(
                "--no-alone and --no-in-model leave no layer's time to measure.",
                "Pass one of them at most. `jaxprof summary` lists the layers without timing.",
            )
        if not self.devices:
            raise RequestError("No device was given.", f"Choose {notation.DEVICES}.")
        check_watts(self.power)
        self._check_size()
        self._check_devices()

    @property
    def tflite_file(self) -> Path | None:
        is_path = isinstance(self.model, (str, os.PathLike))
        path = expanded(self.model) if is_path else None
        return path if path and path.suffix.lower() in (".tflite", ".lite") else None

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.runs, self.warmup, self.alone, self.in_model, self.energy and self.power is None
        )

    def target_of(self, device: Any) -> Target | None:
        """None for a device of JAX's."""
        return Target.named_by(LOCAL if self.tflite_file and device == "auto" else device)

    def thread_counts(self) -> list[int]:
        """Empty leaves each runtime its own."""
        return list(dict.fromkeys(map(notation.parse_threads, notation.parse_list(self.threads))))

    def _check_size(self) -> None:
        lists = [*self._choices(), self.thread_counts(), self.edge.quantizations(), self.devices]
        count = math.prod(len(each) or 1 for each in lists)
        if count > notation.MOST_CASES:
            raise RequestError(
                f"This sweep has at least {count:,} cases, and the most is {notation.MOST_CASES}.",
                "Each combination of the lists is a case. Shorten one, or make several runs.",
            )

    def _check_devices(self) -> None:
        """An option that no device would heed is a mistake, and is never passed over."""
        targets, flags = [self.target_of(device) for device in self.devices], self.edge.given()
        needless = [f for f in flags if f in ("ssh-config", "board-python")]
        if needless and not any(target and target.host for target in targets):
            raise RequestError(f"--{needless[0]} is for a board.", "Add --device ssh://host.")
        if flags and not any(targets):
            fix = "Add --device tflite or --device ssh://host."
            raise RequestError(f"--{next(iter(flags))} applies to TFLite alone.", fix)
        if self.backward and any(targets):
            raise RequestError(
                "TFLite has no backward pass.", "Drop --backward, or use --device cpu or gpu."
            )
        if all(targets) and not self.alone:
            raise RequestError("TFLite's layers can only be timed alone.", "Drop --no-alone.")
        if self.tflite_file:
            self._check_file(all(targets))
        elif any(targets) and any(v.dtype not in (None, "float32") for v in self.variants()):
            raise RequestError(
                f"TFLite models are converted from float32, not from {self.dtype}.",
                "Drop --dtype. For smaller types, pass --quantize fp16, dynamic or int8.",
            )

    def _check_file(self, is_on_tflite: bool) -> None:
        if not is_on_tflite:
            fix = "Pass --device tflite for this machine, or --device ssh://host."
            raise RequestError("XLA cannot run a .tflite file.", fix)
        fixed = {"dtype": self.dtype, "weights": self.weights is not None, "arg": self.args}
        fixed |= {"call-arg": self.call_args, "quantize": self.edge.quantize}
        if flag := next((flag for flag, value in fixed.items() if value), None):
            fix = "Drop it, or give the JAX model that the file was made from."
            raise RequestError(f"--{flag} cannot change a .tflite file.", fix)

    def variants(self) -> list[Variant]:
        choices = [values or [None] for values in self._choices()]
        return [Variant(*values) for values in itertools.product(*choices)]

    def _choices(self) -> list[list[Any]]:
        readers: list[tuple[str | None, Callable[[str], Any]]] = [
            (self.batch, notation.parse_batch),
            (self.size, notation.parse_size),
            (self.dtype, lambda text: notation.parse_dtype(text, notation.FLOAT_DTYPES)),
        ]
        return [list(dict.fromkeys(map(read, notation.parse_list(text)))) for text, read in readers]

    def settings(self) -> dict[str, str]:
        """The options that are not in each case's own fields, for whoever repeats the run."""
        given = {
            "args": dict(self.args),
            "call_args": dict(self.call_args),
            "method": self.method,
            "backward": self.backward or None,
            "runs": self.runs,
            "warmup": self.warmup,
            "repeat": self.repeat if self.repeat > 1 else None,
            **{name: False for name in ("alone", "in_model") if not getattr(self, name)},
            **{name.replace("-", "_"): value for name, value in self.edge.given().items()},
        }
        return {name: f"{value!s:.500}" for name, value in given.items() if value not in (None, {})}

    @property
    def weights_are_a_path(self) -> bool:
        return isinstance(self.weights, (str, os.PathLike))
