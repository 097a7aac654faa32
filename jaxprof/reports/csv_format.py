"""CSV. The columns are a contract: more may be added, and none may change."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from jaxprof.analysis.views import Line, View, select
from jaxprof.reports.sheet import printable
from jaxprof.results.profile import Case, Profile, format_shape

_CASE_COLUMNS = ("device", "runtime", "batch", "size", "dtype", "threads", "quantize")
_ROW_COLUMNS = ("direction", "calls", "layer", "kind", "params", "flops", "bytes", "alone_ms")
_TIMING_COLUMNS = (
    *("iqr_ms", "mean_ms", "min_ms", "max_ms", "p50_ms", "p90_ms", "p99_ms"),
    *("samples", "compile_ms", "compile_cached", "first_call_ms"),
)
_TFLITE_COLUMNS = ("weight_dtype", "ran_by", "watts", "watts_estimated")
_SMALL_NUMBERS = ("error", "max_error", "energy_mj")  # Six decimals would round them to 0.
COLUMNS = (
    *("case", *_CASE_COLUMNS, *_ROW_COLUMNS, "in_model_ms", "fused_into", "model_ms"),
    *("index", "input_shapes", "output_shapes", "compute_dtype", "share", "cumulative_share"),
    *(*_TIMING_COLUMNS, "noisy", "on_floor", "partial"),
    *("in_model_iqr_ms", "traced_calls", "alone_on_host_ms", "kernels"),
    *(*_TFLITE_COLUMNS, *_SMALL_NUMBERS, "idle_watts", "model_watts", "model_energy_mj"),
    *("signature", "load_ms", "peak_memory_bytes"),
)


def profile_csv(profile: Profile, view: View) -> str:
    return records_csv(
        COLUMNS,
        (
            {"case": index, "partial": profile.partial, **_record(case, line, view)}
            for index, case in enumerate(profile.cases)
            for line in select(case, view)[0]
        ),
    )


def _record(case: Case, line: Line, view: View) -> dict[str, object]:
    row = line.row
    row_columns = (
        *_ROW_COLUMNS,
        "in_model_ms",
        "fused_into",
        "index",
        "compute_dtype",
        "noisy",
        "on_floor",
        *_TFLITE_COLUMNS,
    )
    small = {name: getattr(row, name) for name in _SMALL_NUMBERS}
    kernels = "; ".join(f"{kernel.name}={_cell(kernel.time_ms)}" for kernel in row.kernels)
    return {
        **{name: getattr(case, name) for name in (*_CASE_COLUMNS, "model_ms")},
        **{name: getattr(row, name) for name in row_columns},
        **{name: getattr(row.alone, name) for name in _TIMING_COLUMNS},
        "input_shapes": " ".join(map(format_shape, row.input_shapes)),
        "output_shapes": " ".join(map(format_shape, row.output_shapes)),
        "share": line.share,
        "cumulative_share": line.cumulative_share,
        "in_model_iqr_ms": row.in_model.iqr_ms,
        "traced_calls": case.tracing and case.tracing.calls,
        "alone_on_host_ms": row.alone_on_host and row.alone_on_host.median_ms,
        "kernels": kernels if view.kernels else None,
        **{name: None if value is None else f"{value:.6g}" for name, value in small.items()},
        "idle_watts": case.power and case.power.idle_w,
        "model_watts": case.power and case.power.model_w,
        "model_energy_mj": case.energy_mj,
        "signature": case.signature,
        "load_ms": case.deployment and case.deployment.load_ms,
        "peak_memory_bytes": case.deployment and case.deployment.memory_peak_bytes,
    }


def records_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").removesuffix(".")
    text = printable(str(value))
    # A spreadsheet would run these as formulas.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
