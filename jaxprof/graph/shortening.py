"""Chooses which of a model's loops to cut short, so that measuring it has a bounded cost.

A loop that is cut runs its first few iterations, and gives results of its usual shapes. A cond in
it may take other branches later on, so each branch is weighted by its runs in a whole call.
A while loop inside it is taken to run as long as it does in those first iterations.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate

from jaxprof.graph import cost, internals
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Body, Counts, Op, Shortening, nested_ops
from jaxprof.graph.steering import Steering, rough_ns

# A trace takes about a kilobyte for each operation while it is read.
_MOST_OPERATIONS, _OPERATIONS_KEPT = 200_000, 10_000
# On a CPU, this many FLOPs count as one more operation, so a call of some seconds is cut too.
_FLOPS_PER_OPERATION = 3e6
# XLA unrolls a loop of one iteration, and may peel off a first and a last.
_FEWEST_KEPT = 4
# A loop that is cut for its FLOPs has more iterations than a scan over a model's layers has.
_FEWEST_HEAVY_ITERATIONS = 200
# A cond is slight if its slowest branch is a few scalar operations, or this part of an iteration.
_SLIGHT_NS, _SLIGHT_PART = 1000, 0.05


@dataclass(frozen=True)
class Cut:
    kept: int
    iterations: float  # in a whole call, each time that the loop runs

    @property
    def factor(self) -> float:
        return self.iterations / self.kept


@dataclass(frozen=True)
class Choice:
    """A cond in a loop that is cut, whose branch may change from one iteration to the next."""

    is_counted: bool  # whether its branches' turns are those of a whole call
    is_slight: bool  # whether the model takes about as long with any branch
    schedule: tuple[int, ...] = ()  # as in `Shortening`; empty if the predicate decides


@dataclass(frozen=True)
class Cuts:
    """The loops that are cut. `turns` is how often each branch runs when its operation does."""

    loops: Mapping[Op, Cut] = field(default_factory=dict)
    turns: Mapping[Body, float] = field(default_factory=dict)
    are_counts_exact: bool = True  # False if a branch was counted in or after a loop that was cut
    choices: Mapping[Op, Choice] = field(default_factory=dict)
    short_turns: Mapping[Body, float] = field(default_factory=dict)  # of the choices' branches

    def runs_of(self, op: Op, body: Body, is_short: bool = False) -> float:
        """How often a body runs each time that its operation does."""
        if is_short and op in self.loops:
            return self.loops[op].kept
        if is_short and body in self.short_turns:
            return self.short_turns[body]
        return op.repeats if op.primitive == "scan" else self.turns.get(body, 1.0)

    def size(self, ops: Sequence[Op], is_short: bool = False, flops: float = math.inf) -> float:
        """The operations that run. Each counts once more for every `flops` that it computes."""
        total = 0.0
        for op in ops:
            for body in op.bodies:
                total += self.runs_of(op, body, is_short) * self.size(body.ops, is_short, flops)
            if not op.bodies:
                total += 1 + ((cost.flops([op]) or 0) / flops if flops < math.inf else 0)
        return total

    def factor_of(self, ops: Sequence[Op]) -> float:
        """Roughly how many times as long these operations take when their loops are whole."""
        if self.loops.keys().isdisjoint(nested_ops(ops)):
            return 1.0
        whole, short = (self.size(ops, each, _FLOPS_PER_OPERATION) for each in (False, True))
        return whole / short

    def whole_counts(self, ops: Sequence[Op], runs: float = 1.0) -> dict[Body, int]:
        """How often each branch runs in a whole call, if later iterations are like the first."""
        counts: dict[Body, int] = {}
        for op in ops:
            for body in op.bodies:
                inner = runs * self.runs_of(op, body)
                if op.branches:
                    counts[body] = round(inner)
                counts |= self.whole_counts(body.ops, inner)
        return counts

    def with_counts(self, ops: Sequence[Op], counts: Counts) -> "Cuts":
        """`counts` are of a run with these cuts."""
        turns: dict[Body, float] = {}

        def visit(inside: Sequence[Op], runs: float) -> None:
            for op in inside:
                for body in op.bodies:
                    if body in counts:
                        turns[body] = counts[body] / runs if runs else 0.0
                    visit(body.ops, counts.get(body, runs * self.runs_of(op, body, is_short=True)))

        visit(ops, 1.0)
        return Cuts(self.loops, turns, not self._reach_branches(ops))

    def with_short_counts(self, ops: Sequence[Op], counts: Counts) -> "Cuts":
        """`counts` are of a run with these cuts and schedules, which may reach more branches."""
        found, turns = self.with_counts(ops, counts).turns, dict(self.turns)
        for op, choice in self.choices.items():
            if not choice.is_counted:
                turns |= {body: found[body] for body in op.branches}
            for inner in nested_ops(each for body in op.branches for each in body.ops):
                if inner not in self.choices and not any(turns[x] for x in inner.branches):
                    turns |= {body: found[body] for body in inner.branches}
        short = {body: found[body] for op in self.choices for body in op.branches}
        return replace(self, turns=turns, short_turns=short)

    def weights(self) -> list[list[float]]:
        """For each choice, how many times as often each branch is taken in a whole call."""
        return [
            [self.turns[x] / short if (short := self.short_turns[x]) else 1.0 for x in op.branches]
            for op in self.choices
        ]

    def unknown_branches(self, op: Op) -> list[Body]:
        """A choice's branches whose time in a whole call the short one does not show."""
        if not self.choices[op].is_counted:
            return list(op.branches)
        return [body for body in op.branches if self.turns[body] and not self.short_turns[body]]

    def unknown_conds(self) -> list[Op]:
        """The conds that leave the time of a whole call unknown."""
        return [
            op
            for op, choice in self.choices.items()
            if not choice.is_slight
            and (not choice.is_counted or any(body.ops for body in self.unknown_branches(op)))
        ]

    def unknown_layers(self, graph: LayerGraph) -> list[Layer]:
        """Those in an unknown branch, and those that hold all of an unknown cond."""
        branches = [body for op in self.choices for body in self.unknown_branches(op)]
        ops = {*self.unknown_conds(), *(op for body in branches for op in nested_ops(body.ops))}
        return [x for x in graph.layers if not ops.isdisjoint(nested_ops(x.piece.ops))]

    def _reach_branches(self, ops: Sequence[Op]) -> bool:
        """Whether a while loop or a cond lies in or after a loop that is cut."""
        is_after = False
        for op in nested_ops(ops):
            if is_after and op.branches:
                return True
            is_after |= op in self.loops
        return False


