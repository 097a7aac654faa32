"""The options that apply to TFLite devices alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprof.errors import RequestError, did_you_mean

_QUANTIZATIONS = ("none", "fp16", "dynamic", "int8")
_SPELLINGS = {"float16": "fp16", "f16": "fp16", "float32": "none", "fp32": "none"}
_MOST_THREADS = 256


@dataclass(frozen=True)
class EdgeOptions:
    quantize: str | None = None  # these two are lists with commas
    threads: str | None = None
    calibration: Sequence[Any] = ()  # for each input, an array or a .npy file
    delegate: str | None = None  # a path on the device
    delegate_args: Mapping[str, str] = field(default_factory=dict)
    ssh_config: str | os.PathLike[str] | None = None
    board_python: str | None = None

    def __post_init__(self) -> None:
        self.thread_counts()
        if "int8" not in self.quantizations() and len(self.calibration):
            raise RequestError(
                "Only int8 is calibrated.", "Add --quantize int8, or drop --calibration."
            )
        if self.delegate_args and not self.delegate:
            raise RequestError("--delegate-arg is for a delegate.", "Name it with --delegate PATH.")
        if self.delegate is not None and not self.delegate.strip():
            raise RequestError("--delegate is empty.", "Give the library's path on the device.")

    def quantizations(self) -> list[str | None]:
        texts = ["none"] if self.quantize is None else self.quantize.lower().split(",")
        names = [_SPELLINGS.get(text.strip(), text.strip()) for text in texts]
        for name in names:
            if name not in _QUANTIZATIONS:
                choices = f"Choose from: {', '.join(_QUANTIZATIONS)}."
                cause = f"Cannot quantise to '{name}'."
                raise RequestError(cause, did_you_mean(name, _QUANTIZATIONS) + choices)
        return [None if name == "none" else name for name in dict.fromkeys(names)]

    def thread_counts(self) -> list[int]:
        texts = (
            ["1"] if self.threads is None else [text.strip() for text in self.threads.split(",")]
        )
        for text in texts:
            if not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= _MOST_THREADS):
                fix = f"Give a whole number from 1 to {_MOST_THREADS}."
                raise RequestError(f"--threads cannot be '{text}'.", fix)
        return list(dict.fromkeys(map(int, texts)))

    def given(self) -> dict[str, Any]:
        """Those that were set, by the names that the command line has for them."""
        calibration = [
            x if isinstance(x, (str, os.PathLike)) else "array" for x in self.calibration
        ]
        values = vars(self) | {"calibration": ", ".join(map(str, calibration))}
        return {name.replace("_", "-"): value for name, value in values.items() if value}
