"""The options that apply to TFLite devices alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprof.errors import RequestError, did_you_mean

_QUANTIZATIONS = ("none", "fp16", "dynamic", "int8")
_SPELLINGS = {"float16": "fp16", "f16": "fp16", "float32": "none", "fp32": "none"}


@dataclass(frozen=True)
class EdgeOptions:
    quantize: str | None = None  # a list with commas
    calibration: Sequence[Any] = ()  # for each input, an array or a .npy file
    delegate: str | None = None  # a path on the device
    delegate_args: Mapping[str, str] = field(default_factory=dict)
    ssh_config: str | os.PathLike[str] | None = None
    board_python: str | None = None

    def __post_init__(self) -> None:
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

    def given(self) -> dict[str, Any]:
        """Those that were set, by the names that the command line has for them."""
        calibration = [
            x if isinstance(x, (str, os.PathLike)) else "array" for x in self.calibration
        ]
        values = vars(self) | {"calibration": ", ".join(map(str, calibration))}
        return {name.replace("_", "-"): value for name, value in values.items() if value}
