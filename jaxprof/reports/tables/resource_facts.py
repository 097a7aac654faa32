"""What stands below a table about the device's peaks, energy and errors."""

from collections.abc import Collection, Iterator, Sequence

from jaxprof.analysis.column_names import need_power
from jaxprof.analysis.flop_totals import flop_total
from jaxprof.analysis.usage import gflops_per_watt
from jaxprof.reports import units
from jaxprof.reports.sheet import Note
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.profile import SAMPLED_VALUES, Case, Row

_NEED_PEAKS = ("peak", "bound")


def totals(case: Case, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """`names` are the columns shown."""
    if case.peaks and any(name in names for name in _NEED_PEAKS):
        rates = [
            f"{units.giga(x)} GFLOP/s in {dtype}" for dtype, x in case.peaks.flops_per_s.items()
        ]
        for bandwidth in case.peaks.bandwidths:
            size = f" at {bandwidth.size >> 20} MiB" if bandwidth.size else ""
            rates.append(f"{units.giga(bandwidth.bytes_per_s)} GB/s{size}")
        if case.peaks.is_stated:
            rates.append("as the trace states them")
        if case.mesh and case.mesh.shares_cores:
            rates.append("for one device's share of the cores")
        yield "Peaks", ", ".join(rates)
    if "flop_rate" in names and case.model_ms and (flops := flop_total(case.rows)) and flops.known:
        rate = units.at_least(units.giga(1000 * flops.known / case.model_ms), flops.is_complete)
        scope = " on all devices" if case.mesh else ""
        yield (
            "Achieved",
            f"{rate} GFLOP/s{scope}: {flops_text(case.rows)} FLOPs in the whole model's time",
        )
    if case.power:
        yield "Energy", energy(case)


def flops_text(rows: Sequence[Row]) -> str:
    flops = flop_total(rows)
    return units.at_least(units.count(flops.known), flops.is_complete) if flops else units.UNKNOWN


def energy(case: Case) -> str:
    power = case.power
    assert power
    draw = f"{units.power(power.model_w)} on {power.source}"
    draw += f", of which the idle draw is {units.power(power.idle_w)}"
    if power.is_assumed:
        draw = f"an assumed {power.model_w:g} W"
    facts = [f"{units.energy(case.energy_mj)} a call, at {draw}"]
    if case.energy_mj and (case.batch or 1) > 1:
        facts.append(f"{units.energy(case.energy_mj / (case.batch or 1))} an example")
    flops = flop_total(case.rows)
    if flops and (efficiency := gflops_per_watt(flops.known, case.energy_mj)):
        rate = units.at_least(units.number(efficiency), flops.is_complete)
        facts.append(f"{rate} GFLOP/s per watt")
    return "; ".join(facts)


def is_rated_alone(case: Case) -> bool:
    """Whether the rates come from the times alone, while the table's main time is In model."""
    return bool(case.tracing and case.has_alone)


def notes(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[Note]:
    if any(name in names for name in _NEED_PEAKS):
        yield Note(
            "Of peak is FLOP/s or GB/s as a share of the device's peak, whichever is higher, and "
            "Bound says which. launch means that starting the layer costs more than running it."
            if case.peaks
            else "This run has no peak rates for its device, so Of peak is unknown.",
            is_legend=case.peaks is not None,
        )
        if case.peaks and is_rated_alone(case):
            yield Note("Of peak goes by each layer's Alone time.", is_legend=True)
    if "error" in names:
        yield from _error_notes(case, rows)
    if need_power(names) or (case.board and case.location != "local"):
        yield from _energy_notes(case, rows)


def _error_notes(case: Case, rows: Sequence[Row]) -> Iterator[Note]:
    if all(row.error is None for row in case.rows):
        yield Note(
            "There are no errors to show: they need an earlier device or dtype in the same run."
        )
    elif case.method.errors_against_jax:
        yield Note(
            "Error is the RMS difference from JAX over the RMS of JAX's values, at the layer's "
            "output on the device. It includes what earlier layers added.",
            is_legend=True,
        )
        if any(row.error is None and row.is_layer and row.alone_ms for row in rows):
            yield Note(
                f"Error is {units.UNKNOWN} where no tensor on the device holds that output.",
                is_legend=True,
            )
    else:
        which = f" ({case.reference})" if case.reference else ""
        yield Note(
            f"Error is the RMS difference from the first case{which} over the RMS of "
            f"its values, estimated from up to {SAMPLED_VALUES:,} of each output. It includes what "
            "earlier layers added.",
            is_legend=True,
            topic="error",
        )


def no_energy(case: Case) -> str:
    reason = case.energy_missing or "this run was measured without --energy"
    if case.board and case.location != "local" and not case.energy_missing:
        reason = "no power sensor could be read on this board"
    return f"There is no energy to show: {reason}. --power WATTS assumes a figure."


def _energy_notes(case: Case, rows: Sequence[Row]) -> Iterator[Note]:
    if not case.power:
        yield Note(no_energy(case))
    elif case.power.is_assumed:
        yield Note(
            f"{ESTIMATE_MARK} An assumption, not a reading: the time multiplied by the watts of "
            "--power.",
            is_legend=True,
        )
    else:
        chip = f"the whole {'GPU' if case.is_on_gpu else 'CPU'}'s"
        scope = (
            "the total of the board's sensors" if case.board and case.location != "local" else chip
        )
        yield Note(
            f"Energy is {scope} while it repeats the layer, including idle power.", is_legend=True
        )
        if any(row.watts_estimated for row in rows):
            yield Note(
                f"{ESTIMATE_MARK} An estimate: the layer's time at the whole model's power.",
                is_legend=True,
            )
    if case.power and case.tracing and any(row.alone_ms for row in rows):
        yield Note(
            "Energy uses each layer's Alone time, so the rows need not add up to the model's.",
            is_legend=True,
        )
