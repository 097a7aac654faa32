"""One program of a trace, as a case for each device that ran it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from jaxprof.analysis.trust import doubtful_credit
from jaxprof.attribution.breakdown import InModelPart, break_down, timeline_of, with_hosts
from jaxprof.attribution.command_buffers import is_command_buffer
from jaxprof.attribution.credit import Credits, KernelCredit, credit_each
from jaxprof.attribution.devices import DeviceLoad, find_straggler, mesh_device, with_waits
from jaxprof.attribution.events import KernelEvent, Trace
from jaxprof.attribution.hlo import HloProgram, Instruction
from jaxprof.attribution.tally import KernelSource, Stray, Tally, tally_each
from jaxprof.attribution.traffic import large_replicated_arrays, with_silent_rows
from jaxprof.importers.scope_names import ScopeLabel, ScopeNames
from jaxprof.importers.steps import TracedSteps
from jaxprof.results import stats
from jaxprof.results.communication import Mesh
from jaxprof.results.file_format.upgrading import with_method
from jaxprof.results.profile import (
    BACKWARD,
    FORWARD,
    IDLE_ROW,
    LAYOUT_ROW,
    Case,
    Notice,
    Row,
    Tracing,
    label_of,
)


@dataclass(frozen=True, eq=False)
class DeviceProgram:
    """What one program did on one device."""

    trace: Trace
    device: str
    program_id: int | None
    steps: TracedSteps
    warnings: list[Notice]  # of the whole trace

    @property
    def only_copies(self) -> bool:
        return all(event.is_copy for event in self.steps.events())


_Tallies = dict[DeviceProgram, dict[int, Tally]]  # by the call's number


def cases_of(
    parts: Sequence[DeviceProgram], program: HloProgram | None, is_outside: bool
) -> list[Case]:
    """`is_outside` says that these kernels ran beside a trace's programs, and in none of them."""
    tallies = {
        part: dict(zip(part.steps.steps, tally_each(part.steps.steps.values()), strict=True))
        for part in parts
    }
    together, shared = _in_step(parts)
    for number in shared:
        calls = with_waits([tallies[part][number] for part in together])
        for part, call in zip(together, calls, strict=True):
            tallies[part][number] = call
    last = find_straggler(
        [[DeviceLoad.of(tallies[part][number]) for part in together] for number in shared]
    )
    sources = dict.fromkeys(
        x for own in tallies.values() for call in own.values() for x in call.times
    )
    kernels = [source for source in sources if isinstance(source, Instruction)]
    names = ScopeNames(leaf.op_name for kernel in kernels for leaf in (kernel, *kernel.leaves()))
    credits = credit_each(sources, names) if program else {s: _by_operation(s) for s in sources}
    messages = [x.collective.message for x in kernels if x.collective and x.collective.message]
    devices = max([len(parts), *(len(message.group) for message in messages)])
    mesh = None
    if devices > 1:
        mesh = Mesh(shares_cores=parts[0].device.startswith("cpu") and _share_a_host(parts))
    if mesh and program:
        replicated = large_replicated_arrays(program.replicated, program.argument_bytes)
        mesh = replace(mesh, axes=program.mesh, replicated=replicated)

    cases = []
    for part in parts:
        own = tallies[part]
        peers, numbers = [part], list(own)
        if part in together and shared:
            peers, numbers = together, shared
        totals = {number: tallies[peers[0]][number].total for number in numbers}
        typical = stats.median_item(numbers, key=totals.__getitem__)
        steps = (x.steps.steps[typical] for x in peers if x.trace is part.trace)
        origin = min(event.start for step in steps for each in step for event, _ in each)
        case = _case(part, own, credits, program, timeline_call=typical, origin=origin)
        notes = [
            *_notes_on_names(part, program, names, is_outside),
            *_notes_on_steps(part, tallies),
            *case.notes,
        ]
        if len(parts) < devices:
            notes.append(f"The trace has {len(parts)} of at least {devices} devices that ran it.")
        case = replace(case, notes=notes, devices=devices)
        if mesh and case.tracing:
            lags = last is not None and part is together[last]
            loads = list(map(DeviceLoad.of, own.values()))
            member = mesh_device(part.device, loads, case.tracing.timeline, lags)
            tracing, rows = replace(case.tracing, timeline=[]), case.rows
            rows = with_silent_rows(rows) if program else rows
            case = replace(case, rows=rows, tracing=tracing, mesh=replace(mesh, members=[member]))
        cases.append(replace(case, warnings=[*case.warnings, *doubtful_credit(case)]))
    return cases


def _in_step(parts: Sequence[DeviceProgram]) -> tuple[list[DeviceProgram], list[int]]:
    """The devices that traced the same calls, and the calls that are whole on all such devices."""
    ((calls, _),) = Counter(part.steps.calls for part in parts).most_common(1)
    together = [part for part in parts if part.steps.calls == calls]
    numbers = together[0].steps.steps
    return together, [at for at in numbers if all(at in part.steps.steps for part in together)]


def _share_a_host(parts: Sequence[DeviceProgram]) -> bool:
    return len({id(part.trace) for part in parts}) < len(parts)


def _by_operation(source: KernelSource) -> KernelCredit[ScopeLabel]:
    """With no HLO at all, a kernel's row is what the trace calls its operation."""
    assert isinstance(source, Stray)
    label = ScopeLabel(FORWARD, (), source.operation or source.name)
    return (
        KernelCredit(bracket=LAYOUT_ROW)
        if source.is_copy
        else KernelCredit(label, members={label: 1})
    )


