"""Makes a `Case` of what the agent measured, with warnings for what is doubtful."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from jaxprof.attribution.tracing_slowdown import without_cost_of_events
from jaxprof.backends.tflite.deployable import Deployable
from jaxprof.backends.tflite.timing import gpu_facts
from jaxprof.backends.tflite.timing.in_model import InModelOps
from jaxprof.backends.tflite.timing.profiled_events import slice_times
from jaxprof.backends.tflite.timing.readings import Readings
from jaxprof.backends.tflite.timing.slice_rows import SliceResult, SliceRows
from jaxprof.errors import first_few
from jaxprof.hosts.board_state import slowdowns
from jaxprof.results.drift import without_drift
from jaxprof.results.profile import Case, Notice
from jaxprof.results.timing import Timing

# Slices round as the whole does, except where XNNPACK merges or quantises across ops.
_CHAIN_TOLERANCE = 0.02
# What the profiler's readings of the clock, in whole microseconds, can add to an op.
_MOST_MS_FOR_AN_EVENT = 0.003


def measured_case(deployable: Deployable, setting: Case, readings: Readings) -> Case:
    """`setting` is the deployable's case, with all that is known of the machine."""
    assert readings.opened and setting.deployment
    opened = readings.opened
    slice_rows = SliceRows(deployable, dict(_slice_results(deployable, readings)), readings.model_w)
    rows, tracing = slice_rows.rows(readings.times_alone), None
    if readings.profiles:
        rows, tracing = InModelOps(
            deployable, readings, slice_rows.owners, slice_rows.kernels
        ).fill(rows)
    floor, calibration = map(Timing.of, readings.probes)
    chained = [d.most for e in readings.first_events.values() for d in e.against_whole]
    error = deployable.conversion.error if deployable.conversion else None
    deployment = replace(
        setting.deployment,
        load_ms=round(opened.load_ms, 6),
        memory_peak_bytes=opened.memory_peak,
        memory_before_bytes=opened.memory_before,
        model_bytes=deployable.file.content.size,
        signature=deployable.signature,
        quantization=deployable.quantization,
        conversion_error=error if error is not None and math.isfinite(error) else None,
        measuring_ms=round(1000 * (time.monotonic() - readings.start), 3),
    )
    power = setting.power
    if power:
        power = replace(power, idle_w=readings.idle_w, model_w=readings.model_w)
    case = replace(
        setting,
        rows=rows,
        tracing=tracing,
        whole_model=replace(Timing.of(readings.whole), first_call_ms=opened.first_call_ms),
        dispatch_floor=floor,
        calibration=calibration,
        output_error=max((error for error in chained if error is not None), default=None),
        deployment=deployment,
        power=power,
        notes=[*setting.notes, *_notes(deployable, slice_rows)],
    )
    if tracing and tracing.is_paired:
        case = without_cost_of_events(without_drift(case), _MOST_MS_FOR_AN_EVENT)
    warnings = [*case.warnings, *_output_warnings(case, deployable, readings, slice_rows)]
    warnings += _device_warnings(case, readings)
    case = _note_missing_profiler(replace(case, warnings=warnings), readings)
    return gpu_facts.add_to(case, readings, slice_rows.owners) if readings.adapter else case


def _slice_results(deployable: Deployable, readings: Readings) -> Iterator[tuple[int, SliceResult]]:
    placement = readings.placement
    in_model = {} if readings.times_alone else slice_times(deployable, readings)
    for index, event in readings.first_events.items():
        bursts = readings.slices.get(index, [])
        ran_by = event.ran_by
        if placement and index in placement.on_gpu:
            ran_by = "gpu" if placement.is_certain else None
            if index in placement.refused:  # The slice ran on the CPU when it was alone.
                bursts = []
        yield (
            index,
            SliceResult(
                bursts=bursts,
                ran_by=ran_by,
                shapes={int(tensor): shape for tensor, shape in event.shapes.items()},
                errors={int(tensor): found for tensor, found in event.errors.items()},
                watts=readings.watts.get(index),
                time_ms=Timing.of(bursts).median_ms or in_model.get(index, 0.0),
            ),
        )


def _notes(deployable: Deployable, slice_rows: SliceRows) -> Iterator[str]:
    pairs = zip(deployable.slices, slice_rows.owners, strict=True)
    if groups := [owner for piece, owner in pairs if piece.is_group]:
        yield f"Ops that pass state to each other are timed as one group: {first_few(groups)}."
    references = deployable.conversion.references if deployable.conversion else []
    if (stride := max((entry["stride"] for entry in references), default=1)) > 1:
        yield (
            "The errors of large outputs are estimated from a sample of at least one value in "
            f"{stride}."
        )


def _note_missing_profiler(case: Case, readings: Readings) -> Case:
    if not (why := readings.no_profiler):
        return case
    message = f"There are no in-model times: {why.reason}."
    if readings.alone and not why.has_crashed:
        return replace(case, notes=[*case.notes, message])
    advice = "The ops were timed alone instead. --no-in-model does not try the profiler."
    return replace(case, warnings=[*case.warnings, Notice("no-profiler", message, advice)])


def _output_warnings(
    case: Case, deployable: Deployable, readings: Readings, slice_rows: SliceRows
) -> Iterator[Notice]:
    events = sorted(readings.first_events.items())
    # Inside a layer, a `where` may yet discard an infinity.
    last = {owner: index for index, owner in enumerate(slice_rows.owners)}
    outputs = set(deployable.graph.subgraph.outputs)
    not_finite = [i for i, event in events if event.is_finite is False]
    reaches_output = any(outputs.intersection(deployable.slices[i].outputs) for i in not_finite)
    if lost := [i for i, event in events if not all(d.finite for d in event.errors.values())]:
        yield Notice(
            "not-finite",
            f"From {slice_rows.owners[lost[0]]} on, the device gives NaN or infinity, unlike JAX.",
            "Those errors are shown as unknown. Try without --quantize or --delegate.",
            layers=(slice_rows.owners[lost[0]],),
        )
    elif reaches_output and (lost := [i for i in not_finite if i in last.values()]):
        yield Notice(
            "not-finite",
            f"{slice_rows.owners[lost[0]]} is the first layer to give a NaN or an infinity, and "
            "real data may take a different time.",
            "Give real data with --input FILE.npy.",
            layers=(slice_rows.owners[lost[0]],),
        )
    if (case.output_error or 0) > _CHAIN_TOLERANCE:
        yield Notice(
            "output-differs",
            f"The ops, run in order, differ from the whole model by {case.output_error:.0%}.",
            "The model may amplify rounding errors, or not be deterministic. Errors, and times "
            "that depend on the data, may differ too.",
            value=case.output_error,
        )


def _device_warnings(case: Case, readings: Readings) -> Iterator[Notice]:
    assert case.board and case.deployment
    if causes := slowdowns(readings.conditions):
        yield Notice(
            "throttled",
            f"The board was throttled during the run, by {first_few(causes)}.",
            "These times may be too long. Cool it, check its power supply, and run again.",
        )
    if case.board.cores and (case.threads or 1) > case.board.cores:
        yield Notice(
            "too-many-threads",
            f"{case.threads} threads ran on {case.board.cores} cores, and waited for each other.",
            f"Pass --threads {case.board.cores} or fewer.",
        )
    runners = {event.ran_by for event in readings.first_events.values()}
    if case.deployment.delegate and runners and not runners & {"external", None}:
        yield Notice(
            "delegate-unused",
            "The delegate loaded, but took none of the ops, so these are the CPU's times.",
            "Check which ops and types it supports. Many need --quantize int8 or fp16.",
        )
