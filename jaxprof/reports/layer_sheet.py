"""What the table of one case says."""

from collections.abc import Callable, Iterator, Sequence

from jaxprof.analysis.views import View, roll_up, select
from jaxprof.errors import plural
from jaxprof.reports import edge_facts, footer, units
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.reports.time_columns import fusion_remarks, time_columns, with_kernels
from jaxprof.results.profile import IDLE_ROW, OVERHEAD_ROWS, Case, Profile, Row, total

_FRAMEWORKS = {"linen": "Linen", "nnx": "NNX", "equinox": "Equinox", "tflite": "TFLite file"}
_WEIGHTS = {"random": "random weights", "model": "its own weights", "given": "given weights"}


def layer_sheet(profile: Profile, case: Case, view: View) -> Sheet:
    lines, available = select(case, view)
    is_measured = case.runtime is not None
    # On a GPU the gaps can dwarf every layer.
    shares = [line.share if line.row.layer != IDLE_ROW else None for line in lines]
    longest = max((share or 0 for share in shares), default=0)
    bars = [share / longest if share and longest else None for share in shares]
    rows = [line.row for line in lines]
    columns = list(static_columns(rows, is_measured))
    if case.deployment:
        columns += edge_facts.type_column(case, rows)
    if is_measured:
        columns += time_columns(case, lines)
    if case.deployment:
        columns += edge_facts.detail_columns(case, rows)
    sheet = Sheet(
        columns,
        title=profile.model + (" (partial run)" if profile.partial else ""),
        header=header(profile, case),
        bars=bars if longest else None,
        remarks=fusion_remarks(rows, roll_up(case, view.depth)),
        totals=list(footer.totals(case)),
        notes=[*footer.shown_of(len(rows), available), *footer.notes(case, rows)],
    )
    return with_kernels(sheet, case, lines) if view.kernels else sheet


def header(profile: Profile, case: Case) -> list[list[str]]:
    parameters = total(row.params for row in case.rows)
    weights = case.weights if case.runtime and case.weights != "none" else None
    model = [
        _FRAMEWORKS.get(case.framework or "", case.framework),
        None if parameters is None else f"{parameters:,} parameters",
        weights and _WEIGHTS.get(weights, f"weights from {weights}"),
        case.mode and f"{case.mode} mode",
    ]
    inputs = [text.removesuffix(f":{case.dtype}") for text in case.inputs]
    threads = f", {plural(case.threads, 'thread')}" if case.threads else ""
    setting = [
        case.device
        and case.device + (f" ({case.device_name}{threads})" if case.device_name else ""),
        f"on {case.location}" if case.location not in (None, "local") and not case.board else None,
        case.signature and f"signature {case.signature}",
        f"{case.quantize} quantised" if case.quantize else case.dtype,
        "float32 products in TF32" if case.tf32 else None,
        f"batch {case.batch or units.UNKNOWN}" if case.batch or inputs else None,
        f"input {', '.join(inputs[:4])}{', ...' * (len(inputs) > 4)}" if inputs else None,
    ]
    shown = ("jax", "equinox" if case.framework == "equinox" else "flax", "jaxprof")
    versions = [f"{name} {profile.versions[name]}" for name in shown if name in profile.versions]
    groups: list[Sequence[str | None]] = [
        model,
        setting,
        *(
            [edge_facts.runtime_facts(case), edge_facts.board_facts(case)]
            if case.deployment
            else ()
        ),
        [*versions, profile.id and f"run {profile.id}"],
    ]
    return [[fact for fact in group if fact] for group in groups]


def static_columns(rows: Sequence[Row], is_measured: bool) -> Iterator[Column]:
    def cells(cell: Callable[[Row], str]) -> list[str]:
        return ["-" if row.layer in OVERHEAD_ROWS else cell(row) for row in rows]

    yield Column("#", [str(row.index) for row in rows], numeric=True)
    yield Column("Layer", [row.layer for row in rows], wraps=True)
    if any(row.direction != "forward" for row in rows):
        yield Column("Pass", cells(lambda row: row.direction))
    yield Column("Kind", [row.kind for row in rows], hide_rank=2)
    if all(row.params is None for row in rows):  # An imported trace has none of what follows.
        return
    yield Column("Input", cells(lambda row: units.shapes(row.input_shapes)), hide_rank=1)
    yield Column("Output", cells(lambda row: units.shapes(row.output_shapes)), hide_rank=4)
    if any((row.calls or 1) > 1 for row in rows):
        yield Column("Calls", cells(lambda row: str(row.calls or "-")), numeric=True)
    yield Column("Params", cells(lambda row: units.count(row.params)), True, hide_rank=3)
    yield Column("FLOPs", cells(lambda row: units.count(row.flops)), True, hide_rank=5)
    if not is_measured:
        yield Column("Bytes", cells(lambda row: units.byte_count(row.bytes)), True, hide_rank=6)
