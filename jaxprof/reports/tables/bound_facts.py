"""What stands below a table about a chip's limits: the lower bounds, the fit, and utilisation."""

from collections.abc import Iterator

from jaxprof.analysis.bounds import model_bound_ms, utilisation
from jaxprof.reports import units
from jaxprof.reports.sheet import Note
from jaxprof.results.profile import Case
from jaxprof.results.resources import Chip, Peaks


def totals(case: Case) -> Iterator[tuple[str, str]]:
    if chip := case.chip:
        layers = units.duration(sum(row.lower_bound_ms or 0.0 for row in case.rows))
        fused = units.duration(model_bound_ms(case, chip))
        yield "Lower bound", f"at least {layers} layer by layer, or {fused} if all were fused"
        yield "Fits", _fit(case, chip)
    if used := utilisation(case):
        peak = "the data sheet's peak" if used.chip else "the device's measured peak"
        if not used.chip and case.peaks and case.peaks.is_stated:
            peak = "the peak that the trace states"
        text = f"{'' if used.is_complete else 'at least '}{units.percent(used.model)} of {peak}"
        if recomputed := sum(row.recomputed_flops or 0 for row in case.rows):
            whole = units.percent(used.with_recomputed)
            text += f"; {whole} with the {units.count(recomputed)} FLOPs that are recomputed"
        yield "MFU", text


def _fit(case: Case, chip: Chip) -> str:
    memory = case.memory
    if not memory and chip.peaks == Peaks():  # Only an imported chip has no peaks.
        return "unknown: a CSV does not keep the model's memory"
    if not memory:
        return "unknown: the model could not be compiled here"
    if not chip.memory_bytes:
        return (
            f"unknown: it needs about {units.byte_count(memory.total)}, and the run does not "
            "record its device's memory"
        )
    room, fixed = f"{chip.memory_bytes / 2**30:g} GiB", memory.arguments + memory.outputs
    if fixed > chip.memory_bytes:
        return f"no: its arguments and results alone take {units.byte_count(fixed)}, of {room}"
    verdict = "probably" if memory.total <= chip.memory_bytes else "probably not"
    return f"{verdict}: an estimated {units.byte_count(memory.total)}, of {room}"


def notes(case: Case) -> Iterator[Note]:
    if not (chip := case.chip):
        return
    yield Note(
        f"These are lower bounds for one {chip.name}, from {chip.source}, and nothing was timed. "
        "A layer's bound is its FLOPs at the compute peak or its bytes at the bandwidth, "
        "whichever takes longer. Real times are often several times as long."
    )
    if any(row.is_layer and row.lower_bound_ms is None for row in case.rows):
        yield Note(f"{units.UNKNOWN} The layer's FLOPs, or the peak for its type, are unknown.")
