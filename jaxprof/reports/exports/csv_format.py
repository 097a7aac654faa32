"""CSV. The columns are a contract: more may be added, and none may change."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxprof.analysis import sweeps
from jaxprof.analysis.bounds import utilisation
from jaxprof.analysis.difference import interval
from jaxprof.analysis.roofline import Roofline
from jaxprof.analysis.usage import gflops_per_watt
from jaxprof.analysis.views import View, ViewRow, rows_in, select, times_of_members
from jaxprof.reports.sheet import printable
from jaxprof.reports.tables.columns import peak_row
from jaxprof.results.csv_columns import (
    CASE_COLUMNS,
    Cell,
    cells_of,
    escape_formula,
    write_fields,
    write_tail,
)
from jaxprof.results.largest import Largest
from jaxprof.results.profile import Case, Profile, Row
from jaxprof.results.resources import Held
from jaxprof.results.row_fields import ROW_COLUMNS

# The order that earlier releases promised. The column of a new field comes after these.
_ORDER = (
    *("case", "device", "runtime", "batch", "size", "dtype", "threads", "quantize"),
    *("direction", "calls", "layer", "kind", "params", "flops", "bytes", "alone_ms"),
    *("in_model_ms", "fused_into", "model_ms"),
    *("index", "input_shapes", "output_shapes", "compute_dtype", "share", "cumulative_share"),
    *("iqr_ms", "mean_ms", "min_ms", "max_ms", "p50_ms", "p90_ms", "p99_ms", "samples"),
    *("compile_ms", "compile_cached", "first_call_ms", "noisy", "on_floor", "partial"),
    *("in_model_iqr_ms", "traced_calls", "alone_on_host_ms", "kernels"),
    *("weight_dtype", "ran_by", "watts", "watts_estimated", "error", "max_error"),
    *("energy_mj", "idle_watts", "model_watts", "model_energy_mj"),
    *("signature", "load_ms", "peak_memory_bytes", "fused_into_direction", "mode"),
    *("weight_bytes", "output_bytes", "temp_bytes", "saved_bytes", "live_bytes"),
    *("is_memory_peak", "model_memory_bytes", "model_temp_bytes"),
    *("m", "n", "k", "flops_per_byte", "flops_per_s", "bytes_per_s"),
    *("compute_share", "bandwidth_share", "roofline_share", "bound"),
    *("power_source", "gflops_per_watt", "throughput", "saturation_batch", "out_of_memory"),
    *("tool", "model_mean_ms", "processes"),
    *("in_model_estimated", "per_call_ms", "difference_low", "difference_high"),
    *("program", "location", "devices", "mesh", "saturation_devices"),
    *("comm_ms", "comm_exposed_ms", "comm_wait_ms", "comm_bytes", "comm_estimated"),
    *("device_flops", "device_bytes", "accelerator", "own_error"),
    *("at_peak_bytes", *(kind.column for kind in Held if kind is not Held.CACHES)),
    *("recomputed_flops", "mfu"),
    *("lower_bound_ms", "bound_for"),
    *("source", "count", "each_min_ms", "each_max_ms", "alone_error_ms", "in_model_error_ms"),
    *("model_iqr_ms", "model_samples", "dispatch_floor_ms"),
)
_CELLS = cells_of(ROW_COLUMNS) | cells_of(CASE_COLUMNS) | {"energy_mj": Cell.SMALL_NUMBER}
_OF_A_SEARCH = ("largest", "largest_value", "next_value", "next_model_ms", "next_memory_bytes")
COLUMNS = tuple(dict.fromkeys([*_ORDER, *_CELLS, *_OF_A_SEARCH, "mfu_at_least"]))
_SMALL_NUMBERS = [name for name, cell in _CELLS.items() if cell is Cell.SMALL_NUMBER]


def profile_csv(profile: Profile, view: View) -> str:
    return layers_csv(profile_records(profile, view))


def layers_csv(records: Iterable[Mapping[str, object]]) -> str:
    def with_small_numbers(record: Mapping[str, object]) -> dict[str, object]:
        known = (name for name in _SMALL_NUMBERS if record.get(name) is not None)
        return {**record, **{name: f"{record[name]:.6g}" for name in known}}

    return records_csv(COLUMNS, map(with_small_numbers, records))


def profile_records(profile: Profile, view: View) -> list[dict[str, object]]:
    """The values of each line, by column. An unknown value is None, or absent."""
    records = Records(profile, view)
    return [
        record
        for index, case in enumerate(profile.cases)
        for record in records.of(index, select(case, view)[0], rows_in(case, view))
    ]


class Records:
    """Makes the records of a run's lines in a view."""

    def __init__(self, profile: Profile, view: View) -> None:
        self._profile, self._view = profile, view
        self._saturations = {
            (axis, id(case), key): saturation.level
            for axis in sweeps.AXES
            for series in sweeps.measured_series(axis, profile.cases)
            for key, saturation in sweeps.of_layers(axis, series, view).items()
            for case in series
        }

    def of(
        self, index: int, lines: Iterable[ViewRow], all_rows: Sequence[Row]
    ) -> Iterator[dict[str, object]]:
        """The records of some lines of one case. `all_rows` are its rows at the view's depth."""
        profile, case = self._profile, self._profile.cases[index]
        of_case = {"case": index, "partial": profile.partial, **_case_values(case)}
        of_case |= _search_values(profile.largest) if profile.largest else {}
        roofline, peak = Roofline(case), peak_row(case, all_rows)
        for line in lines:
            place = roofline.place_of(line.rated)
            record = of_case | _row_values(case, line, self._view) | vars(place)
            record["roofline_share"] = place.share
            record["is_memory_peak"] = line.row.key == peak.key if peak else None
            for axis in sweeps.AXES:
                record[f"saturation_{axis}"] = self._saturations.get((axis, id(case), line.row.key))
            yield record