def _case(
    part: DeviceProgram,
    tallies: Mapping[int, Tally],
    all_credits: Credits[ScopeLabel],
    program: HloProgram | None,
    timeline_call: int,
    origin: int,
) -> Case:
    """The timeline shows the call with the number `timeline_call`, timed from `origin`."""
    credits = {source: all_credits[source] for call in tallies.values() for source in call.times}
    breakdown = break_down(
        [list(tallies.values())],
        credits,
        lambda label: label_of(label.name, label.direction),
        mesh=program.mesh if program else None,
    )
    # A layer with a share of another's kernel is of the kind of its own product in it.
    kinds = {at: each.product_kinds[at] for each in credits.values() for at in each.shares}
    rows = [
        _row(index, label, part, kinds.get(label))
        for index, (label, part) in enumerate(breakdown.layers.items())
    ]
    rows = with_hosts([*rows, *breakdown.bracket_rows(len(rows), counted=None)])
    if not program:  # Nothing tells a gap inside a program from a wait between two.
        rows = [row for row in rows if row.layer != IDLE_ROW]
    step = [pair for execution in part.steps.steps[timeline_call] for pair in execution]
    spans, is_cut = timeline_of(step, credits, breakdown, origin)
    notes = []
    if any(row.direction == BACKWARD for row in rows):
        notes.append("Work outside the gradient, such as an optimizer's, counts as forward.")
    events = list(part.steps.events())
    calls = len(tallies) if part.steps.calls else None
    case = Case(
        _with_costs(rows, part) if part.trace.costs else rows,
        device=part.device,
        device_name=part.trace.device_names.get(part.device),
        location=part.trace.host,
        runtime="xla" if program or any(event.hlo_op for event in events) else "unknown",
        tracing=Tracing(calls, timeline=spans, timeline_is_cut=is_cut),
        peaks=part.trace.peaks.get(part.device),
        notes=notes,
        warnings=[*part.warnings, *_warnings(events, part.steps)],
    )
    return with_method(case)


def _with_costs(rows: Sequence[Row], part: DeviceProgram) -> list[Row]:
    """A kernel's FLOPs and bytes go where its time does. A collective's are no compute."""
    flops: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    unknown: set[str] = set()
    for row in rows:
        for kernel in (kernel for kernel in row.kernels if not kernel.collective):
            cost = part.trace.costs.get((part.program_id, kernel.name))
            for label, share in (kernel.shares or {row.label: 1.0}).items():
                if cost is None:
                    unknown.add(label)
                else:
                    flops[label] += round(share * kernel.launches * cost[0])
                    moved[label] += round(share * kernel.launches * cost[1])
    return [
        replace(row, flops=flops[row.label], bytes=moved[row.label])
        if row.is_layer and row.label in flops and row.label not in unknown
        else row
        for row in rows
    ]


def _row(index: int, label: ScopeLabel, part: InModelPart, shared_kind: str | None) -> Row:
    row = Row(
        index=index,
        layer=label.name,
        kind=label.operation or shared_kind or _kind_by_kernels(part),
        path=list(label.path),
        operation=label.operation,
        direction=label.direction,
        calls=None,
    )
    return part.added_to(row)


def _kind_by_kernels(part: InModelPart) -> str:
    """A convolution or a matmul if the row has any, or else the operation that computes longest."""
    time_by_operation: Counter[str] = Counter()
    for kernel in part.kernels:
        time_by_operation.update({kernel.operation: 0.0 if kernel.collective else kernel.time_ms})
    for product in ("convolution", "dot"):
        if product in time_by_operation:
            return product
    if time_by_operation:
        return time_by_operation.most_common(1)[0][0]
    return "collective" if part.traffic else "fused"


def _notes_on_names(
    part: DeviceProgram, program: HloProgram | None, names: ScopeNames, is_outside: bool
) -> Iterator[str]:
    if part.only_copies:
        yield (
            "These are copies, such as those between the host and the device, and belong to no "
            "layer."
        )
    elif is_outside:
        yield "Rows are by op: these kernels ran outside every program, or lost their labels."
    elif not program:
        yield (
            "Rows are by op, not by layer: the trace holds no HLO, which is where scope names are "
            "kept. It is not from JAX, or was taken with enable_hlo_proto off."
        )
    elif not names.has_scopes:
        yield (
            "Rows are by op, not by layer: the traced code has no scope names. Under jit, Linen "
            "adds them; NNX, Equinox and plain functions need jax.named_scope. `jaxprof layers` "
            "names the layers of any of them."
        )


def _notes_on_steps(part: DeviceProgram, tallies: _Tallies) -> Iterator[str]:
    totals = [call.total for own in tallies.values() for call in own.values()]
    if not part.steps.calls:
        yield "Times are totals over the whole trace, in which calls could not be told apart."
    elif len(tallies[part]) > 1:
        where = " on its devices" if len(tallies) > 1 else ""
        yield (
            f"Times are for a typical step. The trace has {len(tallies[part])}, which took from "
            f"{min(totals):.4g} to {max(totals):.4g} ms{where}."
        )


def _warnings(events: Sequence[KernelEvent], found: TracedSteps) -> Iterator[Notice]:
    if any(map(is_command_buffer, events)):
        yield Notice(
            "command-buffers",
            "Command buffers (CUDA graphs) hide which instruction some kernels belong to.",
            "Trace again with XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value).",
        )
    elif found.incomplete:
        outcome = "Those steps were left out" if found.calls else "The totals lack them"
        yield Notice(
            "lost-events",
            f"Kernels are missing or unlabelled in {found.incomplete} of the calls. {outcome}.",
            "Wait for results before starting and stopping the trace, and trace fewer steps.",
        )
