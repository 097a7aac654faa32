"""A trace that `jax.profiler` wrote, as a run with a case for each device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from jaxprof.analysis.trust import doubtful_credit
from jaxprof.attribution.breakdown import Part, break_down, timeline_of, with_hosts
from jaxprof.attribution.command_buffers import is_command_buffer
from jaxprof.attribution.credit import Credit, credit_each
from jaxprof.attribution.events import Event, Trace
from jaxprof.attribution.hlo import Instruction, Program
from jaxprof.attribution.tally import KernelSource, Stray, tally_each
from jaxprof.errors import RequestError, first_few
from jaxprof.importers.scope_names import Place, ScopeNames
from jaxprof.importers.steps import Steps, find_steps
from jaxprof.importers.trace_files import find_session, read_files
from jaxprof.protos import DecodeError, HloProto
from jaxprof.results.file_format.unstated_method import with_method
from jaxprof.results.profile import (
    BACKWARD,
    FORWARD,
    IDLE_ROW,
    LAYOUT_ROW,
    Case,
    Notice,
    Profile,
    Row,
    Tracing,
    label_of,
)
from jaxprof.version import __version__


def import_xplane(path: Path) -> Profile:
    files, sessions = find_session(path)
    traces = read_files(files)
    cases = [
        replace(case, location=trace.host or file.name.partition(".xplane")[0])
        for file, trace in traces.items()
        for case in _cases(trace)
    ]
    if not cases:
        raise _no_kernels(*next(iter(traces.items())))
    if sessions > 1:
        note = f"This is the newest of {sessions} traces in {path}: {files[0].parent.name}."
        cases = [replace(case, notes=[note, *case.notes]) for case in cases]

    time_by_module: Counter[str] = Counter()
    for event in (e for trace in traces.values() for found in trace.events.values() for e in found):
        time_by_module[event.module] += event.end - event.start
    module = next((name for name, _ in time_by_module.most_common() if name), path.name)
    started_ns = next(iter(traces.values())).started_ns
    created = datetime.fromtimestamp(started_ns / 1e9, UTC) if started_ns else datetime.now(UTC)
    return Profile(
        module.removeprefix("jit_"),
        cases,
        created=created.isoformat(timespec="seconds"),
        settings={"imported_from": str(files[0] if len(files) == 1 else files[0].parent)},
        versions={"jaxprof": __version__},
    )


def _cases(trace: Trace) -> Iterator[Case]:
    ran = {event.program_id for events in trace.events.values() for event in events}
    programs: dict[int, Program] = {}
    warnings = [
        Notice("profiler-warning", f"The profiler said: {complaint}", "Events may be missing.")
        for complaint in trace.complaints[:3]
    ]
    for key in (key for key in trace.hlo if key in ran):
        try:
            programs[key] = Program(HloProto.FromString(trace.hlo[key]).hlo_module)
        except (DecodeError, ValueError):
            message = f"The HLO of program {key} is damaged, so its kernels have no layers."
            warnings.append(Notice("damaged-hlo", message, "Copy the trace again."))
    # Beside a GPU, what the CPU ran is the job's bookkeeping, so it comes last.
    for device in sorted(trace.events, key=lambda name: (name.startswith("cpu"), len(name), name)):
        case = with_method(_case(trace.events[device], programs))
        yield replace(
            case,
            device=device,
            device_name=trace.device_names.get(device),
            warnings=[*warnings, *case.warnings, *doubtful_credit(case)],
        )


def _by_operation(source: KernelSource) -> Credit[Place]:
    """With no HLO at all, a kernel's row is what the trace calls its operation."""
    assert isinstance(source, Stray)
    place = Place(FORWARD, (), source.operation or source.name)
    return Credit(bracket=LAYOUT_ROW) if source.is_copy else Credit(place, members={place: 1})