def choose_cuts(graph: LayerGraph, is_on_cpu: bool, counted: Cuts) -> Cuts:
    """A while loop that has not been counted is taken to run once, and so is not cut."""
    ops, whole = graph.whole.ops, replace(counted, loops={})
    if not any(op.primitive in ("scan", "while") for op in nested_ops(ops)):
        return whole
    flops = _FLOPS_PER_OPERATION if is_on_cpu else math.inf
    if whole.size(ops, flops=flops) <= _MOST_OPERATIONS:
        return whole
    fewest = 0 if whole.size(ops) > _MOST_OPERATIONS else _FEWEST_HEAVY_ITERATIONS
    loops: dict[Op, Cut] = {}

    def shorten(inside: Sequence[Op], budget: float) -> None:
        """Outer loops are cut first, so that an iteration keeps its mix of work."""
        for op in inside:
            if not op.bodies or whole.size([op], flops=flops) <= budget:
                continue
            runs = iterations = whole.runs_of(op, op.bodies[-1])
            if _can_be_cut(op) and iterations >= fewest:
                unroll = int(op.equation.params.get("unroll") or 1)
                fitting = budget / whole.size(op.bodies[-1].ops, flops=flops)
                kept = unroll * max(int(fitting / unroll), _FEWEST_KEPT)
                if 2 * kept <= iterations:
                    loops[op], runs = Cut(kept, iterations), kept
            for body in op.bodies:
                shorten(body.ops, budget / max(runs, 1))

    shorten(ops, _OPERATIONS_KEPT)
    return replace(counted, loops=loops)


