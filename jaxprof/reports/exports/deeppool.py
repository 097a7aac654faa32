"""DeepPool's text format: a line for each layer, keyed by its configuration and its input."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.errors import RequestError, first_few
from jaxprof.results.profile import Case, Profile, Row
from jaxprof.results.timing import Timing, sum_bursts

_HEADER = "#config avg(ms) p50 p90 p99"
# DeepPool's own profiles have no lines for these.
_LEFT_OUT = re.compile(r"(\w+_)?(p?relu6?|[cgs]?elu|silu|sigmoid|tanh|softmax|mish|dropout)")


def deeppool(profile: Profile) -> str:
    cases = [case for case in profile.cases if case.batch and any(_timed_layers(case))]
    if not cases:
        raise RequestError(
            "DeepPool's format needs a batch and each layer's percentiles, which this run lacks.",
            "Measure a model whose inputs have a batch axis, without --no-alone.",
        )
    return "".join(f"{line}\n" for case in cases for line in _section(case))


def omissions(profile: Profile) -> Iterator[str]:
    """Sentences on what the file leaves out, or does not say."""
    layers = [row for row in profile.rows if row.is_layer and row.alone_ms]
    if kinds := list(dict.fromkeys(row.kind for row in layers if _LEFT_OUT.fullmatch(row.kind))):
        yield f"As in DeepPool's own profiles, there are no lines for {first_few(kinds)}."
    if any(case.has_backward for case in profile.cases):
        yield "Each line is the layer's forward and backward pass together."
    others = {
        (c.device, c.accelerator, c.devices, c.dtype, c.threads, c.quantize) for c in profile.cases
    }
    if len({case.swept for case in profile.cases}) > 1:
        yield "The format names no swept arguments. Its sections are in the cases' order."
    if len(others) > 1:
        yield "The format names no devices, dtype or threads. Its sections are in the cases' order."


def _section(case: Case) -> Iterator[str]:
    yield _HEADER
    sum_ms = 0.0
    for row, timing in _timed_layers(case):
        times = [timing.mean_ms, timing.p50_ms, timing.p90_ms, timing.p99_ms]
        sum_ms += timing.mean_ms or 0
        yield " ".join([_configuration(row, case), *(f"{ms:.3f}" for ms in times)])
    yield f"SUM(avg) {sum_ms:.3f}"


def _timed_layers(case: Case) -> Iterator[tuple[Row, Timing]]:
    """Each layer's time alone. With a backward pass, a line is the sum of both passes."""
    passes: dict[str, list[Row]] = {}
    for row in case.rows:
        if row.is_layer and row.alone.p99_ms and not _LEFT_OUT.fullmatch(row.kind):
            passes.setdefault(row.layer, []).append(row)
    for first, *others in passes.values():
        if not others:
            yield first, first.alone
        elif first.alone.bursts:
            bursts = [row.alone.bursts for row in (first, *others)]
            yield first, Timing.of(sum_bursts(bursts, by_rank=True))


def _configuration(row: Row, case: Case) -> str:
    if case.runtime == "deeppool":  # An import's shapes and settings are in these terms already.
        row = replace(row, settings={**row.settings, "input": row.input_shapes[0][1:]})
    settings = {name: _one_if_equal(values) for name, values in row.settings.items()}
    shape = row.settings.get("input") or _example_shape(row, case)
    settings.pop("input", None)
    name = re.sub(r"\W", "_", row.kind)
    if "out_channels" in settings:
        stem = "convTranspose" if "transpose" in name else "conv"
        name = f"{stem}{len(shape) - 1}d"
        settings["in_channels"] = shape[0]
        settings = {key: x for key, x in settings.items() if (key, x) != ("groups", 1)}
    elif "kernel_size" in settings:
        name = f"{name.partition('_')[0]}Pool{len(shape) - 1}d" if "_" in name else name
    elif "in_features" in settings:
        name, settings["bias"] = "linear", bool(settings.get("bias"))
    elif row.kind == "reshape" and [len(each) for each in row.output_shapes] == [2]:
        name, settings = "flatten", {"kernel_size": 1}
    described = [
        json.dumps(x, sort_keys=True, separators=(",", ":"))
        for x in (settings, shape[0] if len(shape) == 1 else shape)
    ]
    return f"{name}{described[0]}[{case.batch}]{described[1]}"


def _example_shape(row: Row, case: Case) -> list[int]:
    """The shape of the row's largest input, without the batch, with an image's channels first."""
    shape = max(row.input_shapes, key=math.prod, default=[])
    shape = shape[1:] if shape[:1] == [case.batch] else shape
    return [shape[-1], *shape[:-1]] if len(shape) == 3 and case.framework != "equinox" else shape


def _one_if_equal(values: Sequence[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else list(values)
