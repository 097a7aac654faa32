"""How the fields of rows and cases are spread over the CSV's columns, in both directions.

The writer and the reader both go by these declarations, so what one writes the other reads.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from jaxprof.results.communication import Mesh, parse_axes
from jaxprof.results.profile import Tracing, format_shape, format_sweep, parse_shape
from jaxprof.results.quality import Estimate, Quality
from jaxprof.results.resources import ASSUMED, Chip, Deployment, Held, Peaks, Power
from jaxprof.results.sustained import Sustained, Throttling
from jaxprof.results.timing import Timing
from jaxprof.results.user_input import split_outside_brackets

# One line of the CSV: a value for each column, which is None where the cell is empty.
Values = Mapping[str, Any]

# A spreadsheet would run such a text as a formula, so it gets an apostrophe in front. So does one
# that has apostrophes there already, so that the reader can always take one off.
_FORMULA = re.compile(r"'*\s*[-=+@]")


def escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


class Cell(Enum):
    """What the cells of a column hold."""

    TEXT = auto()
    WHOLE = auto()
    NUMBER = auto()  # written to six decimals
    SMALL_NUMBER = auto()  # written to six digits, since six decimals could round it to 0
    FLAG = auto()


@dataclass(frozen=True)
class CsvColumns:
    """The columns of one field."""

    cells: Mapping[str, Cell]
    write: Callable[[Any], Values]  # takes the field's value, unless that is None
    read: Callable[[Values], Any]  # takes the whole line, and gives the field's value


def one_column(name: str, cell: Cell, if_empty: object = None) -> CsvColumns:
    return CsvColumns(
        cells={name: cell},
        write=lambda value: {name: value},
        read=lambda values: if_empty if values[name] is None else values[name],
    )


def write_fields(record: object, table: Mapping[str, CsvColumns]) -> dict[str, object]:
    """The values that a row or a case has for the table's columns. Unknown ones may be absent."""
    values: dict[str, object] = {}
    for name, columns in table.items():
        value = getattr(record, name)
        if value is not None:
            values |= columns.write(value)
    return values


def read_fields(values: Values, table: Mapping[str, CsvColumns]) -> dict[str, Any]:
    return {name: columns.read(values) for name, columns in table.items()}


def cells_of(table: Mapping[str, CsvColumns]) -> dict[str, Cell]:
    return {name: cell for columns in table.values() for name, cell in columns.cells.items()}


def _timing_columns(**columns: str) -> CsvColumns:
    """Takes the name of the column for each of a timing's attributes."""
    cells = {"samples": Cell.WHOLE, "compile_cached": Cell.FLAG}

    def read(values: Values) -> Timing:
        fields = {name: values[column] for name, column in columns.items()}
        # The error comes from the samples, which a CSV lacks.
        return Timing(stated_error_ms=fields.pop("error_ms", None), **fields)

    return CsvColumns(
        cells={column: cells.get(name, Cell.NUMBER) for name, column in columns.items()},
        write=lambda timing: {column: getattr(timing, name) for name, column in columns.items()},
        read=read,
    )


# The fields of a row that are not one plain cell. `ROW_FIELDS` has all of a row's fields.


def shapes(column: str) -> CsvColumns:
    return CsvColumns(
        cells={column: Cell.TEXT},
        write=lambda shapes: {column: " ".join(map(format_shape, shapes))},
        read=lambda values: [parse_shape(text) for text in (values[column] or "").split()],
    )


def _read_mnk(values: Values) -> list[int] | None:
    sizes = [values["m"], values["n"], values["k"]]
    return None if None in sizes else sizes


def _read_in_model(values: Values) -> Timing:
    return Timing(
        median_ms=values["in_model_ms"],
        iqr_ms=values["in_model_iqr_ms"],
        stated_error_ms=values["in_model_error_ms"],
    )


