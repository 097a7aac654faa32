"""A case as the tracks of a timeline: modules, their layers beneath, and kernels beneath those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from jaxprof.reports import units
from jaxprof.results.profile import WAITING_ROWS, Case, Row, Span, Tracing

# A viewer shows about 30 characters of a track's name.
_IN_MODEL_TRACK = "In model: laid out from means"
_ALONE_TRACK = "Alone: laid out from medians"


@dataclass(frozen=True)
class Slice:
    name: str
    start_ns: int
    duration_ns: int
    category: str  # module, layer or kernel
    details: dict[str, str | int] = field(default_factory=dict)
    row: Row | None = None  # of a layer or a kernel


@dataclass(frozen=True)
class Track:
    name: str
    slices: list[Slice]  # each one before those that it holds
    is_measured: bool = False


def tracks_of(case: Case) -> list[Track]:
    tracks = list(_measured(case, case.tracing)) if case.tracing else []
    in_model = [(r, r.in_model_ms) for r in case.rows if r.layer not in WAITING_ROWS]
    alone = [(row, row.alone.typical_ms) for row in case.rows]
    name = "Imported: laid out end to end" if case.tool else _ALONE_TRACK
    tracks += [_laid_out(_IN_MODEL_TRACK, in_model), _laid_out(name, alone)]
    return [track for track in tracks if track.slices]


def _measured(case: Case, tracing: Tracing) -> Iterator[Track]:
    rows = {row.index: row for row in case.rows}
    kernels = {(row.index, kernel.name): kernel for row in case.rows for kernel in row.kernels}

    def kernel_slice(span: Span) -> Slice:
        kernel = kernels.get((span.row, span.kernel))
        facts = kernel and {
            "operation": kernel.operation,
            "device kernels": ", ".join(kernel.device_kernels),
            "also holds": ", ".join(kernel.also_holds),
            "serves": kernel.serves or "",
        }
        if facts and kernel and (sent := kernel.collective):
            facts |= {"message": units.byte_count(sent.bytes), "mesh axes": ", ".join(sent.axes)}
        details: dict[str, str | int] = {key: fact for key, fact in (facts or {}).items() if fact}
        return Slice(
            span.kernel, span.start_ns, span.duration_ns, "kernel", details, rows[span.row]
        )

    name = "In model: measured call" if tracing.calls else "In model: measured trace"
    if tracing.slowdown and not case.is_on_gpu:
        name += ", slowed by tracing"
    if tracing.timeline_is_cut:
        name += f", up to kernel {len(tracing.timeline):,}" if tracing.timeline else ", its start"
    for title, lane in _titled_lanes(case, tracing, name):
        layers = []
        for index, spans in groupby(lane, key=lambda span: span.row):
            inside = [kernel_slice(span) for span in spans]
            length = inside[-1].start_ns + inside[-1].duration_ns - inside[0].start_ns
            layer = _layer_slice(rows[index], inside[0].start_ns, length)
            held = (kernels.get((index, each.name)) for each in inside)
            if others := {x for each in held if each for x in each.shares} - {layer.name}:
                layer = replace(layer, name=f"{layer.name} and {len(others)} more")
            layers.append([layer, *inside])
        yield Track(title, list(_nested(layers, 0)), is_measured=True)


def _titled_lanes(case: Case, tracing: Tracing, name: str) -> Iterator[tuple[str, list[Span]]]:
    """Each device of a mesh has its own, and its collectives are apart."""
    timelines = {name: tracing.timeline}
    sending = {kernel.name for row in case.rows for kernel in row.kernels if kernel.collective}
    remarks = name.removeprefix(name.partition(",")[0])
    for each in case.mesh.members if case.mesh else ():
        timelines[f"{each.name}: compute{remarks}"] = [
            x for x in each.timeline if x.kernel not in sending
        ]
        timelines[f"{each.name}: collectives{remarks}"] = [
            x for x in each.timeline if x.kernel in sending
        ]
    known = {row.index for row in case.rows}
    for title, spans in timelines.items():
        for number, lane in enumerate(_lanes([span for span in spans if span.row in known])):
            yield title + f", lane {number + 1}" * bool(number), lane


def _lanes(spans: Sequence[Span]) -> list[list[Span]]:
    """Kernels that ran at once cannot share a track."""
    lanes: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: span.start_ns):
        free = [lane for lane in lanes if lane[-1].start_ns + lane[-1].duration_ns <= span.start_ns]
        if not free:
            lanes.append([span])
        else:
            next((lane for lane in free if lane[-1].row == span.row), free[0]).append(span)
    return lanes


def _laid_out(name: str, times: Sequence[tuple[Row, float | None]]) -> Track:
    layers, reached = [], 0
    for row, milliseconds in times:
        if milliseconds:
            layer = _layer_slice(row, reached, round(milliseconds * 1e6))
            if name == _IN_MODEL_TRACK and row.in_model_estimated:
                layer.details["time"] = "an estimate"
            layers.append([layer])
            reached += layers[-1][0].duration_ns
    return Track(name, list(_nested(layers, 0)))


def _layer_slice(row: Row, start_ns: int, duration_ns: int) -> Slice:
    fused = dict.fromkeys(layer for kernel in row.kernels for layer in kernel.also_holds)
    facts = {
        "kind": row.kind,
        "direction": row.direction,
        "layer FLOPs": row.flops,
        "layer bytes": row.bytes,
        "parameters": row.params,
        "also holds": ", ".join(fused),
        "fused into": row.fused_into,
        "ran by": row.ran_by,
        "error": units.error(row.error) if row.error else None,
        "energy": units.energy(row.energy_mj) if row.energy_mj else None,
    }
    details = {key: fact for key, fact in facts.items() if fact}
    return Slice(row.label, start_ns, duration_ns, "layer", details, row)


def _nested(layers: Sequence[list[Slice]], depth: int) -> Iterator[Slice]:
    """Puts a module's slice around each run of its layers. A layer comes with its kernels."""

    def module_of(slices: list[Slice]) -> list[str] | None:
        row = slices[0].row
        assert row is not None
        parents = row.path if row.operation else row.path[:-1]
        return parents[: depth + 1] if len(parents) > depth else None

    for module, run in groupby(layers, key=module_of):
        members = list(run)
        if module is None:
            yield from (each for slices in members for each in slices)
            continue
        first, last = members[0][0], members[-1][0]
        length = last.start_ns + last.duration_ns - first.start_ns
        yield Slice("/".join(module), first.start_ns, length, "module")
        yield from _nested(members, depth + 1)
