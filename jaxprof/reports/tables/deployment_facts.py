"""What a table says of a model that an agent loaded: the runtime, the board and the load."""

from collections.abc import Iterator

from jaxprof.reports import units
from jaxprof.results.profile import Case
from jaxprof.results.resources import Board


def processor(board: Board) -> str:
    return "ARM CPU" if board.is_arm else "CPU"


def number_types(case: Case) -> str | None:
    """How the model is quantised, or else its dtype."""
    if case.deployment and case.deployment.quantization:
        return case.deployment.quantization
    return f"{case.quantize} quantised" if case.quantize else case.dtype


def header_lines(case: Case) -> list[list[str | None]]:
    if not case.board:
        return []
    cpu = processor(case.board)
    where = f"the delegate {case.delegate} and the {cpu}" if case.delegate else f"the {cpu}"
    if case.deployment and case.deployment.adapter:
        kind = "software adapter" if case.deployment.adapter_is_software else "GPU"
        where = f"the {kind} {case.deployment.adapter}"
    runtime: list[str | None] = [
        f"{case.runtime_version} on {where}",
        f"Python {case.board.python}",
    ]
    return [runtime, _board_facts(case, case.board)]


def _board_facts(case: Case, board: Board) -> list[str | None]:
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
    if not (deployment := case.deployment):
        return
    size = units.byte_count(deployment.model_bytes)
    first = units.duration(case.whole_model.first_call_ms)
    yield "Load", f"{units.duration(deployment.load_ms)} for {size}; the first call took {first}"
    if deployment.shaders_ms is not None:
        yield (
            "Shaders",
            f"up to {units.duration(deployment.shaders_ms)} of that to compile; not included in "
            "any row",
        )
    memory = units.byte_count(deployment.memory_peak_bytes)
    if deployment.memory_peak_bytes and deployment.memory_before_bytes:
        added = units.byte_count(
            max(deployment.memory_peak_bytes - deployment.memory_before_bytes, 0)
        )
        memory += f", of which the model adds {added}"
    yield "Peak memory", memory


def summary(case: Case) -> Iterator[str]:
    if case.deployment:
        yield f"load {units.duration(case.load_ms)}"
        if case.deployment.shaders_ms is not None:
            yield f"shaders up to {units.duration(case.deployment.shaders_ms)}"
        yield f"peak memory {units.byte_count(case.peak_memory_bytes)}"


def cards(case: Case) -> Iterator[tuple[str, str, str]]:
    if case.deployment:
        yield "Peak memory", units.byte_count(case.peak_memory_bytes), "of the process"
