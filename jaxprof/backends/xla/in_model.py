"""Each layer's time inside the compiled model, from the events of calls to it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxprof.attribution.breakdown import Breakdown, Part, break_down, timeline_of
from jaxprof.attribution.credit import credit_each
from jaxprof.attribution.events import Event
from jaxprof.attribution.hlo import Program
from jaxprof.attribution.losses import Expectation, KernelCounts, fullest
from jaxprof.attribution.tally import Joined, Tally, join, tally
from jaxprof.backends.xla.layer_labels import LayerLabels
from jaxprof.errors import first_few
from jaxprof.graph import cost
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.results.profile import IDLE_ROW, Notice, Tracing
from jaxprof.results.timing import Timing

_MOST_EVENTS_KEPT = 200_000


@dataclass(frozen=True)
class InModel:
    breakdown: Breakdown[Layer]  # with a part for every layer
    tracing: Tracing  # its spans number the layers, then the bracketed rows
    warnings: list[Notice]


@dataclass(frozen=True)
class _Call:
    round: int
    tally: Tally
    counts: KernelCounts


class ProfiledCalls:
    """Collects the events of calls to one program. It runs nothing, so any trace can feed it."""

    def __init__(self, graph: LayerGraph, program: Program) -> None:
        self._graph, self._program = graph, program
        self._labels = LayerLabels(graph, program)
        self._expected = Expectation(program)
        self._calls: list[_Call] = []
        self._examples: list[tuple[_Call, Joined]] = []  # for the timeline
        self._complaints: dict[str, None] = {}

    def add(
        self, round_number: int, calls: Sequence[Sequence[Event]], complaints: Sequence[str] = ()
    ) -> None:
        found = []
        for events in calls:
            joined = join(events, self._program)
            counted = tally([joined])
            found.append(
                (_Call(round_number, counted, self._expected.counts_of(counted.launches)), joined)
            )
        self._calls += [call for call, _ in found]
        best = [found[place] for place in fullest([call.counts for call, _ in found])]
        if sum(len(joined) for _, joined in self._examples) < _MOST_EVENTS_KEPT:
            self._examples.append(sorted(best, key=lambda p: p[0].tally.total)[len(best) // 2])
        self._complaints |= dict.fromkeys(complaints)

    def result(
        self, wall: Timing, changed_settings: Mapping[str, str], disturbed: Collection[int] = ()
    ) -> InModel:
        """`disturbed` numbers the calls to leave out, unless no other is as complete."""
        best = fullest([call.counts for call in self._calls])
        calm = [place for place in best if place not in disturbed]
        whole = [self._calls[place] for place in calm or best]
        bursts: list[list[Tally]] = [[] for _ in range(self._calls[-1].round + 1)]
        for call in whole:
            bursts[call.round].append(call.tally)
        missing = {instruction for call in whole for instruction in call.counts.missing}
        sources = [*(source for call in whole for source in call.tally.times), *missing]
        credits = self._labels.with_hidden_members(credit_each(sources, self._labels))
        breakdown = break_down(bursts, credits, lambda layer: layer.label)
        owners = {credits[instruction].layer for instruction in missing}
        unknown = [layer for layer in self._graph.layers if layer in owners]

        parts = {layer: breakdown.layers.get(layer) or _gone(layer) for layer in self._graph.layers}
        parts |= dict.fromkeys(unknown, Part())
        # A lost kernel would pass for a gap.
        brackets = breakdown.brackets | ({IDLE_ROW: Part()} if missing else {})
        breakdown = Breakdown(parts, brackets)

        typical = sorted(call.tally.total for call in whole)[len(whole) // 2]
        _, example = min(
            self._examples,
            key=lambda p: (len(p[0].counts.missing), abs(p[0].tally.total - typical)),
        )
        example = [(event, source) for event, source in example if source in credits]
        spans, is_cut = timeline_of(example, credits, breakdown)
        tracing = Tracing(len(whole), wall, dict(changed_settings), spans, is_cut, not missing)
        warnings = list(self._losses(len(best), bool(missing), unknown))
        return InModel(breakdown, tracing, warnings)

    def _losses(self, kept: int, in_every_call: bool, unknown: list[Layer]) -> Iterator[Notice]:
        said = f" The profiler said: {next(iter(self._complaints))}" if self._complaints else ""
        advice = "The profiler's buffers may be full. Close other profilers, or lower --runs."
        if in_every_call:
            names = first_few([*(layer.label for layer in unknown), IDLE_ROW])
            message = f"Every traced call lacks some kernels, so the time of {names} is unknown."
            yield Notice("lost-events", message + said, advice, tuple(x.label for x in unknown))
        elif lost := len(self._calls) - kept:
            message = f"{lost} of {len(self._calls)} traced calls lack events, and were left out."
            yield Notice("lost-events", message + said, advice)
        elif said:
            yield Notice("profiler-warning", said.strip(), "No kernel was found to be missing.")


def _gone(layer: Layer) -> Part:
    """For a layer with no part in any kernel. A reshape, say, costs the compiled model nothing."""
    return Part(0.0) if cost.flops(layer.piece.ops) == 0 else Part()