def countable_conds(graph: LayerGraph, is_on_cpu: bool) -> list[Op]:
    """The conds in loops whose branches can be counted over a whole call, at a bounded cost."""
    loops = (op for op in nested_ops(graph.whole.ops) if op.primitive in ("scan", "while"))
    found = [
        op for op in dict.fromkeys(nested_ops(loops)) if op.primitive == "cond" and op.branches
    ]
    if Steering(graph, found).is_affordable(is_on_cpu):
        return found
    conds: list[Op] = []
    for op in found:
        if Steering(graph, [*conds, op]).is_affordable(is_on_cpu):
            conds.append(op)
    return conds


def with_whole_counts(graph: LayerGraph, cuts: Cuts, counts: Counts) -> Cuts:
    """`counts` are of some conds' branches, in a whole call."""
    turns = dict(cuts.turns)
    for op in nested_ops(graph.whole.ops):
        if runs := sum(counts.get(body, 0) for body in op.branches):
            turns |= {body: counts[body] / runs for body in op.branches}
    return replace(cuts, turns=turns)


def with_choices(graph: LayerGraph, cuts: Cuts, whole: Counts) -> Cuts:
    """Finds the conds for which the first iterations may not stand for the rest.

    `whole` has the counts that are known of a whole call.
    """
    choices: dict[Op, Choice] = {}
    for loop in filter(cuts.loops.__contains__, nested_ops(graph.whole.ops)):  # The innermost last.
        inside = loop.bodies[-1].ops
        for op in nested_ops(inside):
            if op.primitive != "cond":
                continue
            if not any(map(Steering(graph, [op]).varies_in, cuts.loops)):
                continue
            is_counted = bool(op.branches) and op.branches[0] in whole
            choice = Choice(is_counted, _is_slight(op, inside))
            # Another branch could end a while loop early, and a print is better left where it is.
            if (
                is_counted
                and loop.primitive == "scan"
                and not (choice.is_slight and op.has_callback)
            ):
                counts = [whole[body] for body in op.branches]
                choice = replace(choice, schedule=_schedule(counts, cuts.loops[loop].kept))
            choices[op] = choice
    return replace(cuts, choices=choices)


def _is_slight(cond: Op, iteration: Sequence[Op]) -> bool:
    if not cond.branches:  # In a shard_map, a cond is not opened.
        names = {each.primitive.name for each in internals.nested_equations(cond.equation)}
        return names.isdisjoint({"dot_general", "conv_general_dilated", "scan", "while"})
    if any(op.primitive == "while" for op in nested_ops([cond])):
        return False
    rest = rough_ns(iteration, counts=lambda op: op.primitive != "cond")
    return rough_ns([cond]) <= max(_SLIGHT_NS, _SLIGHT_PART * rest)


def _schedule(counts: Sequence[int], kept: int) -> tuple[int, ...]:
    """Shares out the iterations as a whole call does, with at least one for each branch taken.

    The predicate is overruled, so a branch may run on earlier data than it would in the job.
    """
    spare = kept - sum(map(bool, counts))
    if spare < 0 or not any(counts):
        return ()
    shares = [bool(count) + spare * count // sum(counts) for count in counts]
    shares[counts.index(max(counts))] += kept - sum(shares)
    return tuple(accumulate(shares))


def _can_be_cut(op: Op) -> bool:
    """Under `vmap`, a while loop has a condition for each example."""
    if op.primitive == "while":
        return not op.branches[0].outputs[0].shape
    return op.primitive == "scan"


@contextmanager
def cutting(graph: LayerGraph, cuts: Cuts) -> Iterator[None]:
    """Whatever is compiled from the graph in this block has these loops cut short."""
    numbers = {op: number for number, op in enumerate(cuts.loops)}
    numbers |= {op: number for number, op in enumerate(cuts.choices) if op.branches}
    ops = nested_ops(graph.whole.ops) if numbers else ()
    holders = [op for op in ops if not numbers.keys().isdisjoint(nested_ops([op]))]
    for op in holders:
        kept = cuts.loops[op].kept if op in cuts.loops else None
        schedule = cuts.choices[op].schedule if op in cuts.choices else ()
        op.shortening = Shortening(kept, numbers.get(op), schedule, graph.constants)
    try:
        yield
    finally:
        for op in holders:
            op.shortening = None
