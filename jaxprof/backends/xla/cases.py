"""Makes a `Case` of a prepared model, and adds what was measured to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxprof.analysis.dtypes import main_dtype
from jaxprof.analysis.trust import assess
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.precision import uses_tf32
from jaxprof.backends.xla.rounds import Measurement
from jaxprof.errors import first_few
from jaxprof.results.machine import usable_cores
from jaxprof.results.profile import Case, Notice, Row, format_shape
from jaxprof.sources.notation import FLOAT_DTYPES
from jaxprof.sources.tracing.input_checks import describe_inputs
from jaxprof.sources.tracing.static_case import Errors, layer_rows
from jaxprof.sources.tracing.tracer import Prepared

# Fusion and TF32 change rounding. These are well above that, and well below a wrong result.
_OUTPUT_TOLERANCE = {"bfloat16": 0.2, "float16": 0.05}
_USUAL_OUTPUT_TOLERANCE = 0.02


def static_case(prepared: Prepared) -> Case:
    """All that is known of a case without running it."""
    rows = layer_rows(prepared)[0]
    model, inputs = prepared.model, prepared.inputs
    if prepared.is_one_example:
        inputs = inputs.with_batch_axis()
    size = [inputs.main_shape[axis] for axis in inputs.size_axes]
    is_features = len(inputs.main_shape) == 2 and inputs.shapes[0].dtype.name in FLOAT_DTYPES
    return Case(
        rows,
        batch=prepared.variant.batch or inputs.batch,
        size=format_shape(size) if size and (prepared.variant.size or not is_features) else None,
        dtype=prepared.variant.dtype or main_dtype(rows),
        framework=model.framework,
        mode=model.mode,
        weights="model"
        if model.weights.origin == "none" and prepared.parameters()
        else model.weights.origin,
        inputs=describe_inputs(prepared.inputs),
        warnings=[
            *prepared.warnings,
            *_left_out_of_batch(prepared),
            *_dtype_mismatch(rows, prepared.variant.dtype),
        ],
    )


def unmeasured_case(prepared: Prepared, device: Device) -> Case:
    return replace(
        static_case(prepared),
        device=device.label,
        device_name=device.name,
        location="local",
        runtime="xla",
        threads=(device.threads or usable_cores()) if device.platform == "cpu" else None,
    )


def measured_case(
    prepared: Prepared,
    device: Device,
    measurement: Measurement,
    errors: Errors,
    reference: str | None,
) -> Case:
    case, in_model, draw = unmeasured_case(prepared, device), measurement.in_model, measurement.draw
    rows, tracing = layer_rows(prepared, measurement, errors)
    case = replace(
        case,
        rows=rows,
        memory=measurement.memory,
        reference=reference,
        power=draw.power if draw else None,
        energy_missing=draw.missing if draw else None,
        whole_model=measurement.whole_model,
        dispatch_floor=measurement.dispatch_floor,
        calibration=measurement.calibration,
        output_error=measurement.outputs.error if measurement.outputs else None,
        tracing=tracing,
        tf32=uses_tf32(prepared.graph, device),
        warnings=[
            *case.warnings,
            *_wrong_outputs(case, measurement),
            *measurement.warnings,
            *(in_model.warnings if in_model else ()),
        ],
    )
    return assess(case)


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
            f"{first_few([row.label for row in others])} computed in "
            f"{others[0].compute_dtype}, not in {asked}.",
            "The model fixes that dtype itself, or closes over weights that --dtype cannot reach. "
            f"If it has a dtype argument, pass --arg dtype={asked}.",
        )


def _wrong_outputs(case: Case, measurement: Measurement) -> Iterator[Notice]:
    check = measurement.outputs
    advice = "Give real data with --input FILE.npy, and trained weights with --weights."
    if case.dtype == "float16":
        advice = f"float16 ends at 65,504, so try bfloat16. {advice}"
    if found := measurement.values.first_not_finite:
        message = f"{found[0]} is the first layer to give {found[1]}"
        yield Notice("not-finite", f"{message}, and real data may take a different time.", advice)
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
            "The model may magnify rounding errors, or not be deterministic. "
            "Times that depend on the data may differ too.",
        )
