"""A converted model, with what ties its ops and tensors to the layers. It lies in one folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

MODEL, REFERENCES, _RECORD = "model.tflite", "references.bin", "conversion.json"


@dataclass(frozen=True)
class Conversion:
    op_layers: list[int | None]  # the layer that each op is credited to
    op_ends: list[list[int]]  # the layers whose work each op finishes
    constant_layers: list[int]  # those that are the same for any input
    # JAX's values of tensors: the tensor, its layer, and its place in the file of references.
    references: list[dict[str, Any]]
    # The largest difference from JAX's outputs, as a fraction of their range.
    float_error: float | None
    error: float | None  # after quantising
    first_unmatched: int | None  # the first layer at and after which no tensor has JAX's values
    # These two are RMS differences in the outputs, as fractions of the outputs' own RMS.
    rms_error: float | None
    own_errors: list[float | None]  # for each layer, if only that one is quantised

    def save(self, folder: Path) -> None:
        (folder / _RECORD).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _RECORD).read_text()))
