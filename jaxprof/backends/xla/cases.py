"""Makes a `Case` of a traced model and what XLA measured of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jaxprof.attribution.breakdown import with_hosts
from jaxprof.attribution.traffic import large_replicated_arrays, with_silent_rows
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.numerics import Errors, NotFinite, uses_tf32
from jaxprof.backends.xla.profiling.in_model import InModel
from jaxprof.backends.xla.runtime import NAME
from jaxprof.backends.xla.timing.rounds import Measurement
from jaxprof.graph.device_costs import part_of_bytes, split_of
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.memory import whole_bytes
from jaxprof.graph.ops import Counts
from jaxprof.graph.shardings import Shardings
from jaxprof.results.communication import Mesh, MeshDevice, Span
from jaxprof.results.machine import usable_cores
from jaxprof.results.method import LAYERS_ON_XLA, Clock
from jaxprof.results.profile import IDLE_ROW, Case, Notice, Row, Tracing
from jaxprof.results.timing import Timing
from jaxprof.sources.tracing.departures import departure
from jaxprof.sources.tracing.static_case import parts_of, rows_of, static_case
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.weights.weight_tree import PARAMETERS

# Fusion and TF32 change rounding. These tolerances are above that, and far below a wrong result.
_OUTPUT_TOLERANCE = {"bfloat16": 0.2, "float16": 0.05}
_USUAL_OUTPUT_TOLERANCE = 0.02


def on_device(case: Case, device: Device) -> Case:
    return replace(
        case,
        device=device.label,
        device_name=device.name,
        location="local",
        runtime=NAME,
        method=LAYERS_ON_XLA,
        threads=(device.threads or usable_cores()) if device.platform == "cpu" else None,
        devices=len(device.members),
    )


def unmeasured_case(traced: TracedModel, device: Device) -> Case:
    return replace(
        on_device(static_case(traced), device),
        compiler_options={name: str(x) for name, x in traced.graph.compiler_options.items()},
        mesh=_mesh(traced, device.shardings, device.platform) if device.shardings else None,
    )


def _mesh(traced: TracedModel, shardings: Shardings, platform: str) -> Mesh:
    weights = zip(traced.model.weights.items, traced.graph.block.inputs, strict=False)
    known = {value: weight for weight, value in weights if value in shardings.known}
    replicated = {
        "/".join(weight.path) or weight.collection: value.nbytes
        for value, weight in known.items()
        if weight.collection == PARAMETERS and shardings.of(value).is_fully_replicated
    }
    held = sum(map(shardings.device_bytes, set(known).intersection(traced.parameters())))
    return Mesh(
        axes=shardings.axes,
        members=[],
        shares_cores=platform == "cpu",
        replicated=large_replicated_arrays(replicated, held),
    )


def traced_case(traced: TracedModel, device: Device, in_model: InModel) -> Case:
    """The case of a program that a job ran. The shardings between its layers are unknown."""
    case = replace(static_case(traced), device=device.label, device_name=device.name)
    rows, tracing, members = _rows(traced, {}, in_model, lambda row, layer: row)
    mesh = None
    if shardings := traced.graph.shardings:
        unknown: dict[str, Any] = dict.fromkeys(("device_flops", "device_bytes", "live_bytes"))
        rows = [replace(row, **unknown, output_bytes=None, saved_bytes=None) for row in rows]
        if tracing and not members:  # Other processes have the mesh's other devices.
            compute_ms = sum(row.compute_ms or 0.0 for row in rows if row.layer != IDLE_ROW)
            members = [MeshDevice(device.label, round(compute_ms, 6), timeline=tracing.timeline)]
            tracing = replace(tracing, timeline=[])
        mesh = replace(_mesh(traced, shardings, device.platform), members=members)
    return replace(
        case,
        rows=rows,
        location="local",
        runtime=NAME,
        method=LAYERS_ON_XLA,
        tracing=tracing,
        devices=shardings.mesh.size if shardings else 1,
        mesh=mesh,
        compiler_options={name: str(x) for name, x in traced.graph.compiler_options.items()},
        tf32=uses_tf32(traced.graph, device),
        warnings=[*case.warnings, *in_model.warnings],
    )


def measured_case(
    traced: TracedModel,
    device: Device,
    measurement: Measurement,
    errors: Errors,
    reference: str | None,
) -> Case:
    case = unmeasured_case(traced, device)
    in_model, reading = measurement.in_model, measurement.power
    add_measurement = partial(_with_measurement, measurement=measurement, errors=errors)
    rows, tracing, members = _rows(traced, measurement.counts, in_model, add_measurement)
    clock = Clock.DEVICE if measurement.alone_on_device else Clock.HOST
    return replace(
        case,
        rows=rows,
        method=replace(case.method, clock=clock),
        memory=measurement.memory,
        reference=reference,
        power=reading.power if reading else None,
        energy_missing=reading.missing if reading else None,
        whole_model=measurement.whole_model,
        dispatch_floor=measurement.dispatch_floor,
        calibration=measurement.calibration,
        output_error=measurement.outputs.error if measurement.outputs else None,
        tracing=tracing,
        mesh=replace(case.mesh, members=members) if case.mesh else None,
        peaks=in_model.stated_peaks if in_model else None,
        loops=in_model.loops if in_model else [],
        tf32=uses_tf32(traced.graph, device),
        warnings=[
            *case.warnings,
            *_resharded_state(traced.graph),
            *_wrong_outputs(case, measurement),
            *measurement.warnings,
            *(in_model.warnings if in_model else ()),
        ],
    )


def _rows(
    traced: TracedModel,
    counts: Counts,
    in_model: InModel | None,
    add_measurement: Callable[[Row, Layer], Row],
) -> tuple[list[Row], Tracing | None, list[MeshDevice]]:
    """The rows, and the tracing and the mesh's devices with timelines that point to the rows.

    `add_measurement` gives a layer's row every figure but the times in the model.
    """
    shardings, layers = traced.graph.shardings, traced.graph.layers
    unmeasured = parts_of(traced, counts, shardings.device_bytes if shardings else whole_bytes)
    parts = list(map(add_measurement, unmeasured, layers))
    if shardings:
        parts = list(map(partial(_with_device_costs, shardings), parts, layers))
    if not in_model:
        return rows_of(parts, traced), None, []
    parts = [
        in_model.breakdown.layers[x].added_to(row) for row, x in zip(parts, layers, strict=True)
    ]
    parts += in_model.breakdown.bracket_rows(len(parts), counted=0)
    rows = with_hosts(rows_of(parts, traced))
    indices = {row.label: row.index for row in rows}

    def renumbered(spans: list[Span]) -> list[Span]:
        return [replace(span, row=indices[parts[span.row].label]) for span in spans]

    return (
        with_silent_rows(rows) if shardings and in_model.tracing.is_complete else rows,
        replace(in_model.tracing, timeline=renumbered(in_model.tracing.timeline)),
        [replace(each, timeline=renumbered(each.timeline)) for each in in_model.members],
    )


def _with_device_costs(shardings: Shardings, row: Row, layer: Layer) -> Row:
    flops, moved = row.flops, row.bytes
    if flops:
        flops //= split_of(layer.piece, shardings)
    if moved:
        moved = round(moved * part_of_bytes(layer.piece, shardings))
    return replace(row, device_flops=flops, device_bytes=moved)


def _with_measurement(row: Row, layer: Layer, measurement: Measurement, errors: Errors) -> Row:
    if measurement.alone and layer not in measurement.alone:
        row = replace(row, alone=Timing(median_ms=0.0))
    elif measurement.alone_on_device:
        on_device, on_host = measurement.alone_on_device[layer], measurement.alone[layer]
        row = replace(row, alone=on_device, alone_on_host=on_host)
    elif measurement.alone:
        row = replace(row, alone=measurement.alone[layer])
    if (temporaries := measurement.temporaries.get(layer)) is not None:
        row = replace(row, temp_bytes=temporaries, live_bytes=(row.live_bytes or 0) + temporaries)
    if layer in errors:
        error, max_error = errors[layer]
        row = replace(row, error=error, max_error=max_error)
    if (reading := measurement.power) and reading.power and reading.power.model_w:
        watts = reading.layers.get(layer)
        row = replace(row, watts=watts or reading.power.model_w, watts_estimated=watts is None)
    return row


def _resharded_state(graph: LayerGraph) -> Iterator[Notice]:
    shardings = graph.shardings
    if shardings and any(
        old.is_like(new)
        and not shardings.of(old).is_equivalent_to(shardings.of(new), len(old.shape))
        for old, new in graph.whole.input_output_aliases.items()
    ):
        yield departure(
            "resharded-state",
            "Its donated state comes back with a different sharding, so this measures the first "
            "call of your loop. Later calls run a different program.",
            "Set jit's out_shardings to the shardings that the state comes in with.",
        )


def _wrong_outputs(case: Case, measurement: Measurement) -> Iterator[Notice]:
    check = measurement.outputs
    advice = "Give real data with --input FILE.npy, and trained weights with --weights."
    if case.dtype == "float16":
        advice = f"float16 overflows above 65,504, so try bfloat16. {advice}"
    found = measurement.values.first_not_finite
    # A solver, say, fills its buffers with infinities, and overwrites those that it uses.
    if found and (found.kind is NotFinite.NAN or not check or not check.is_finite):
        message = (
            f"{found.layer} is the first layer to give {found.kind.value}, "
            "and real data may take a different time."
        )
        yield Notice("not-finite", message, advice, layers=(found.layer,))
    elif check and not check.is_finite:
        message = (
            "The model's output holds NaN or infinity, and real data may take a different time."
        )
        yield Notice("not-finite", message, advice)
    tolerance = _OUTPUT_TOLERANCE.get(case.dtype or "", _USUAL_OUTPUT_TOLERANCE)
    if check and check.error and check.error > tolerance:
        yield Notice(
            "output-differs",
            f"The layers, run in order, differ from the whole model by {check.error:.0%}.",
            "The model may amplify rounding errors, or not be deterministic. Times that depend on "
            "the data may differ too.",
            value=check.error,
        )