_STATISTICS = (
    *("iqr_ms", "mean_ms", "min_ms", "max_ms", "p50_ms", "p90_ms", "p99_ms"),
    *("samples", "compile_ms", "compile_cached", "first_call_ms"),
)
ALONE = _timing_columns(
    median_ms="alone_ms", error_ms="alone_error_ms", **{name: name for name in _STATISTICS}
)
ALONE_ON_HOST = CsvColumns(
    cells={"alone_on_host_ms": Cell.NUMBER},
    write=lambda timing: {"alone_on_host_ms": timing.median_ms},
    read=lambda values: None if (ms := values["alone_on_host_ms"]) is None else Timing(ms),
)
IN_MODEL = CsvColumns(
    cells={"in_model_iqr_ms": Cell.NUMBER, "in_model_error_ms": Cell.NUMBER},
    write=lambda timing: {"in_model_iqr_ms": timing.iqr_ms, "in_model_error_ms": timing.error_ms},
    read=_read_in_model,
)
MNK = CsvColumns(
    cells=dict.fromkeys("mnk", Cell.WHOLE),
    write=lambda sizes: dict(zip("mnk", sizes, strict=False)),
    read=_read_mnk,
)
AT_PEAK = CsvColumns(
    cells={kind.column: Cell.WHOLE for kind in Held},
    write=lambda sizes: {kind.column: sizes.get(kind, 0) for kind in Held} if sizes else {},
    read=lambda values: {kind.value: values[kind.column] for kind in Held if values[kind.column]},
)


# The fields of a case, which each of its lines repeats


def _write_power(power: Power) -> Values:
    return {"power_source": power.source, "idle_watts": power.idle_w, "model_watts": power.model_w}


def _read_power(values: Values) -> Power | None:
    source = values["power_source"]
    if source is None:
        return None
    return Power(source, values["idle_watts"], values["model_watts"], is_assumed=source == ASSUMED)


def _write_deployment(deployment: Deployment) -> Values:
    return {
        "signature": deployment.signature,
        "load_ms": deployment.load_ms,
        "peak_memory_bytes": deployment.memory_peak_bytes,
    }


def _read_deployment(values: Values) -> Deployment | None:
    if values["signature"] is None and values["load_ms"] is None:
        return None
    return Deployment(
        runtime=values["runtime"] or "unknown",
        signature=values["signature"],
        load_ms=values["load_ms"],
        memory_peak_bytes=values["peak_memory_bytes"],
    )


def _read_chip(values: Values) -> Chip | None:
    name = values["bound_for"]
    return None if name is None else Chip(name, source="the CSV", peaks=Peaks())


def _read_mesh(values: Values) -> Mesh | None:
    return Mesh(parse_axes(values["mesh"] or "")) if (values["devices"] or 1) > 1 else None


def _write_sweep(sweep: Mapping[str, str]) -> Values:
    return {"sweep": format_sweep(sweep) or None}


def _read_sweep(values: Values) -> dict[str, str]:
    """A value may have spaces, so it ends only where another name begins."""
    sweep: dict[str, str] = {}
    name = None
    for word in split_outside_brackets(values["sweep"] or "", " "):
        if pair := re.match(r"(\w+)=(.*)", word):
            name, sweep[pair[1]] = pair[1], pair[2]
        elif name:
            sweep[name] += f" {word}"
    return sweep


_WHOLE_MODEL = _timing_columns(
    median_ms="model_ms", iqr_ms="model_iqr_ms", mean_ms="model_mean_ms", samples="model_samples"
)


def write_tail(tail: Timing) -> Values:
    """Takes a case's `tail`, which is of its sustained run if it has one."""
    return {"model_p99_ms": tail.supported_p99_ms, "model_max_ms": tail.max_ms}


def _with_tail(timing: Timing, values: Values) -> Timing:
    return replace(timing, p99_ms=values["model_p99_ms"], max_ms=values["model_max_ms"])


def _read_whole_model(values: Values) -> Timing:
    timing: Timing = _WHOLE_MODEL.read(values)
    return timing if values["sustained_s"] else _with_tail(timing, values)


def _write_sustained(run: Sustained) -> Values:
    return {
        "missed_deadlines": run.missed,
        "rate": run.rate,
        "sustained_s": run.duration_s,
        "sustained_calls": run.calls.samples,
        "sustained_median_ms": run.calls.median_ms,
        "response_p99_ms": run.responses.p99_ms,
        "throttled_at_s": run.throttling.began_s if run.throttling else None,
    }


