"""What two other tools gain on the models that `tune` is judged on. Neither runs `tune`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.figure import folders
from benchmarks.processes import HERE, command
from benchmarks.tuned_models import (
    DECODING,
    MOBILENET_BACKWARD,
    Failed,
    Model,
    model_named,
    slow_files,
    time_without_jaxprof,
)
from benchmarks.without_jaxprof.job import ENZYME, ORIGINAL, TFLITE, Timing
from jaxprof.sources.catalog import BUILT_INS

Timings = dict[str, Timing]


@dataclass(frozen=True)
class PeerGain:
    model: str
    peer: str
    timings: Timings | Failed

    heading = "| Model | Peer | `jax.jit`, ms | The peer, ms | Gain |\n|:---|:---|---:|---:|:---|"

    def cells(self) -> list[str]:
        if isinstance(self.timings, Failed):
            return [f"`{self.model}`", self.peer, "", "", str(self.timings)]
        original, peer = self.timings[ORIGINAL], self.timings[self.peer]
        figures = [f"{original.ms:.3g}", f"{peer.ms:.3g}", f"{peer.gain:.2f}"]
        return [f"`{self.model}`", self.peer, *figures]


def against_enzyme(*names: str) -> Iterator[PeerGain]:
    """The script of `tune_networks`, with Enzyme-JAX's default passes. It runs in the Python of
    `make enzyme`, or of ENZYME_PYTHON.
    """
    python = Path(os.getenv("ENZYME_PYTHON", HERE.parent / ".venv-enzyme" / "bin" / "python"))
    if not python.exists():
        sys.exit("This needs Enzyme-JAX, which `make enzyme` installs.")

    def measure(model: Model, folder: Path) -> Timings:
        return time_without_jaxprof(replace(model.job, with_enzyme=True), folder, str(python))

    every = [*slow_files(), *BUILT_INS, MOBILENET_BACKWARD, DECODING]
    return _gains_of(ENZYME, measure, names or every)


def against_tflite(*names: str) -> Iterator[PeerGain]:
    """The script of `tune_networks`, with the converted file, to show what the hardware can do.
    In float32, on LiteRT's interpreter. Only one converted file is on the disk at a time.
    """

    def measure(model: Model, folder: Path) -> Timings:
        file = str(folder / "model.tflite")
        try:
            command("convert", *model.arguments, "-o", file, folder=folder)
        except RuntimeError as error:
            print(error, file=sys.stderr)
            raise Failed("it does not convert") from None
        return time_without_jaxprof(replace(model.job, tflite_file=file), folder)

    return _gains_of(TFLITE, measure, names or BUILT_INS)


def _gains_of(
    peer: str, measure: Callable[[Model, Path], Timings], names: Iterable[str]
) -> Iterator[PeerGain]:
    for model in list(map(model_named, names)):
        for folder in folders(1):
            try:
                yield PeerGain(model.name, peer, measure(model, folder))
            except Failed as failure:
                yield PeerGain(model.name, peer, failure)
