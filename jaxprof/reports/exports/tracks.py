"""A case as the tracks of a timeline: modules, their layers beneath, and kernels beneath those."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from jaxprof.reports import units
from jaxprof.results.profile import WAITING_ROWS, Case, Kernel, Row, Span, Tracing

# A viewer shows about 30 characters of a track's name.
_IN_MODEL_TRACK = "In model: laid out from means"
_ALONE_TRACK = "Alone: laid out from medians"


@dataclass(frozen=True)
class TrackSlice:
    """A box on a track: Perfetto's slice, and XProf's event."""

    name: str
    start_ns: int
    duration_ns: int
    category: str  # module, layer or kernel
    details: dict[str, str | int] = field(default_factory=dict)
    row: Row | None = None  # of a layer or a kernel


@dataclass(frozen=True)
class Track:
    name: str
    slices: list[TrackSlice]  # each slice before the slices nested in it
    is_measured: bool = False


def tracks_of(case: Case) -> list[Track]:
    tracks = list(_measured_tracks(case, case.tracing)) if case.tracing else []
    in_model = [(r, r.in_model_ms) for r in case.rows if r.layer not in WAITING_ROWS]
    alone = [(row, row.alone.typical_ms) for row in case.rows]
    name = "Imported: laid out end to end" if case.tool else _ALONE_TRACK
    tracks.append(_lay_out(_IN_MODEL_TRACK, in_model, marks_estimates=True))
    tracks.append(_lay_out(name, alone, marks_estimates=False))
    return [track for track in tracks if track.slices]


def _measured_tracks(case: Case, tracing: Tracing) -> Iterator[Track]:
    rows = {row.index: row for row in case.rows}
    kernels = {(row.index, kernel.name): kernel for row in case.rows for kernel in row.kernels}

    def kernel_slice(span: Span) -> TrackSlice:
        kernel = kernels.get((span.row, span.kernel))
        details = _kernel_details(kernel) if kernel else {}
        return TrackSlice(
            span.kernel, span.start_ns, span.duration_ns, "kernel", details, rows[span.row]
        )

    for title, lane in _titled_lanes(case, tracing):
        layers = []
        for index, spans in groupby(lane, key=lambda span: span.row):
            inside = [kernel_slice(span) for span in spans]
            length = inside[-1].start_ns + inside[-1].duration_ns - inside[0].start_ns
            layer = _layer_slice(rows[index], inside[0].start_ns, length)
            held = (kernels.get((index, each.name)) for each in inside)
            if others := {x for each in held if each for x in each.shares} - {layer.name}:
                layer = replace(layer, name=f"{layer.name} and {len(others)} more")
            layers.append([layer, *inside])
        yield Track(title, list(_nest_in_modules(layers, 0)), is_measured=True)


def _kernel_details(kernel: Kernel) -> dict[str, str | int]:
    facts = {
        "operation": kernel.operation,
        "device kernels": ", ".join(kernel.device_kernels),
        "also holds": ", ".join(kernel.also_holds),
        "serves": kernel.serves or "",
    }
    if sent := kernel.collective:
        facts |= {"message": units.byte_count(sent.bytes), "mesh axes": ", ".join(sent.axes)}
    return {key: fact for key, fact in facts.items() if fact}


def _titled_lanes(case: Case, tracing: Tracing) -> Iterator[tuple[str, list[Span]]]:
    """Each device of a mesh has lanes for its compute, and other lanes for its collectives."""
    name = "In model: measured call" if tracing.calls else "In model: measured trace"
    remarks = ", slowed by tracing" if tracing.slowdown and not case.is_on_gpu else ""
    if tracing.timeline_is_cut:
        remarks += (
            f", up to kernel {len(tracing.timeline):,}" if tracing.timeline else ", its start"
        )
    timelines = {name + remarks: tracing.timeline}
    sending = {kernel.name for row in case.rows for kernel in row.kernels if kernel.collective}
    devices = case.mesh.members if case.mesh else []
    for each in devices:
        timelines[f"{each.name}: compute{remarks}"] = [
            x for x in each.timeline if x.kernel not in sending
        ]
        timelines[f"{each.name}: collectives{remarks}"] = [
            x for x in each.timeline if x.kernel in sending
        ]
    known = {row.index for row in case.rows}
    for title, spans in timelines.items():
        for number, lane in enumerate(_lanes([span for span in spans if span.row in known])):
            yield f"{title}, lane {number + 1}" if number else title, lane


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


def _lay_out(name: str, times: Sequence[tuple[Row, float | None]], marks_estimates: bool) -> Track:
    """Puts the rows end to end."""
    layers, reached = [], 0
    for row, milliseconds in times:
        if milliseconds:
            layer = _layer_slice(row, reached, round(milliseconds * 1e6))
            if marks_estimates and row.in_model_estimated:
                layer.details["time"] = "an estimate"
            layers.append([layer])
            reached += layers[-1][0].duration_ns
    return Track(name, list(_nest_in_modules(layers, 0)))


def _layer_slice(row: Row, start_ns: int, duration_ns: int) -> TrackSlice:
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
    return TrackSlice(row.label, start_ns, duration_ns, "layer", details, row)


def _nest_in_modules(layers: Sequence[list[TrackSlice]], depth: int) -> Iterator[TrackSlice]:
    """Puts a module's slice around each run of its layers. A layer comes with its kernels."""

    def module_of(slices: list[TrackSlice]) -> list[str] | None:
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
        yield TrackSlice("/".join(module), first.start_ns, length, "module")
        yield from _nest_in_modules(members, depth + 1)
