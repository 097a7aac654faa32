"""What TFLite's experiments know of a model, and the commands that make a change."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from jaxprof.backends.protocol import Accelerator, CaseSpec
from jaxprof.results.secrets import mask_text
from jaxprof.rewriting.rule import Rule
from jaxprof.tuning.bench import Advice, Trial
from jaxprof.tuning.change import Change
from jaxprof.tuning.comparability import Comparability

# A change's settings.
THREADS, ACCELERATOR, QUANTIZE, KEEP_FLOAT = "threads", "accelerator", "quantize", "keep_float"
KEEP_INT16, RANGES = "keep_int16", "ranges"
RULE_PREFIX = "rule "  # before a rule's name, for its values of --rule


def changed_spec(spec: CaseSpec, change: Change) -> CaseSpec:
    settings = change.settings
    quantize = settings.get(QUANTIZE, spec.quantize)
    rules = [text for name, x in settings.items() if name.startswith(RULE_PREFIX) for text in x]
    return replace(
        spec,
        threads=settings.get(THREADS, spec.threads),
        accelerator=settings.get(ACCELERATOR, spec.accelerator),
        quantize=quantize,
        edge=replace(
            spec.edge,
            rules=(*spec.edge.rules, *rules),
            keep_float=settings.get(KEEP_FLOAT, spec.edge.keep_float),
            keep_int16=settings.get(KEEP_INT16, spec.edge.keep_int16),
            ranges=settings.get(RANGES, spec.edge.ranges),
            calibration=spec.edge.calibration if quantize == "int8" else (),
        ),
    )


@dataclass(frozen=True)
class LayerEffects:
    by_layer: Mapping[str, float]  # the RMS change that each causes alone, as a fraction
    first: Sequence[str] = ()  # the layers that read the model's inputs
    last: Sequence[str] = ()  # the layers that make its outputs


class BenchWithData(Protocol):
    def layer_effects(self, asked: tuple[Change, bool]) -> LayerEffects:
        """Takes a quantisation, and whether only the top class counts."""


@dataclass(frozen=True)
class TFLiteOutline:
    original: Trial
    rounding: float
    random: list[str]
    spec: CaseSpec
    cores: int | None
    comparability: Comparability
    checked_batch: int | None = None
    # For each rule that fits, the layers at each of its places.
    rule_places: Mapping[Rule, Sequence[Sequence[str]]] = field(default_factory=dict)

    def advice(self, change: Change) -> Advice:
        spec = changed_spec(self.spec, change)
        given, lines = spec.model.tflite_file, []
        name = str(spec.model.target) if spec.model.is_named else "model.py:model"
        file = str(given or re.sub(r"\W", "_", name.rpartition(":")[2]) + ".tflite")
        if not given:
            lines.append(
                shlex.join(["jaxprof", "convert", name, *_convert_flags(spec), "-o", file])
            )
        accelerator = spec.accelerator or Accelerator("cpu")
        words = ["jaxprof", "layers", file, "--device", spec.device, "--threads", str(spec.threads)]
        how = f"# Load it with num_threads={spec.threads}."
        if accelerator.is_gpu:
            dtype = "float16" if spec.quantize == "fp16" else accelerator.dtype or "float32"
            words += ["--accelerator", "gpu", "--dtype", dtype]
            how = f"# Load it with LiteRT's CompiledModel, on the GPU, in {dtype}."
        edge = spec.edge
        others = {"ssh-config": edge.ssh_config, "board-python": edge.board_python}
        others |= {"delegate": edge.delegate, "method": spec.signature}
        for flag, value in others.items():
            if value:
                words += [f"--{flag}", value]
        words += [f"--delegate-arg={key}={value}" for key, value in edge.delegate_args.items()]
        lines += [f"{how} To measure it that way:", shlex.join(words)]
        return Advice("".join(f"{line}\n" for line in lines))


def _convert_flags(spec: CaseSpec) -> Iterator[str]:
    """The options with which `jaxprof convert` makes this case's file."""
    model, size, args = spec.model, spec.variant.size, spec.model.args_of(spec.variant)

    def as_file(data: object, stand_in: str) -> str:
        return os.fspath(data) if isinstance(data, str | Path) else stand_in

    preprocess = spec.edge.preprocess if spec.edge.data or spec.edge.calibration else None
    values: dict[str, list[object]] = {
        "--input": [*model.input_texts, *(f"input{at}.npy" for at in range(len(model.inputs)))],
        "--batch": [spec.variant.batch],
        "--size": ["x".join(map(str, size)) if isinstance(size, tuple) else size],
        "--weights": [] if model.weights is None else [as_file(model.weights, "WEIGHTS")],
        "--arg": [mask_text(f"{name}={value!r}") for name, value in args.items()],
        "--call-arg": [mask_text(f"{name}={value!r}") for name, value in model.call_args.items()],
        "--method": [model.method],
        "--cpu-devices": [model.cpu_devices],
        "--quantize": [spec.quantize],
        "--calibration": [as_file(each, "examples.npy") for each in spec.edge.calibration],
        "--data": [as_file(each, "data.npy") for each in spec.edge.data],
        "--preprocess": [as_file(preprocess, "FILE.py:NAME")] if preprocess else [],
        "--ranges": [spec.edge.ranges],
        "--keep-int16": list(spec.edge.keep_int16),
        "--rule": list(spec.edge.rules),
        "--keep-float": list(spec.edge.keep_float) if spec.quantize else [],
    }
    for flag, given in values.items():
        for value in filter(None, given):
            yield from (flag, str(value))
