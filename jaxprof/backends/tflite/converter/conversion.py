"""What jaxprof and the converter's process pass to each other, in folders. It needs no JAX."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

MODEL, REFERENCES = "model.tflite", "references.bin"
_JOB, _STAGE, _RECORD = "job.json", "stage.json", "conversion.json"

# A scope's name is this and a call's number. A layer's own name could hold any character.
CALL_PREFIX = "jaxprof_call_"


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. A layer inside a scan has a call for each iteration."""

    layer: int
    reads: list[int]  # the earlier calls that vary and whose outputs this call takes
    varies: bool  # False if the call's outputs are the same for any input
    flops: int
    contracts: bool  # whether the call holds a matmul or a convolution


def calls_named_in(text: str) -> list[int]:
    """The calls that a tensor's name or an error message mentions."""
    return list(dict.fromkeys(map(int, re.findall(rf"{CALL_PREFIX}(\d+)", text))))


@dataclass(frozen=True)
class Precision:
    """Where a model departs from its mode of quantisation. Layers are known by their positions."""

    float_layers: Sequence[int] = ()
    int16_layers: Sequence[int] = ()
    has_float_inputs: bool = False
    has_float_outputs: bool = False
    ranges: str | None = None  # how they are narrowed, if they are


@dataclass(frozen=True)
class ConversionJob:
    """What the converter's process is told, beside the program and its arrays."""

    calls: list[LayerCall]
    output_calls: list[list[int]]  # the calls that made each of the model's outputs
    layer_names: list[str]
    quantize: str | None
    precision: Precision
    keeps_float_model: bool  # beside the result, for `tune` to quantise again

    def save(self, folder: Path) -> None:
        (folder / _JOB).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = json.loads((folder / _JOB).read_text())
        fields["precision"] = Precision(**fields["precision"])
        return cls(**fields | {"calls": [LayerCall(**call) for call in fields["calls"]]})


@dataclass(frozen=True)
class Stage:
    """What the converter's process last began, which says what failed if the process aborts."""

    quantize: str | None = None  # the mode, once the float model has passed its check
    single_layer: int | None = None  # its position, while layers are converted one at a time

    def save(self, folder: Path) -> None:
        (folder / _STAGE).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            return cls(**json.loads((folder / _STAGE).read_text()))
        except (FileNotFoundError, json.JSONDecodeError):  # The process ended before it wrote one.
            return cls()


@dataclass(frozen=True)
class Conversion:
    """What ties a converted model's ops and tensors to the layers, and the model's errors."""

    op_layers: list[int | None]  # the layer that each op is credited to
    op_ends: list[list[int]]  # the layers whose work each op finishes
    constant_layers: list[int]  # the layers that are the same for any input
    # JAX's values of tensors: the tensor, its layer, and its place in the file of references.
    references: list[dict[str, Any]]
    # The largest difference from JAX's outputs, as a fraction of their range.
    float_error: float | None
    error: float | None  # after quantising
    first_unmatched: int | None  # the first layer at and after which no tensor has JAX's values
    # These two are RMS differences in the outputs, as fractions of the outputs' own RMS.
    rms_error: float | None
    own_errors: list[float | None]  # for each layer, if only that layer is quantised
    builtin_ops: list[int] | None  # the ops that XNNPACK leaves to TFLite, on this machine

    def save(self, folder: Path) -> None:
        (folder / _RECORD).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / _RECORD).read_text()))
