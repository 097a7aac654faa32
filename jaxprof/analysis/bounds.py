"""The least time that a chip's peaks allow, and how much of its arithmetic a case uses."""

from dataclasses import dataclass, replace

from jaxprof.analysis.chips import CHIPS, chip_named, chip_of, with_memory_settings
from jaxprof.analysis.roofline import arithmetic_of
from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.profile import FORWARD, Case, Row
from jaxprof.results.resources import Chip, Peaks
from jaxprof.results.store import RunStore


def find_chip(text: str, store: RunStore) -> Chip:
    """A name from the table, or else a saved run, whose measured peaks stand for its device."""
    return with_memory_settings(chip_named(text) or _chip_of_run(text, store))


def _chip_of_run(text: str, store: RunStore) -> Chip:
    try:
        run = store.load(text)
    except RequestError as error:
        raise RequestError(
            f"--for '{text}' is neither a known chip nor a run. {error.cause}",
            f"{did_you_mean(text, CHIPS)}Choose {', '.join(CHIPS)}, or a run of `jaxprof layers`.",
        ) from None
    cases = [case for case in run.cases if case.peaks]
    if not cases:
        raise RequestError(
            f"{text} has no measured peak rates for its device.", "Give a run of `jaxprof layers`."
        )
    if len({(case.device, case.threads) for case in cases}) > 1:
        raise RequestError(f"{text} has several devices.", f"Choose one, as in {text}@0.")
    first, all_peaks = cases[0], [case.peaks for case in cases if case.peaks]
    rates = {dtype: rate for peaks in all_peaks for dtype, rate in peaks.flops_per_s.items()}
    known, recorded = chip_of(first.device_name), first.device_memory
    chip = Chip(
        first.device_name or first.device or "that device",
        f"the peaks of run {run.id or text}",
        replace(max(all_peaks, key=lambda peaks: len(peaks.bandwidths)), flops_per_s=rates),
        known.memory_bytes if known else None,
        known.memory_fraction if known else None,
    )
    if not recorded or (known and first.is_on_gpu):  # JAX's part of a GPU goes by today's settings.
        return chip
    return replace(
        chip, memory_bytes=recorded.total, memory_fraction=None, recorded_usable=recorded.usable
    )


def with_bounds(case: Case, chip: Chip) -> Case:
    rows = [replace(row, lower_bound_ms=_lower_bound_ms(row, chip.peaks)) for row in case.rows]
    return replace(case, rows=rows, chip=chip)


def _lower_bound_ms(row: Row, peaks: Peaks) -> float | None:
    compute_ms, memory_ms = _compute_ms(row, row.flops, peaks), _memory_ms(row, row.bytes, peaks)
    if not row.is_layer or memory_ms is None or (compute_ms is None and row.mnk):
        return None
    return max(compute_ms or 0.0, memory_ms)


def model_bound_ms(case: Case, chip: Chip) -> float | None:
    """Fusion can keep activations on the chip, but all FLOPs are done and all weights read."""
    if chip.peaks == Peaks():  # A CSV names its chip, but has no peaks.
        return None
    compute_ms = sum(_compute_ms(row, row.flops, chip.peaks) or 0.0 for row in case.rows)
    memory_ms = sum(
        _memory_ms(row, min(row.weight_bytes or 0, row.bytes or 0), chip.peaks) or 0.0
        for row in case.rows
        if row.direction == FORWARD
    )
    return max(compute_ms, memory_ms)


def _compute_ms(row: Row, flops: int | None, peaks: Peaks) -> float | None:
    if flops == 0:
        return 0.0
    peak = peaks.compute(arithmetic_of(row))
    return 1000 * flops / peak if flops and peak else None


def _memory_ms(row: Row, size: int | None, peaks: Peaks) -> float | None:
    rate = peaks.bandwidth((size or 0) // (row.calls or 1))
    return 1000 * size / rate if size is not None and rate else None


@dataclass(frozen=True)
class Utilisation:
    """The time that FLOPs would take at the peak for their type, over the model's time."""

    model: float
    with_recomputed: float
    chip: Chip | None  # if the peaks are a data sheet's
    is_complete: bool  # False if some layer's FLOPs, or the peak for its type, are unknown


def utilisation(case: Case) -> Utilisation | None:
    chip = chip_of(case.device_name)
    peaks = chip.peaks if chip else case.peaks
    if not (case.model_ms and peaks):
        return None
    rows, whole_ms = [row for row in case.rows if row.is_layer], case.model_ms * (case.devices or 1)
    times = [_compute_ms(row, row.flops, peaks) for row in rows]
    recomputed_ms = sum(_compute_ms(row, row.recomputed_flops, peaks) or 0.0 for row in rows)
    if not (all_ms := sum(filter(None, times))):
        return None
    lacking = [row for row, ms in zip(rows, times, strict=True) if ms is None]
    is_complete = not any(row.flops is None or row.mnk for row in lacking)
    return Utilisation(
        model=(all_ms - recomputed_ms) / whole_ms,
        with_recomputed=all_ms / whole_ms,
        chip=chip,
        is_complete=is_complete,
    )
