"""Marks the rows whose times should not be taken at face value, and says what to do."""

import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from jaxprof.analysis.difference import difference_warnings
from jaxprof.errors import first_few
from jaxprof.results.method import Clock, Method
from jaxprof.results.profile import FORWARD, OTHER_ROW, Case, Kernel, Notice, Row
from jaxprof.results.timing import FEWEST_SAMPLES, Timing
from jaxprof.results.warning_codes import WarningCode

# An interquartile range of a tenth of the median is where PyTorch's benchmark tool warns too.
NOISY_SPREAD = 0.10
# Below twice the cost of an empty call, more than half of a time is the call and not the layer.
FLOOR_FACTOR = 2.0
# A time is marked if its 95% interval reaches this far to each side.
ROUGH = 0.10
# Noise raises a warning only in a row that people would work on, and if it could change its rank.
_DECISIVE_SHARE, _DECISIVE_ERROR = 0.05, 0.25
NOTABLE_SHARE = 0.01
_WHOLE_MODEL = "the whole model"
_NOTABLE_PART = 0.10
# Fenced layers are usually within a tenth of their kernel, unless tracing slows short ones.
_FENCED_FACTOR, _TRACEABLE_MS = 1.2, 0.05
# int8 and bfloat16 leave a sound model a few percent off. At this, its answers may well change.
LARGE_ERROR = 0.25
# A layer is worth keeping in float if it causes this error, and this part of the worst layer's.
_NOTABLE_ERROR, _NOTABLE_CAUSE = 0.02, 0.25

# A page fault costs at least this much. Faults are warned of when they are as large as noise.
PAGE_FAULT_MS = 0.0005
# With these, glibc keeps freed memory and does not ask the system for it again on each call.
STEADY_ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "9999999999",
}

_UPDATES = ("dynamic_update_slice", "scatter")
# The warnings that `assess` makes.
_OWN_CODES: tuple[WarningCode, ...] = (
    *("few-samples", "noisy", "rows-differ", "shared-kernel", "unnamed-kernels"),
    *("dispatch-floor", "copied-update", "page-faults", "large-error", "fenced-differs"),
)


def assess(case: Case) -> Case:
    """Gives the case its marks and warnings, in place of those of an earlier assessment."""
    floor = case.dispatch_floor.median_ms
    marked = replace(case, rows=[_mark_row(row, floor, case.method) for row in case.rows])
    return replace(
        marked,
        warnings=[
            *(warning for warning in case.warnings if warning.code not in _OWN_CODES),
            *_noise_warnings(marked),
            *difference_warnings(marked),
            *_fence_warnings(marked),
            *doubtful_credit(marked),
            *_floor_warnings(marked),
            *_copy_warnings(marked),
            *_paging_warnings(marked),
            *_error_warnings(marked),
        ],
    )


def _mark_row(row: Row, floor_ms: float | None, method: Method) -> Row:
    timed_calls = row.calls or 1
    if method.per_kernel:
        timed_calls = max(len(row.kernels), 1 if row.alone_ms else 0)
    if row.alone_ms is None or not timed_calls or row.calls == 0:
        return row
    if method.clock == Clock.DEVICE:  # The device's own clock has no floor.
        floor_ms = 0.0
    per_call_ms, spread = row.alone_ms / timed_calls, row.alone.spread
    if method.floor_is_subtracted:
        per_call_ms += floor_ms or 0
    return replace(
        row,
        noisy=None if spread is None else spread >= NOISY_SPREAD,
        on_floor=None if floor_ms is None else per_call_ms < FLOOR_FACTOR * floor_ms,
    )


