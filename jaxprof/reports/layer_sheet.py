"""What the table of one case says."""

from collections.abc import Callable, Iterator, Sequence

from jaxprof.analysis.trust import NOISY_SPREAD
from jaxprof.analysis.views import BLOCK_KIND, Line, View, select
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.results.profile import UNUSED_ROW, Case, Profile, Row, total

_FLOOR_MARK, _NOISY_MARK = "*", "~"
_FRAMEWORKS = {"linen": "Linen", "nnx": "NNX", "equinox": "Equinox"}
_WEIGHTS = {"random": "random weights", "model": "its own weights", "given": "given weights"}


def layer_sheet(profile: Profile, case: Case, view: View) -> Sheet:
    lines, available = select(case, view)
    is_measured = case.runtime is not None
    longest = max((line.share or 0 for line in lines), default=0)
    bars = [line.share / longest if line.share and longest else None for line in lines]
    return Sheet(
        [*_static_columns(lines, is_measured), *(_time_columns(lines) if is_measured else ())],
        title=profile.model + (" (partial run)" if profile.partial else ""),
        header=_header(profile, case),
        bars=bars if longest else None,
        totals=list(_time_totals(case) if is_measured else _static_totals(case)),
        notes=list(_notes(case, lines, available)),
    )


def _header(profile: Profile, case: Case) -> list[list[str]]:
    parameters = total(row.params for row in case.rows)
    weights = case.weights if case.runtime and case.weights != "none" else None
    model = [
        _FRAMEWORKS.get(case.framework or "", case.framework),
        None if parameters is None else f"{parameters:,} parameters",
        weights and _WEIGHTS.get(weights, f"weights from {weights}"),
        case.mode and f"{case.mode} mode",
    ]
    inputs = [text.removesuffix(f":{case.dtype}") for text in case.inputs]
    threads = f", {case.threads} thread{'s' * (case.threads > 1)}" if case.threads else ""
    setting = [
        case.device and f"{case.device} ({case.device_name}{threads})",
        case.dtype,
        f"batch {case.batch or units.UNKNOWN}",
        f"input {', '.join(inputs[:4])}{', ...' * (len(inputs) > 4)}" if inputs else None,
    ]
    shown = ("jax", "equinox" if case.framework == "equinox" else "flax", "jaxprof")
    versions = [f"{name} {profile.versions[name]}" for name in shown if name in profile.versions]
    groups: list[Sequence[str | None]] = [
        model,
        setting,
        [*versions, profile.id and f"run {profile.id}"],
    ]
    return [[fact for fact in group if fact] for group in groups]


def _static_columns(lines: Sequence[Line], is_measured: bool) -> Iterator[Column]:
    def cells(cell: Callable[[Row], str]) -> list[str]:
        return [cell(line.row) for line in lines]

    yield Column("#", cells(lambda row: str(row.index)), numeric=True)
    yield Column("Layer", cells(lambda row: row.layer), wraps=True)
    yield Column("Kind", cells(lambda row: row.kind), hide_rank=2)
    yield Column("Input", cells(lambda row: units.shapes(row.input_shapes)), hide_rank=1)
    yield Column("Output", cells(lambda row: units.shapes(row.output_shapes)), hide_rank=4)
    if any((line.row.calls or 1) > 1 for line in lines):
        yield Column("Calls", cells(lambda row: str(row.calls or "-")), numeric=True)
    yield Column("Params", cells(lambda row: units.count(row.params)), True, hide_rank=3)
    yield Column("FLOPs", cells(lambda row: units.count(row.flops)), True, hide_rank=5)
    if not is_measured:
        yield Column("Bytes", cells(lambda row: units.byte_count(row.bytes)), True, hide_rank=6)


def _time_columns(lines: Sequence[Line]) -> Iterator[Column]:
    def cells(cell: Callable[[Line], str]) -> list[str]:
        return ["-" if line.row.layer == UNUSED_ROW else cell(line) for line in lines]

    def spread(line: Line) -> str:
        is_sum = line.row.kind == BLOCK_KIND and not line.row.alone.bursts
        return "-" if is_sum else units.percent(line.row.alone.spread, 0)

    # A noisy time shows one digit fewer.
    times = cells(lambda line: units.duration(line.row.alone_ms, 2 if line.row.noisy else 3))
    yield Column("Median", times, numeric=True, marks=[_mark(line.row) for line in lines])
    yield Column("Spread", cells(spread), numeric=True, hide_rank=6)
    yield Column("Share", cells(lambda line: units.percent(line.share)), numeric=True)
    if any(line.cumulative_share is not None for line in lines):
        yield Column("Cum.", cells(lambda line: units.percent(line.cumulative_share)), numeric=True)


def _mark(row: Row) -> str:
    return _FLOOR_MARK if row.on_floor else _NOISY_MARK if row.noisy else ""


def _layer_count(case: Case) -> str:
    count = sum(row.layer != UNUSED_ROW for row in case.rows)
    return f"{count:,} layer{'s' * (count != 1)}"


def _static_totals(case: Case) -> Iterator[tuple[str, str]]:
    known = sum(row.flops or 0 for row in case.rows)
    at_least = "at least " if any(row.flops is None for row in case.rows) else ""
    moved = units.byte_count(total(row.bytes for row in case.rows))
    yield f"Sum of {_layer_count(case)}", f"{at_least}{units.count(known)} FLOPs, {moved}"


def _time_totals(case: Case) -> Iterator[tuple[str, str]]:
    layers_ms, model = case.layers_ms, case.whole_model
    summed = "unknown: not all were timed" if layers_ms is None else units.duration(layers_ms)
    if layers_ms and model.median_ms:
        summed += f", {layers_ms / model.median_ms:.2f} times the whole model"
    yield f"Sum of {_layer_count(case)}", summed
    if not model.median_ms:
        yield "Whole model", units.UNKNOWN
        return
    samples = f"{model.samples} sample{'s' * (model.samples != 1)}"
    spread = units.percent(model.spread, 0)
    yield "Whole model", f"{units.duration(model.median_ms)}, spread {spread}, {samples}"
    per_second = units.rate((case.batch or 1) * 1000 / model.median_ms)
    yield "Throughput", f"{per_second} {'examples' if case.batch else 'calls'}/s"


def _notes(case: Case, lines: Sequence[Line], available: int) -> Iterator[str]:
    if len(lines) < available:
        yield f"Showing {len(lines)} of {available} rows."
    marks = {_mark(line.row) for line in lines}
    if _FLOOR_MARK in marks:
        floor = units.duration(case.dispatch_floor.median_ms, 2)
        yield f"{_FLOOR_MARK} On the dispatch floor: any call takes {floor}."
    if _NOISY_MARK in marks:
        noisy = units.percent(NOISY_SPREAD, 0)
        yield f"{_NOISY_MARK} Noisy: the spread (interquartile range / median) is {noisy} or more."
    if case.runtime and any((row.calls or 1) > 1 for row in case.rows):
        yield "In a scan, a time is an estimate: one call's time, times the number of calls."
    if any(line.row.layer == UNUSED_ROW for line in lines):
        yield f"{UNUSED_ROW} holds the parameters that the output does not depend on."
