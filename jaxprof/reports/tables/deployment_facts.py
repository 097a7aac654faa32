"""What the table of a TFLite case says beyond its columns: the runtime, the board and the types."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxprof.errors import first_few
from jaxprof.reports import units
from jaxprof.results.deployment import Board
from jaxprof.results.profile import LAYOUT_ROW, Case, Row

LEGENDS = ("A type such",)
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
    temperatures = board.temperature_before_c, board.temperature_after_c
    degrees = [units.UNKNOWN if each is None else f"{each:.1f}" for each in temperatures]
    return [
        board.cpu if board.cpu != case.device_name else None,
        board.os,
        *speed_facts(board),
        "{} °C before, {} °C after".format(*degrees) if temperatures != (None, None) else None,
        "throttled" if board.throttled else None,
    ]


def speed_facts(board: Board) -> list[str | None]:
    clocks = [
        f"{now:.0f}" + (f" of {most:.0f}" if most else "") + " MHz"
        for now, most in zip(board.clocks_mhz, board.most_clocks_mhz, strict=False)
        if now
    ]
    return [
        board.power_mode and f"power mode {board.power_mode}",
        board.governor and f"governor {board.governor}",
        " + ".join(dict.fromkeys(clocks)),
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


def notes(case: Case, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.weight_dtype not in (None, row.compute_dtype) for row in rows):
        yield "A type such as f32/int8 is that of the outputs, and then that of the weights."
    floats = [row for row in case.rows if row.is_layer and row.compute_dtype == "float32"]
    floats = sorted((row for row in floats if row.alone_ms), key=lambda row: -(row.alone_ms or 0))
    if case.quantize == "int8" and floats:
        yield f"These stayed float: {first_few([row.layer for row in floats])}."
    if any(row.layer == LAYOUT_ROW for row in rows):
        yield f"{LAYOUT_ROW} holds the conversions and copies that belong to no layer."
    if constant := [row.layer for row in rows if row.alone_ms == 0]:
        yield f"Computed once, while converting: {first_few(constant)}."
    runners = Counter(row.ran_by for row in case.rows if row.ran_by)
    if len(runners) == 1:
        names = [_RUNNERS.get(name, name) for name in str(*runners).split("+")]
        yield f"Every op was run by {' or '.join(names)}."