def _noise_warnings(case: Case) -> Iterator[Notice]:
    samples = case.whole_model.samples or 0
    if 0 < samples < FEWEST_SAMPLES:
        yield Notice(
            "few-samples",
            f"Each layer has only {samples} of the {FEWEST_SAMPLES} samples needed to judge noise.",
            "Raise --runs, or leave it out to sample until the medians are steady.",
            value=samples,
        )
        return

    least_ms = _DECISIVE_SHARE * sum(case.time_of(row) or 0 for row in case.rows)
    timings = {
        row.label: row.in_model if case.tracing else row.alone
        for row in case.rows
        if row.is_layer
        and (case.time_of(row) or 0) >= least_ms
        and (case.tracing or not row.on_floor)
    }
    ranked = sorted(timings, key=lambda name: -(timings[name].error_ms or 0))
    layers = [name for name in ranked if _relative_error(timings[name]) >= _DECISIVE_ERROR]
    errors = {_WHOLE_MODEL: _relative_error(case.whole_model)} if is_rough(case.whole_model) else {}
    errors |= {name: _relative_error(timings[name]) for name in layers}
    if errors:
        names = first_few([f"{name} ({error:.0%})" for name, error in errors.items()])
        yield Notice(
            "noisy",
            f"Noise leaves the times uncertain for {names}.",
            f"Close other programs, and take more samples with --runs {max(100, 4 * samples)}.",
            layers=tuple(layers),
            value=max(errors.values()),
        )


def is_rough(timing: Timing) -> bool:
    return _relative_error(timing) >= ROUGH


def _relative_error(timing: Timing) -> float:
    return (timing.error_ms or 0) / (timing.median_ms or math.inf)


def _sharers(kernels: Iterable[Kernel]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(label for kernel in kernels for label in kernel.shares))


def _fence_warnings(case: Case) -> Iterator[Notice]:
    """Judges all kernels of one sort together, since a network may have many small ones."""
    kernels = [k for row in case.rows for k in row.kernels if k.fenced_ms and k.time_ms]
    kernels = [k for k in kernels if k.time_ms > _TRACEABLE_MS * k.launches]
    slower = [k for k in kernels if k.time_ms > _FENCED_FACTOR * (k.fenced_ms or 0)]
    faster = [k for k in kernels if (k.fenced_ms or 0) > _FENCED_FACTOR * k.time_ms]
    for cause, found in (("kernel-slower", slower), ("kernel-faster", faster)):
        fused_ms, apart_ms = sum(k.time_ms for k in found), sum(k.fenced_ms or 0 for k in found)
        if abs(fused_ms - apart_ms) > _NOTABLE_PART / 2 * (case.in_model_ms or math.inf):
            layers = _sharers(found)
            yield Notice(
                "fenced-differs",
                f"{first_few(layers)} take {fused_ms:.3g} ms as {case.method.runtime_name} fused "
                f"them, and {apart_ms:.3g} ms in kernels of their own.",
                "So their estimates are rough. The model may be faster with "
                "jax.lax.optimization_barrier between them."
                if cause == "kernel-slower"
                else "So their estimates are rough: fusion may have helped some layers more than "
                "others.",
                layers=layers,
                value=apart_ms / fused_ms,
                cause=cause,
            )


def doubtful_credit(case: Case) -> Iterator[Notice]:
    """Warns where the in-model time is right, but may not say which layer to work on."""
    kernels = [k for row in case.rows for k in row.kernels if k.is_shared_work and not k.fenced_ms]
    if (share := sum(k.time_ms for k in kernels) / (case.in_model_ms or math.inf)) > _NOTABLE_PART:
        layers = _sharers(kernels)
        yield Notice(
            "shared-kernel",
            f"{first_few(layers)} run in fused kernels, whose time is split among them by FLOPs. "
            f"That rough estimate covers {share:.0%} of the time.",
            "Compare them by the Alone column."
            if case.has_alone
            else "`jaxprof layers` times each of them separately.",
            layers=layers,
            value=share,
        )
    # In a loop of very short kernels, the counter alone is a large part.
    others = [row for row in case.rows if row.layer == OTHER_ROW and not row.in_model_estimated]
    other_ms = sum(row.in_model_ms or 0 for row in others)
    if (share := other_ms / (case.in_model_ms or math.inf)) > _NOTABLE_PART:
        yield Notice(
            "unnamed-kernels",
            f"{share:.0%} of the time is in kernels that could not be attributed to a layer.",
            f"--kernels lists them under {OTHER_ROW}.",
            value=share,
        )


