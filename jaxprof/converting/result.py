"""What `convert` wrote, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jaxprof.results.profile import Notice
from jaxprof.results.quality import Quality

if TYPE_CHECKING:
    from jaxprof.backends.tflite.converter.checks import OutputCheck
    from jaxprof.backends.tflite.converter.float_parts import FloatParts


@dataclass(frozen=True)
class Port:
    """An input or an output of a signature."""

    name: str  # in the file, as `input_0`
    meaning: str  # in the model: an argument or the result, with the path inside it
    shape: Sequence[int]
    dtype: str
    quantization: tuple[float, float] | None  # the scale and the zero point
    size_bytes: int


@dataclass(frozen=True)
class State:
    """An input, and the output that the next call takes in its place."""

    input: Port
    output: Port
    is_in_place: bool  # Given one buffer for both, the runtime writes only what changes.


@dataclass(frozen=True)
class AddedCopy:
    """An op that moves a whole tensor, where the model asked for none."""

    kind: str
    layer: str
    size_bytes: int


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    states: Sequence[State]
    checks: Sequence["OutputCheck"]
    op_count: int
    outside_xnnpack: Sequence[str] | None  # each such op's kind, on the machine that converted
    added_copies: Sequence[AddedCopy]
    float_parts: "FloatParts"
    needs_litert_for: Sequence[str]  # the kinds of op that tflite-runtime lacks
    quality: Quality | None  # on --data
    preprocessing: str | None  # how pictures became its input, in words


@dataclass(frozen=True, repr=False)
class ConvertedFile:
    path: Path
    size_bytes: int
    signatures: Mapping[str, Signature]
    shared_bytes: int  # of the weights that several signatures read
    float_bytes: int | None  # of the float32 constants, if the file is quantised
    has_random_weights: bool
    warnings: Sequence[Notice]

    def __repr__(self) -> str:
        from jaxprof.converting.text import describe

        return "\n".join(describe(self))
