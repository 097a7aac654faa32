"""What stands below a table about a chip's limits: the lower bounds, the fit, and utilisation."""

from collections.abc import Iterator

from jaxprof.analysis.bounds import model_bound_ms, utilisation
from jaxprof.analysis.chips import FRACTION_VARIABLES
from jaxprof.reports import units
from jaxprof.reports.sheet import Note
from jaxprof.results.profile import Case
from jaxprof.results.resources import Chip, Peaks

# CUDA's context, libraries and compiled kernels need the rest of a GPU.
_MOST_FRACTION = 0.95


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
        text = f"{units.at_least(units.percent(used.model), used.is_complete)} of {peak}"
        if recomputed := sum(row.recomputed_flops or 0 for row in case.rows):
            whole = units.at_least(units.percent(used.with_recomputed), used.is_complete)
            text += f"; {whole} with the {units.count(recomputed)} FLOPs that are recomputed"
        yield "MFU", text


def _fit(case: Case, chip: Chip) -> str:
    memory = case.memory
    if not memory and chip.peaks == Peaks():  # Only an imported chip has no peaks.
        return "unknown: a CSV does not keep the model's memory"
    if not memory:
        return "unknown: the model could not be compiled here"
    if not chip.usable:
        return (
            f"unknown: it needs about {units.byte_count(memory.total)}, and the run does not "
            "record its device's memory"
        )
    room, fixed = usable_memory(chip), memory.arguments + memory.outputs
    if fixed > chip.usable:
        return f"no: its arguments and results alone take {units.byte_count(fixed)}, of {room}"
    verdict = "probably" if memory.total <= chip.usable else "probably not"
    return f"{verdict}: an estimated {units.byte_count(memory.total)}, of {room}"


def usable_memory(chip: Chip) -> str:
    """What a fit is judged against, as in "the 64.4 GB that JAX takes (75% of 80 GiB)"."""
    usable, whole = units.byte_count(chip.usable), f"{(chip.memory_bytes or 0) / 2**30:g} GiB"
    if chip.recorded_usable:
        of_all = f" (of {units.byte_count(chip.memory_bytes)})" if chip.memory_bytes else ""
        return f"the {usable} that the run could use{of_all}"
    if not chip.memory_fraction or chip.memory_fraction == 1:
        return f"{usable} ({whole})"
    return f"the {usable} that JAX takes ({100 * chip.memory_fraction:g}% of {whole})"


def how_to_get_more(chip: Chip) -> str | None:
    """The setting that gives JAX more of a GPU, unless it has all that is safe to take."""
    if not (chip.memory_bytes and chip.memory_fraction) or chip.memory_fraction >= _MOST_FRACTION:
        return None
    variable = chip.memory_variable or FRACTION_VARIABLES[-1]
    most = units.byte_count(int(_MOST_FRACTION * chip.memory_bytes))
    return f"With {variable}={_MOST_FRACTION}, JAX takes {most} of this GPU."


def _memory_advice(case: Case, chip: Chip) -> Iterator[Note]:
    if not (case.memory and chip.usable and chip.memory_bytes) or case.memory.total <= chip.usable:
        return
    if advice := how_to_get_more(chip):
        is_enough = case.memory.total <= _MOST_FRACTION * chip.memory_bytes
        verdict = (
            "The model would probably fit in that." if is_enough else "That is too little too."
        )
        yield Note(f"{advice} {verdict}")


def notes(case: Case) -> Iterator[Note]:
    if not (chip := case.chip):
        return
    yield Note(
        f"These are lower bounds for one {chip.name}, from {chip.source}, and nothing was timed. "
        "A layer's bound is its FLOPs at the compute peak or its bytes at the bandwidth, "
        "whichever takes longer. Real times are often several times as long."
    )
    yield from _memory_advice(case, chip)
    if any(row.is_layer and row.lower_bound_ms is None for row in case.rows):
        yield Note(f"{units.UNKNOWN} The layer's FLOPs, or the peak for its type, are unknown.")