def _case(events: Sequence[Event], programs: dict[int, Program]) -> Case:
    found = find_steps(events, programs)
    tallies = tally_each(found.steps)
    sources = dict.fromkeys(source for each in tallies for source in each.times)
    kernels = [source for source in sources if isinstance(source, Instruction)]
    names = ScopeNames(leaf.op_name for kernel in kernels for leaf in (kernel, *kernel.leaves()))
    has_hlo = any(event.program_id in programs for event in events)
    credits = credit_each(sources, names) if has_hlo else {s: _by_operation(s) for s in sources}

    breakdown = break_down([tallies], credits, lambda place: label_of(place.name, place.direction))
    rows = [_row(index, *pair) for index, pair in enumerate(breakdown.layers.items())]
    rows = with_hosts([*rows, *breakdown.bracket_rows(len(rows), counted=None)])
    if not has_hlo:  # Nothing tells a gap inside a program from a wait between two.
        rows = [row for row in rows if row.layer != IDLE_ROW]

    typical = sorted(range(len(tallies)), key=lambda step: tallies[step].total)[len(tallies) // 2]
    step = [pair for execution in found.steps[typical] for pair in execution]
    spans, is_cut = timeline_of(step, credits, breakdown)
    notes = list(_notes(found, [each.total for each in tallies], has_hlo, names.has_scopes))
    if any(row.direction == BACKWARD for row in rows):
        notes.append("Work outside the gradient, such as an optimizer's, counts as forward.")
    return Case(
        rows,
        runtime="xla" if has_hlo or any(event.hlo_op for event in events) else "unknown",
        tracing=Tracing(
            None if found.is_whole_trace else len(tallies), timeline=spans, timeline_is_cut=is_cut
        ),
        notes=notes,
        warnings=list(_warnings(events, found)),
    )


def _row(index: int, place: Place, part: Part) -> Row:
    time_by_operation: Counter[str] = Counter()
    for kernel in part.kernels:
        time_by_operation.update({kernel.operation: kernel.time_ms})
    products = [name for name in ("convolution", "dot") if name in time_by_operation]
    kind = next(iter([*products, *dict(time_by_operation.most_common())]), "fused")
    kind = place.operation or kind
    path, direction = list(place.path), place.direction
    row = Row(index, place.name, kind, path, place.operation, direction=direction, calls=None)
    return part.added_to(row)


def _notes(found: Steps, totals: list[float], has_hlo: bool, has_scopes: bool) -> Iterator[str]:
    if not has_hlo:
        yield (
            "Rows are by op, not by layer: the trace holds no HLO, which is where scope names are "
            "kept. It is not from JAX, or was taken with enable_hlo_proto off."
        )
    elif not has_scopes:
        yield (
            "Rows are by op, not by layer: the traced code has no scope names. Under jit, Linen "
            "adds them; NNX, Equinox and plain functions need jax.named_scope. `jaxprof layers` "
            "names the layers of any of them."
        )
    if found.is_whole_trace:
        yield "Times are totals over the whole trace, in which no repeated step was found."
    else:
        yield (
            f"Times are for a typical step. The trace has {len(totals)}, which took from "
            f"{min(totals):.3g} to {max(totals):.3g} ms."
        )
        modules = Counter(execution[0][0].module for execution in found.steps[0])
        calls = [f"{count} of {name}" for name, count in modules.most_common() if name]
        if modules.total() - modules[""] > 1:
            yield f"A step is several calls: {first_few(calls)}."
    if found.left_out_ms:
        yield f"Left out: {found.left_out_ms:.3g} ms of kernels that ran outside those steps."


def _warnings(events: Sequence[Event], found: Steps) -> Iterator[Notice]:
    if any(map(is_command_buffer, events)):
        yield Notice(
            "command-buffers",
            "Command buffers (CUDA graphs) hide which instruction some kernels belong to.",
            "Trace again with XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value).",
        )
    elif found.incomplete:
        outcome = "The totals lack them" if found.is_whole_trace else "Those steps were left out"
        yield Notice(
            "lost-events",
            f"Kernels are missing or unlabelled in {found.incomplete} of the calls. {outcome}.",
            "Wait for results before starting and stopping the trace, and trace fewer steps.",
        )


def _no_kernels(file: Path, trace: Trace) -> RequestError:
    said = f" The profiler said: {trace.complaints[0]}" if trace.complaints else ""
    if any(plane.startswith("/device:TPU") for plane in trace.planes):
        return RequestError(
            f"{file} is a TPU's trace, and jaxprof reads those of CPUs and GPUs.",
            "Open it in TensorBoard.",
        )
    return RequestError(
        f"{file} holds no kernel events. Its planes are {first_few(trace.planes)}.{said}",
        "Run the model inside the trace, and call block_until_ready before it stops. On a GPU, "
        "check that CUPTI is installed and has permission to profile.",
    )
