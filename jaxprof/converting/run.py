"""Converts and checks each model as `jaxprof layers` would, and writes them as one file."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxprof.analysis.trust import LARGE_ERROR, quantization_advice
from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.converting.models import DEFAULT_SIGNATURE
from jaxprof.converting.result import ConvertedFile, Signature
from jaxprof.errors import RequestError, RunError, first_few
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import Request
from jaxprof.results.profile import Notice
from jaxprof.runner.plan import plan
from jaxprof.sources.models_of_run import Models
from jaxprof.whole_files import check_writable, write_whole

if TYPE_CHECKING:
    from jaxprof.backends.tflite.deployable import Deployable


def convert_to_file(requests: Mapping[str, Request], file: Path) -> ConvertedFile:
    """Takes each model's request by the name of its signature. Writes nothing if one fails."""
    specs = {name: _only_case(request) for name, request in requests.items()}
    check_writable(file)
    _check_holds_nothing_else(file)
    made: dict[str, Deployable] = {}
    signatures: dict[str, Signature] = {}
    with redirect_stdout(sys.stderr), progress_bar() as progress:
        for name, spec in specs.items():
            made[name], signatures[name] = _convert(spec, progress)

    from jaxprof.backends.tflite.flatbuffer import joining, writer

    content: bytes | Path
    if list(made) == [DEFAULT_SIGNATURE]:
        only = made[DEFAULT_SIGNATURE].file
        model, content, size = only.model, only.path, only.content.size
    else:
        model = joining.join({name: each.file.model for name, each in made.items()})
        content = writer.content_of(model)
        size = len(content)
    try:
        write_whole(file, content)
    except OSError as failure:
        cause = f"Could not write {file}: {failure.strerror}."
        raise RunError(cause, "Give -o another.") from failure
    is_quantized = any(spec.quantize for spec in specs.values())
    return ConvertedFile(
        path=file,
        size_bytes=size,
        signatures=signatures,
        shared_bytes=joining.shared_bytes(model),
        float_bytes=joining.float_bytes(model) if is_quantized else None,
        has_random_weights=any(each.case.weights == "random" for each in made.values()),
        warnings=[*_warnings(made, signatures), *_scale_warnings(signatures)],
    )


def _check_holds_nothing_else(file: Path) -> None:
    """A slip of the hand could name the weights, the data or the model's own code."""
    if file.suffix != ".tflite" and file.is_file() and file.stat().st_size:
        cause = f"-o would overwrite {file}, whose name does not end in .tflite."
        raise RequestError(cause, "Give another file, or delete that one first.")


def _only_case(request: Request) -> CaseSpec:
    if given := request.model.tflite_file:
        fix = "Give the JAX model. `jaxprof layers` takes this file as it is."
        raise RequestError(f"{given} is a TFLite model already.", fix)
    spec, *others = plan(request)
    if others:
        fix = "Give one --batch, --size and --quantize, and --arg in place of --sweep."
        raise RequestError("One file holds one model for each signature.", fix)
    return spec


def _convert(spec: CaseSpec, progress: Progress) -> tuple["Deployable", Signature]:
    with closing(Models(spec.model, [spec.variant])) as models:
        from jaxprof.backends.tflite.converter.checks import check_outputs
        from jaxprof.backends.tflite.converter.example_data import require_calibration
        from jaxprof.backends.tflite.deployable_cache import DeployableCache
        from jaxprof.converting.signatures import signature_of

        progress("Tracing", 0.0)
        traced = models.traced(spec.variant).unopened()
        deployables = DeployableCache(models)
        if spec.quantize == "int8":
            require_calibration(traced, deployables.calibration(spec))
        progress("Converting", 0.0)
        made = deployables.of(spec)
        progress("Checking", 0.0)
        checks = check_outputs(traced, made, deployables.calibration(spec))
        return made, signature_of(traced, made, checks)


def _warnings(
    made: Mapping[str, "Deployable"], signatures: Mapping[str, Signature]
) -> Iterator[Notice]:
    """A warning that holds for only some of the signatures names them."""
    names: dict[Notice, list[str]] = {}
    for name, each in made.items():
        found = list(each.case.warnings)
        if (off := max(check.error or 0 for check in signatures[name].checks)) >= LARGE_ERROR:
            how = (
                "is not finite, unlike" if math.isinf(off) else f"has an error of {off:.0%} against"
            )
            advice = quantization_advice(each.case.rows)
            found.append(Notice("output-differs", f"The output {how} that of JAX.", advice))
        for notice in found:
            names.setdefault(notice, []).append(name)
    for notice, own in names.items():
        prefix = "" if len(own) >= len(made) else f"{', '.join(own)}: "
        yield replace(notice, message=prefix + notice.message)


def _scale_warnings(signatures: Mapping[str, Signature]) -> Iterator[Notice]:
    scales: dict[str, set[tuple[float, float] | None]] = {}
    for state in (state for each in signatures.values() for state in each.states):
        own = scales.setdefault(state.input.meaning, set())
        own.update((state.input.quantization, state.output.quantization))
    if differing := [meaning for meaning, own in scales.items() if len(own) > 1]:
        yield Notice(
            "state-scales-differ",
            f"The state {first_few(differing)} does not have one int8 scale wherever it goes in "
            "and comes out, so an output cannot be fed back as it is.",
            "Rescale it between calls by the listed scales, or use --quantize dynamic.",
        )