def _case_values(case: Case) -> dict[str, object]:
    """The case's own fields, and then what is worked out from them."""
    memory, used = case.memory, utilisation(case)
    low, high = interval(case) or (None, None)
    return {
        "out_of_memory": False,
        **write_fields(case, CASE_COLUMNS),
        **write_tail(case.tail),
        "throughput": case.throughput,
        "processes": case.whole_model.processes or None,
        "model_energy_mj": case.energy_mj,
        "peak_memory_bytes": case.peak_memory_bytes,  # A GPU's allocator has one too.
        "model_memory_bytes": memory.total if memory else None,
        "model_temp_bytes": memory.temporaries if memory else None,
        "difference_low": low,
        "difference_high": high,
        "mfu": used.model if used else None,
        "mfu_at_least": not used.is_complete if used else None,
    }


def _search_values(found: Largest) -> dict[str, object]:
    too_large = found.next
    figures = [too_large.value, too_large.time_ms, too_large.memory_bytes] if too_large else []
    return dict(zip(_OF_A_SEARCH, [found.name, found.value, *figures], strict=False))


def _row_values(case: Case, line: ViewRow, view: View) -> dict[str, object]:
    """The row's own fields, and then what is worked out from them."""
    row, member_times = line.row, times_of_members(case, line)
    values: dict[str, object] = {}
    if row.at_peak_bytes == 0:
        values |= {kind.column: 0 for kind in Held}
    if view.kernels:
        values["kernels"] = "; ".join(f"{each.name}={_cell(each.time_ms)}" for each in row.kernels)
    return {
        **values,
        **write_fields(row, ROW_COLUMNS),
        "share": line.share,
        "cumulative_share": line.cumulative_share,
        "per_call_ms": case.time_per_call(row),
        "count": len(line.members) or None,
        "each_min_ms": min(member_times, default=None),
        "each_max_ms": max(member_times, default=None),
        "energy_mj": row.energy_mj,
        "gflops_per_watt": gflops_per_watt(row.flops, row.energy_mj),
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
        # Adding 0.0 turns -0.0 into 0.0.
        return f"{round(value, 6) + 0.0:.6f}".rstrip("0").removesuffix(".")
    return escape_formula(printable(str(value)))
