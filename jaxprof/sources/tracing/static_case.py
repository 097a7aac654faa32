"""Makes the rows of a layer graph, with what was measured of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxprof.analysis.energy import with_mean_power
from jaxprof.attribution.breakdown import with_hosts
from jaxprof.backends.xla.rounds import Measurement
from jaxprof.graph import cost
from jaxprof.graph.layers import Layer
from jaxprof.graph.memory import Footprint, footprints
from jaxprof.graph.settings import settings_of
from jaxprof.results.profile import BACKWARD, OPTIMIZER_ROW, UNUSED_ROW, Row, Tracing, most, total
from jaxprof.results.timing import Timing, summed
from jaxprof.sources.tracing.tracer import Prepared

Errors = Mapping[Layer, tuple[float, float]]


def layer_rows(
    prepared: Prepared, measurement: Measurement | None = None, errors: Errors | None = None
) -> tuple[list[Row], Tracing | None]:
    """The tracing's timeline is renumbered to fit them."""
    layers, parameters = prepared.graph.layers, prepared.parameters()
    counts = cost.parameters_by_layer(layers, parameters)
    held = footprints(prepared.graph, prepared.cotangents)
    parts = [_row(index, layer, counts[layer], held[layer]) for index, layer in enumerate(layers)]
    in_model = measurement.in_model if measurement else None
    if measurement:
        parts = [
            _measured(row, layer, measurement, errors or {})
            for row, layer in zip(parts, layers, strict=True)
        ]
    if in_model:
        parts += in_model.breakdown.bracket_rows(len(parts), counted=0)
    if unused := sum(value.size for value in parameters) - sum(counts.values()):
        parts += [Row(len(parts), UNUSED_ROW, "weights", calls=0, params=unused, flops=0, bytes=0)]

    groups: dict[str, list[Row]] = {}
    for part in parts:
        groups.setdefault(part.label, []).append(part)
    merged = sorted(map(_merged, groups.values()), key=lambda row: row.index)
    rows = with_hosts([replace(row, index=index) for index, row in enumerate(merged)])
    if not in_model:
        return rows, None
    indices = {row.label: row.index for row in rows}
    numbers = [indices[part.label] for part in parts]
    spans = [replace(span, row=numbers[span.row]) for span in in_model.tracing.timeline]
    return rows, replace(in_model.tracing, timeline=spans)


def _row(index: int, layer: Layer, parameters: int, held: Footprint) -> Row:
    """Both of a layer's passes show the shapes and settings that it has in the model."""
    piece, origin = layer.piece, layer.origin or layer
    flops = cost.flops(piece.ops)
    shown = [] if layer.name == OPTIMIZER_ROW else origin.piece.inputs
    return Row(
        index=index,
        layer=layer.name,
        kind=layer.kind,
        path=list(layer.path),
        operation=layer.operation,
        occurrence=layer.occurrence,
        direction=layer.direction,
        calls=layer.calls,
        input_shapes=[list(value.shape) for value in shown if not value.weights],
        output_shapes=[list(value.shape) for value in origin.piece.outputs],
        compute_dtype=cost.compute_dtype(piece),
        params=parameters,
        flops=None if flops is None else flops * layer.calls,
        bytes=cost.bytes_moved(piece) * layer.calls,
        mnk=cost.matrix_sizes(origin.piece),
        settings=settings_of(origin),
        weight_bytes=held.weights,
        output_bytes=held.outputs,
        saved_bytes=held.saved,
        live_bytes=held.live,
    )


def _measured(row: Row, layer: Layer, measurement: Measurement, errors: Errors) -> Row:
    if measurement.alone_on_device:
        on_device, on_host = measurement.alone_on_device[layer], measurement.alone[layer]
        row = replace(row, alone=on_device, alone_on_host=on_host)
    elif measurement.alone:
        row = replace(row, alone=measurement.alone[layer])
    if (temporaries := measurement.temporaries.get(layer)) is not None:
        row = replace(row, temp_bytes=temporaries, live_bytes=(row.live_bytes or 0) + temporaries)
    if layer in errors:
        row = replace(row, error=errors[layer][0], max_error=errors[layer][1])
    if (draw := measurement.draw) and draw.power and draw.power.model_w:
        watts = draw.layers.get(layer)
        row = replace(row, watts=watts or draw.power.model_w, watts_estimated=watts is None)
    in_model = measurement.in_model
    return in_model.breakdown.layers[layer].added_to(row) if in_model else row


def _merged(parts: Sequence[Row]) -> Row:
    """A remat's recomputation, and what JAX lifts out of a scan, run apart from the rest."""
    if len(parts) == 1:
        return parts[0]
    last_or_first = 1 if parts[0].direction == BACKWARD else -1
    place = max(parts, key=lambda row: (row.calls, last_or_first * row.index))
    main = max(parts, key=lambda row: (row.flops or 0, row.bytes))
    in_model = [row for row in parts if row.in_model_ms is not None]
    is_lost = main.in_model_ms is None and not main.fused_into
    on_host = [row.alone_on_host for row in parts if row.alone_on_host]

    merged = replace(
        main,
        index=place.index,
        calls=place.calls,
        params=total(row.params for row in parts),
        flops=total(row.flops for row in parts),
        bytes=total(row.bytes for row in parts),
        weight_bytes=most(row.weight_bytes for row in parts),
        output_bytes=most(row.output_bytes for row in parts),
        temp_bytes=most(row.temp_bytes for row in parts),
        saved_bytes=most(row.saved_bytes for row in parts),
        live_bytes=most(row.live_bytes for row in parts),
        alone=_sum_of([row.alone for row in parts]),
        alone_on_host=_sum_of(on_host) if on_host else None,
        kernels=[kernel for row in parts for kernel in row.kernels],
    )
    if in_model and not is_lost and (main.in_model_ms is not None or any(merged.kernels)):
        bursts = summed([row.in_model.bursts for row in in_model if row.in_model.bursts], False)
        time_ms = round(sum(row.in_model_ms or 0 for row in in_model), 6)
        merged = replace(merged, in_model_ms=time_ms, in_model=Timing.of(bursts))
    return with_mean_power(merged, parts)


def _sum_of(timings: Sequence[Timing]) -> Timing:
    return replace(
        Timing.of(summed([timing.bursts for timing in timings], by_rank=True)),
        compile_ms=total(timing.compile_ms for timing in timings),
        compile_cached=timings[0].compile_cached,
        first_call_ms=total(timing.first_call_ms for timing in timings),
    )
