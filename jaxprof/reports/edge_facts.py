"""What the table of a TFLite case says beyond its times: types, errors, energy, and the board."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from jaxprof.errors import first_few
from jaxprof.reports import units
from jaxprof.reports.sheet import Column
from jaxprof.results.deployment import Board
from jaxprof.results.profile import LAYOUT_ROW, Case, Row

ESTIMATE_MARK = "^"
LEGENDS = ("Error is", "Energy is", "A type such", f"{ESTIMATE_MARK} ")
_RUNNERS = {"xnnpack": "XNNPACK", "builtin": "TFLite's own kernels", "external": "the delegate"}


def processor(board: Board) -> str:
    return "ARM CPU" if board.is_arm else "CPU"


def runtime_facts(case: Case) -> list[str | None]:
    assert case.deployment and case.board
    delegate, cpu = case.deployment.delegate, processor(case.board)
    where = f"the delegate {delegate} and the {cpu}" if delegate else f"the {cpu}"
    return [f"{case.deployment.runtime} on {where}", f"Python {case.board.python}"]


def board_facts(case: Case) -> list[str | None]:
    board = case.board
    assert board
    clocks = [
        f"{now:.0f}" + (f" of {most:.0f}" if most else "") + " MHz"
        for now, most in zip(board.clocks_mhz, board.most_clocks_mhz, strict=False)
        if now
    ]
    temperatures = board.temperature_before_c, board.temperature_after_c
    degrees = [units.UNKNOWN if each is None else f"{each:.1f}" for each in temperatures]
    return [
        board.cpu if board.cpu != case.device_name else None,
        board.os,
        board.power_mode and f"power mode {board.power_mode}",
        board.governor and f"governor {board.governor}",
        " + ".join(dict.fromkeys(clocks)),
        "{} °C before, {} °C after".format(*degrees) if temperatures != (None, None) else None,
        "throttled" if board.throttled else None,
    ]


def type_column(case: Case, rows: Sequence[Row], title: str = "Type") -> Iterator[Column]:
    def cell(row: Row) -> str:
        weights = (
            f"/{row.weight_dtype}" if row.weight_dtype not in (None, row.compute_dtype) else ""
        )
        return f"{row.compute_dtype or '-'}{weights}".replace("float", "f")

    if case.quantize or len({cell(row) for row in case.rows} - {"-", "int32", "bool"}) > 1:
        yield Column(title, list(map(cell, rows)), hide_rank=8)


def error_column(case: Case, rows: Sequence[Row], title: str = "Error") -> Iterator[Column]:
    if any(row.error is not None for row in case.rows):
        cells = [units.error(row.error) if row.is_layer else "-" for row in rows]
        yield Column(title, cells, numeric=True, hide_rank=10)


def energy_column(case: Case, rows: Sequence[Row], title: str = "Energy") -> Iterator[Column]:
    if any(row.watts for row in case.rows):
        marks = [ESTIMATE_MARK * bool(row.watts_estimated) for row in rows]
        cells = _of_timed(rows, lambda row: units.energy(row.energy_mj))
        yield Column(title, cells, numeric=True, hide_rank=9, marks=marks)


def detail_columns(case: Case, rows: Sequence[Row]) -> Iterator[Column]:
    if len({row.ran_by for row in case.rows} - {None}) > 1:
        yield Column(
            "Ran by", _of_timed(rows, lambda row: row.ran_by or units.UNKNOWN), hide_rank=3
        )
    if any(row.watts for row in case.rows):
        yield Column(
            "Power", _of_timed(rows, lambda row: units.power(row.watts)), True, hide_rank=4
        )
    yield from (*energy_column(case, rows), *error_column(case, rows))


def _of_timed(rows: Sequence[Row], cell: Callable[[Row], str]) -> list[str]:
    return [
        "-" if row.is_merged or row.alone_ms == 0 or not row.calls else cell(row) for row in rows
    ]


def totals(case: Case) -> Iterator[tuple[str, str]]:
    found = case.deployment
    assert found
    size, first = (
        units.byte_count(found.model_bytes),
        units.duration(case.whole_model.first_call_ms),
    )
    yield "Load", f"{units.duration(found.load_ms)} for {size}; the first call took {first}"
    memory = units.byte_count(found.memory_peak_bytes)
    if found.memory_peak_bytes and found.memory_before_bytes:
        added = units.byte_count(max(found.memory_peak_bytes - found.memory_before_bytes, 0))
        memory += f", of which the model adds {added}"
    yield "Peak memory", memory
    if case.power:
        draw = f"{units.power(case.power.model_w)} on {case.power.source}"
        idle = f"of which the idle draw is {units.power(case.power.idle_w)}"
        yield "Energy", f"{units.energy(case.energy_mj)} a call, at {draw}, {idle}"


def notes(case: Case, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.error is not None for row in rows):
        yield (
            "Error is the RMS difference from JAX over the RMS of JAX's values, at the layer's "
            "output on the device. It includes what earlier layers added."
        )
        if any(row.error is None and row.is_layer and row.alone_ms for row in rows):
            yield f"Error is {units.UNKNOWN} where no tensor on the device holds that output."
    if any(row.weight_dtype not in (None, row.compute_dtype) for row in rows):
        yield "A type such as f32/int8 is that of the outputs, and then that of the weights."
    floats = [row for row in case.rows if row.is_layer and row.compute_dtype == "float32"]
    floats = sorted((row for row in floats if row.alone_ms), key=lambda row: -(row.alone_ms or 0))
    if case.quantize == "int8" and floats:
        yield f"These stayed float: {first_few([row.layer for row in floats])}."
    if any(row.watts for row in rows):
        yield "Energy is the whole board's while it repeats the layer, with the idle draw."
    if any(row.watts_estimated for row in rows):
        yield f"{ESTIMATE_MARK} An estimate: the layer's time at the whole model's power."
    if any(row.layer == LAYOUT_ROW for row in rows):
        yield f"{LAYOUT_ROW} holds the conversions and copies that belong to no layer."
    if constant := [row.layer for row in rows if row.alone_ms == 0]:
        yield f"Computed once, while converting: {first_few(constant)}."
    runners = Counter(row.ran_by for row in case.rows if row.ran_by)
    if len(runners) == 1:
        names = [_RUNNERS.get(name, name) for name in str(*runners).split("+")]
        yield f"Every op was run by {' or '.join(names)}."
    if not case.power and case.location != "local":
        yield "There is no energy to show: no power sensor could be read on this board."
