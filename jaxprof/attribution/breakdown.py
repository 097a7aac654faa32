"""Turns the tallies of many calls into the in-model part of each row."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic

from jaxprof.attribution.credit import Credit, Credits
from jaxprof.attribution.hlo import Instruction
from jaxprof.attribution.origins import Label
from jaxprof.attribution.tally import Joined, KernelSource, Tally
from jaxprof.results.profile import IDLE_ROW, LAYOUT_ROW, OTHER_ROW, Kernel, Row, Span
from jaxprof.results.timing import Burst, Timing

# A long loop would otherwise make a run many megabytes.
_MOST_SPANS = 20_000
_BRACKET_KINDS = {LAYOUT_ROW: "copies", OTHER_ROW: "unnamed", IDLE_ROW: "gaps"}


@dataclass(frozen=True)
class Part:
    """What one row has in the compiled model."""

    time_ms: float | None = None
    timing: Timing = field(default_factory=Timing)
    fused_into: str | None = None  # a label, until `with_hosts`
    kernels: list[Kernel] = field(default_factory=list)

    def added_to(self, row: Row) -> Row:
        return replace(
            row,
            in_model_ms=self.time_ms,
            in_model=self.timing,
            fused_into=self.fused_into,
            kernels=self.kernels,
        )


@dataclass(frozen=True)
class Breakdown(Generic[Label]):
    layers: dict[Label, Part]  # those with a part in any kernel, in the order that they first ran
    brackets: dict[str, Part]

    def bracket_rows(self, first_index: int, counted: int | None) -> list[Row]:
        """`counted` is their parameters and FLOPs: 0 where the layers' rows have all of those."""
        return [
            part.added_to(Row(index, name, _BRACKET_KINDS[name], params=counted, flops=counted))
            for index, (name, part) in enumerate(self.brackets.items(), start=first_index)
        ]


def break_down(
    bursts: Sequence[Sequence[Tally]],
    credits: Credits[Label],
    name: Callable[[Label], str],
) -> Breakdown[Label]:
    calls = [call for burst in bursts for call in burst]
    usual = _usual_calls(calls)
    by_layer: dict[Label, list[KernelSource]] = defaultdict(list)
    by_bracket: dict[str, list[KernelSource]] = {LAYOUT_ROW: [], OTHER_ROW: []}
    # For each layer, how much of its work lies in each row's kernels.
    shares: dict[Label, Counter[Label | str]] = defaultdict(Counter)
    for source, credit in credits.items():
        if credit.layer is None:
            by_bracket[credit.bracket].append(source)
        else:
            by_layer[credit.layer].append(source)
        for member, work in credit.members.items():
            shares[member][credit.row] += work

    def timed(time_in: Callable[[Tally], float]) -> Part:
        rounds = [
            Burst(0, number, [round(time_in(call), 6) for call in burst])
            for number, burst in enumerate(bursts)
            if burst
        ]
        return Part(round(statistics.fmean(map(time_in, usual)), 6), Timing.of(rounds))

    def part_of(sources: Sequence[KernelSource]) -> Part:
        part = timed(lambda call: sum(call.times.get(source, 0.0) for source in sources))
        return replace(part, kernels=[_kernel(s, credits[s], usual, name) for s in sources])

    layers = {}
    for layer, hosts in shares.items():
        host = max(hosts, key=lambda host: (hosts[host], host == layer))
        part = part_of(by_layer[layer]) if layer in by_layer else Part()
        host_name = host if isinstance(host, str) else name(host)
        layers[layer] = replace(part, fused_into=None if host == layer else host_name)
    brackets = {bracket: part_of(sources) for bracket, sources in by_bracket.items()}
    return Breakdown(layers, brackets | {IDLE_ROW: timed(lambda call: call.idle)})


def with_hosts(rows: Sequence[Row]) -> list[Row]:
    """Turns the label in each `fused_into` into that row's name and direction."""
    by_label = {row.label: row for row in rows}

    def with_host(row: Row) -> Row:
        host = by_label.get(row.fused_into or "")
        if host is None or host is row:
            return replace(row, fused_into=None)
        across = host.direction if host.is_layer and host.direction != row.direction else None
        return replace(row, fused_into=host.layer, fused_into_direction=across)

    return list(map(with_host, rows))


def _usual_calls(calls: Sequence[Tally]) -> Sequence[Tally]:
    """Without the fastest and the slowest tenth, and at least one of each if there are three.

    Means over the same calls add up to a typical call. Each row's own median would leave out its
    share of the delays that a typical call has somewhere. Cutting more unsteadies the shares.
    """
    cut = math.ceil(len(calls) / 10) if len(calls) > 2 else 0
    return sorted(calls, key=lambda call: call.total)[cut : len(calls) - cut]


def _kernel(
    source: KernelSource,
    credit: Credit[Label],
    calls: Sequence[Tally],
    name: Callable[[Label], str],
) -> Kernel:
    served, own_work = set(map(name, credit.serves)), None
    if len(credit.products) > 1 and credit.layer is not None:
        own_work = round(credit.members[credit.layer] / sum(credit.members.values()), 3)
    device_kernels = {kernel: None for call in calls for kernel in call.names.get(source, ())}
    return Kernel(
        source.name,
        _operation(source) if isinstance(source, Instruction) else source.operation or "unknown",
        round(statistics.fmean(call.times.get(source, 0.0) for call in calls), 6),
        max(call.launches[source] for call in calls),
        list(device_kernels),
        [name(member) for member in credit.members if member != credit.layer],
        served.pop() if len(served) == 1 else None,
        own_work,
    )


def _operation(instruction: Instruction) -> str:
    """What most of its work is."""
    work: Counter[str] = Counter()
    for leaf in instruction.leaves():
        work[leaf.target or leaf.opcode] += leaf.flops
    return work.most_common(1)[0][0] if work else instruction.opcode


def timeline_of(
    call: Joined, credits: Credits[Label], breakdown: Breakdown[Label]
) -> tuple[list[Span], bool]:
    """The spans of one call, and whether there were too many to keep."""
    rows: list[Label | str] = [*breakdown.layers, *breakdown.brackets]
    numbers = {row: number for number, row in enumerate(rows)}
    ordered = sorted(call, key=lambda pair: pair[0].start)
    spans = [
        Span(
            numbers[credits[source].row],
            source.name,
            (event.start - ordered[0][0].start) // 1000,
            (event.end - event.start) // 1000,
        )
        for event, source in ordered[:_MOST_SPANS]
    ]
    return spans, len(ordered) > _MOST_SPANS