def _floor_warnings(case: Case) -> Iterator[Notice]:
    rows = [row for row in case.rows if row.on_floor]
    # Beside in-model times, or for a small part of the model, the mark says enough.
    matters = sum(row.alone_ms or 0 for row in rows) > _NOTABLE_PART * (case.layers_ms or 0)
    floor_ms = case.dispatch_floor.median_ms
    if matters and floor_ms and not (case.tracing or case.method.floor_is_subtracted):
        yield Notice(
            "dispatch-floor",
            "Dispatch overhead dominates the Alone time of "
            f"{first_few([row.label for row in rows])}: even an empty call takes "
            f"{floor_ms * 1000:.1f} µs here, which is most of the time shown.",
            "Read it as an upper bound. To measure more than the overhead, raise --batch or "
            "--size.",
            layers=tuple(row.label for row in rows),
            value=floor_ms,
            cause="only-alone",
        )


def _copy_warnings(case: Case) -> Iterator[Notice]:
    least_ms = NOTABLE_SHARE * (case.layers_ms or 0)
    updates = [
        row for row in case.rows if row.kind in _UPDATES and not (row.on_floor or row.in_place)
    ]
    names = [row.label for row in updates if (row.alone_ms or 0) > least_ms]
    if names and not case.method.keeps_fusion:
        yield Notice(
            "copied-update",
            f"The Alone time of {first_few(names)} includes a copy of the array that is updated.",
            "If the array is an argument, donate it with donate_argnums to update it in place.",
            layers=tuple(names),
        )


def _paging_warnings(case: Case) -> Iterator[Notice]:
    def is_paging(timing: Timing, calls: int) -> bool:
        slowed = [
            (burst.page_faults or 0) * calls * PAGE_FAULT_MS > NOISY_SPREAD * sum(burst.samples_ms)
            for burst in timing.bursts
        ]
        return sum(slowed) > len(slowed) / 2

    layers = tuple(row.label for row in case.rows if is_paging(row.alone, row.calls or 1))
    names = (_WHOLE_MODEL, *layers) if is_paging(case.whole_model, 1) else layers
    if names:
        settings = " ".join(f"{name}={value}" for name, value in STEADY_ALLOCATOR.items())
        yield Notice(
            "page-faults",
            f"The time of {first_few(names)} includes page faults, from allocating fresh memory.",
            f"To time only the computation, on Linux, set {settings}",
            layers=layers,
        )


def _error_warnings(case: Case) -> Iterator[Notice]:
    forward = [row for row in case.rows if row.direction == FORWARD]
    errors = [(row.layer, row.error) for row in forward if row.error is not None]
    if not errors or errors[-1][1] < LARGE_ERROR:
        return
    # The largest error before each layer, and the layer that adds most to that.
    before = [0.0, *accumulate((error for _, error in errors), max)]
    worst = max(range(len(errors)), key=lambda index: errors[index][1] - before[index])
    (worst_layer, worst_error), (_, output_error) = errors[worst], errors[-1]
    advice = "Keep that layer in float32, or check how this device computes it."
    if case.quantize:
        advice = quantization_advice(case.rows)
    elif case.accelerator == "gpu":
        advice = "The GPU's results differ from the CPU's. Try float32, or another driver."
    elif case.method.errors_against_jax:
        advice = "The device's results differ from this machine's. Try without --delegate."
    yield Notice(
        "large-error",
        f"The output has an error of {output_error:.0%} against that of "
        f"{case.reference or 'JAX'}. The error grows most at {worst_layer}, from "
        f"{before[worst]:.1%} to {worst_error:.1%}.",
        advice,
        layers=(worst_layer,),
        value=output_error,
    )


def quantization_advice(rows: Sequence[Row]) -> str:
    """The layer where an error shows is not always the one that causes it."""
    ranked = sorted((row for row in rows if row.own_error), key=lambda row: -(row.own_error or 0))
    least = _NOTABLE_CAUSE * max((row.own_error or 0 for row in rows), default=0)
    causes = [row for row in ranked[:3] if (row.own_error or 0) >= max(least, _NOTABLE_ERROR)]
    if not causes:
        return (
            "Look for outliers in its input, calibrate on representative data, or try --quantize "
            "fp16."
        )
    sizes = ", ".join(f"{row.layer} gives an error of {row.own_error:.0%}" for row in causes)
    flags = " ".join(f"--keep-float {shlex.quote(row.layer)}" for row in causes)
    return f"As the only quantised layer, {sizes}. Try {flags}"
