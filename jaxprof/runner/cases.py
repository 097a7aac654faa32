"""Makes a `Case` of a prepared model, and adds what was measured to it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.analysis.trust import assess
from jaxprof.errors import first_few
from jaxprof.graph import cost
from jaxprof.graph.layers import Layer
from jaxprof.results.machine import usable_cores
from jaxprof.results.profile import UNUSED_ROW, Case, Notice, Row, format_shape
from jaxprof.runner.input_checks import describe_inputs
from jaxprof.runner.tracing import Prepared
from jaxprof.sources.notation import FLOAT_DTYPES
from jaxprof.xla.devices import Device
from jaxprof.xla.precision import uses_tf32
from jaxprof.xla.rounds import Measurement

# Fusion and TF32 change rounding. These are well above that, and well below a wrong result.
_OUTPUT_TOLERANCE = {"bfloat16": 0.2, "float16": 0.05}
_USUAL_OUTPUT_TOLERANCE = 0.02


def static_case(prepared: Prepared) -> Case:
    """All that is known of a case without running it."""
    layers, parameters = prepared.graph.layers, prepared.parameters()
    counts = cost.parameters_by_layer(layers, parameters)
    rows = [_row(index, layer, counts[layer]) for index, layer in enumerate(layers)]
    if unused := sum(value.size for value in parameters) - sum(counts.values()):
        rows.append(Row(len(rows), UNUSED_ROW, "weights", calls=0, params=unused, flops=0, bytes=0))

    model, inputs = prepared.model, prepared.inputs
    if prepared.is_one_example:
        inputs = inputs.with_batch_axis()
    size = [inputs.main_shape[axis] for axis in inputs.size_axes]
    is_features = len(inputs.main_shape) == 2 and inputs.shapes[0].dtype.name in FLOAT_DTYPES
    return Case(
        rows,
        batch=prepared.variant.batch or inputs.batch,
        size=format_shape(size) if size and (prepared.variant.size or not is_features) else None,
        dtype=prepared.variant.dtype or _main_dtype(rows),
        framework=model.framework,
        mode=model.mode,
        weights="model" if model.weights.origin == "none" and parameters else model.weights.origin,
        inputs=describe_inputs(prepared.inputs),
        warnings=[
            *prepared.warnings,
            *_left_out_of_batch(prepared),
            *_dtype_mismatch(rows, prepared.variant.dtype),
        ],
    )


def measured_case(prepared: Prepared, device: Device, measurement: Measurement) -> Case:
    case, layers, in_model = static_case(prepared), prepared.graph.layers, measurement.in_model
    rows = [_timed(row, layer, measurement) for row, layer in zip(case.rows, layers, strict=False)]
    if in_model:
        rows += in_model.breakdown.bracket_rows(len(rows), counted=0)
    rows += [replace(unused, index=len(rows)) for unused in case.rows[len(layers) :]]
    case = replace(
        case,
        rows=rows,
        device=device.label,
        device_name=device.name,
        location="local",
        runtime="xla",
        threads=usable_cores() if device.platform == "cpu" else None,
        whole_model=measurement.whole_model,
        dispatch_floor=measurement.dispatch_floor,
        calibration=measurement.calibration,
        output_error=measurement.outputs.error if measurement.outputs else None,
        tracing=in_model.tracing if in_model else None,
        tf32=uses_tf32(prepared.graph, device),
        warnings=[
            *case.warnings,
            *_wrong_outputs(case, measurement),
            *measurement.warnings,
            *(in_model.warnings if in_model else ()),
        ],
    )
    return assess(case)


def _timed(row: Row, layer: Layer, measurement: Measurement) -> Row:
    if measurement.alone_on_device:
        on_device, on_host = measurement.alone_on_device[layer], measurement.alone[layer]
        row = replace(row, alone=on_device, alone_on_host=on_host)
    elif measurement.alone:
        row = replace(row, alone=measurement.alone[layer])
    in_model = measurement.in_model
    return in_model.breakdown.layers[layer].added_to(row) if in_model else row


def _row(index: int, layer: Layer, parameters: int) -> Row:
    piece = layer.piece
    flops = cost.flops(piece.ops)
    return Row(
        index=index,
        layer=layer.name,
        kind=layer.kind,
        path=list(layer.path),
        operation=layer.operation,
        occurrence=layer.occurrence,
        calls=layer.calls,
        input_shapes=[list(value.shape) for value in piece.inputs if not value.weights],
        output_shapes=[list(value.shape) for value in piece.outputs],
        compute_dtype=cost.compute_dtype(piece),
        params=parameters,
        flops=None if flops is None else flops * layer.calls,
        bytes=cost.bytes_moved(piece) * layer.calls,
    )


def _main_dtype(rows: Sequence[Row]) -> str | None:
    work: Counter[str | None] = Counter()
    for row in rows:
        work[row.compute_dtype] += row.flops or 0
    return work.most_common(1)[0][0]


def _left_out_of_batch(prepared: Prepared) -> Iterator[Notice]:
    if (
        prepared.variant.batch
        and prepared.inputs.batch is None
        and len(prepared.inputs.main_shape) > 1
    ):
        yield Notice(
            "mixed-batch",
            "The inputs differ in axis 0, so --batch resized only those that are like the first.",
            "Check the shapes in the header. If they are wrong, give each with --input.",
        )


def _dtype_mismatch(rows: Sequence[Row], asked: str | None) -> Iterator[Notice]:
    others = [
        row for row in rows if row.compute_dtype in FLOAT_DTYPES and row.compute_dtype != asked
    ]
    if asked and others:
        others.sort(key=lambda row: -(row.flops or 0))
        yield Notice(
            "dtype-mismatch",
            f"{first_few([row.layer for row in others])} computed in "
            f"{others[0].compute_dtype}, not in {asked}.",
            "The model fixes that dtype itself, or closes over weights that --dtype cannot reach. "
            f"If it has a dtype argument, pass --arg dtype={asked}.",
        )


def _wrong_outputs(case: Case, measurement: Measurement) -> Iterator[Notice]:
    check = measurement.outputs
    if check and not check.is_finite:
        yield Notice(
            "not-finite",
            "The model's output holds NaN or infinity, and real data may take a different time.",
            "Give real data with --input FILE.npy, and trained weights with --weights.",
        )
    tolerance = _OUTPUT_TOLERANCE.get(case.dtype or "", _USUAL_OUTPUT_TOLERANCE)
    if check and check.error and check.error > tolerance:
        yield Notice(
            "output-differs",
            f"The layers, run in order, differ from the whole model by {check.error:.0%}.",
            "The model may magnify rounding errors, or not be deterministic. "
            "Times that depend on the data may differ too.",
        )