def _read_sustained(values: Values) -> Sustained | None:
    if not values["sustained_s"]:
        return None
    calls = Timing(values["sustained_median_ms"], samples=values["sustained_calls"])
    began_s = values["throttled_at_s"]
    return Sustained(
        rate=values["rate"],
        duration_s=values["sustained_s"],
        calls=_with_tail(calls, values),
        responses=Timing(p99_ms=values["response_p99_ms"]),
        missed=values["missed_deadlines"],
        no_sensors="a CSV does not keep them",
        is_throttled=None if began_s is None else True,
        throttling=None if began_s is None else Throttling(began_s),
    )


_ESTIMATES = {
    name: (name, f"{name}_low", f"{name}_high")
    for name in ("agreement", "accuracy", "float_accuracy", "cosine")
}


def _write_quality(quality: Quality) -> Values:
    values = {"examples": quality.examples, "calibrated_examples": quality.calibrated}
    for name, columns in _ESTIMATES.items():
        if found := getattr(quality, name):
            values |= zip(columns, (found.value, found.low, found.high), strict=True)
    return values


def _read_quality(values: Values) -> Quality | None:
    if not values["examples"]:
        return None
    figures = {name: [values[x] for x in columns] for name, columns in _ESTIMATES.items()}
    known: dict[str, Any] = {name: Estimate(*x) for name, x in figures.items() if None not in x}
    count, calibrated = values["examples"], values["calibrated_examples"] or 0
    return Quality("the data", count, labelled=count, calibrated=calibrated, **known)


_QUALITY = CsvColumns(
    cells={column: Cell.NUMBER for columns in _ESTIMATES.values() for column in columns}
    | dict.fromkeys(("examples", "calibrated_examples"), Cell.WHOLE),
    write=_write_quality,
    read=_read_quality,
)
_CASE_TEXTS = (
    *("device", "runtime", "size", "dtype", "quantize", "mode", "tool", "program", "location"),
    "accelerator",
)
CASE_COLUMNS: dict[str, CsvColumns] = {
    **{name: one_column(name, Cell.TEXT) for name in _CASE_TEXTS},
    **{name: one_column(name, Cell.WHOLE) for name in ("batch", "threads", "devices")},
    "whole_model": replace(_WHOLE_MODEL, read=_read_whole_model),
    "dispatch_floor": _timing_columns(median_ms="dispatch_floor_ms"),
    "tracing": CsvColumns(
        cells={"traced_calls": Cell.WHOLE},
        write=lambda tracing: {"traced_calls": tracing.calls},
        read=lambda values: Tracing(values["traced_calls"]),
    ),
    "power": CsvColumns(
        cells={"power_source": Cell.TEXT, "idle_watts": Cell.NUMBER, "model_watts": Cell.NUMBER},
        write=_write_power,
        read=_read_power,
    ),
    "deployment": CsvColumns(
        cells={"signature": Cell.TEXT, "load_ms": Cell.NUMBER, "peak_memory_bytes": Cell.WHOLE},
        write=_write_deployment,
        read=_read_deployment,
    ),
    "chip": CsvColumns(
        cells={"bound_for": Cell.TEXT}, write=lambda chip: {"bound_for": chip.name}, read=_read_chip
    ),
    "mesh": CsvColumns(
        cells={"mesh": Cell.TEXT}, write=lambda mesh: {"mesh": mesh.shape}, read=_read_mesh
    ),
    "out_of_memory": CsvColumns(
        cells={"out_of_memory": Cell.FLAG},
        write=lambda message: {"out_of_memory": True},
        read=lambda values: "the CSV says so." if values["out_of_memory"] else None,
    ),
    "sweep": CsvColumns(cells={"sweep": Cell.TEXT}, write=_write_sweep, read=_read_sweep),
    "quality": _QUALITY,
    "sustained": CsvColumns(
        cells={
            **dict.fromkeys(("model_p99_ms", "model_max_ms"), Cell.NUMBER),
            **dict.fromkeys(("missed_deadlines", "sustained_calls"), Cell.WHOLE),
            **dict.fromkeys(("rate", "sustained_s", "sustained_median_ms"), Cell.NUMBER),
            **dict.fromkeys(("response_p99_ms", "throttled_at_s"), Cell.NUMBER),
        },
        write=_write_sustained,
        read=_read_sustained,
    ),
}
