"""Decides which layer each op of a converted model belongs to.

Names alone would mislead: a tensor's lists every layer that shares a constant with its op. So a
name counts only if the data flow allows it, and a tensor that holds a layer's output ends it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from jaxprof.backends.tflite.converter.calls import Call, named_in
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph


@dataclass
class OpMap:
    owners: dict[int, int] = field(default_factory=dict)  # the call that each op is credited to
    ended_by: dict[int, int] = field(default_factory=dict)  # the op that ends each call
    holds: dict[int, int] = field(default_factory=dict)  # the call whose output a tensor is


def map_ops(
    graph: Graph,
    calls: Sequence[Call],
    output_calls: Sequence[Sequence[int]],
    matches: Callable[[int], Collection[int]],
) -> OpMap:
    """`matches` gives the calls whose outputs have a tensor's values. Sets of calls are bits."""
    lineage: list[int] = []  # each call with all that it depends on
    for number, call in enumerate(calls):
        lineage.append(_union([1 << number, *(lineage[each] for each in call.reads)]))
    finals = dict(zip(graph.subgraph.outputs, output_calls, strict=True))
    # Upstream of each tensor that depends on the inputs: the calls ended, and those begun.
    ended = dict.fromkeys(graph.subgraph.inputs, 0)
    begun = dict(ended)
    found = OpMap()
    contracted: set[int | None] = set()  # the calls that already have a matmul or a convolution

    for op in graph.ops:
        reads, writes = [t for t in graph.reads(op) if t in ended], graph.writes(op)
        done, seen = _union([ended[t] for t in reads]), _union([begun[t] for t in reads])
        named = [c for t in writes for c in named_in(graph.name(t)) if calls[c].varies or not reads]
        fresh = [c for c in named if not done >> c & 1 and c not in found.ended_by]
        ends = 0
        for tensor in writes if reads else ():
            equal = [c for c in matches(tensor) if calls[c].varies and not done >> c & 1]
            last = _last_in(equal, named, lambda c: not lineage[c] & ~(seen | 1 << c))  # noqa: B023
            if last is not None:
                found.holds[tensor] = last
                ends |= lineage[last]
            ends |= _union([lineage[c] for c in finals.get(tensor, ()) if calls[c].varies])
        ending = [c for c in _members(ends & ~done) if c not in found.ended_by]

        if ending:
            candidates = [c for c in ending if c in named] or ending
        else:
            allowed = seen | _union([1 << c for c in fresh])
            candidates = [c for c in fresh if not _work(calls, lineage[c] & ~allowed)]
            # A layer that seemed to have ended can go on, to reshape or to give a second output.
            going_on = [c for c in named if not lineage[c] & ~(seen | 1 << c)]
            # One with several outputs can also have a branch beside the one that ended it.
            beside = [c for c in named if c in found.ended_by and not done >> c & 1]
            beside = [c for c in beside if not seen & ~lineage[c]]
            candidates = candidates or sorted(beside)[:1] or fresh[:1] or sorted(going_on)[-1:]
        if graph.kind(op) in CONTRACTIONS:
            heavy = [c for c in candidates if calls[c].contracts]
            candidates = heavy or [c for c in ending + fresh if calls[c].contracts] or candidates
            # A dense layer's bias can be folded into the next one, whose op then ends them both.
            candidates = [c for c in candidates if c not in contracted] or candidates
        if candidates:
            found.owners[op] = max(sorted(candidates), key=lambda c: calls[c].flops)
        if graph.kind(op) in CONTRACTIONS:
            contracted.add(found.owners.get(op))
        found.ended_by.update(dict.fromkeys(ending, op))
        for tensor in writes if reads else ():
            ended[tensor] = done | ends
            begun[tensor] = seen | ends | _union([lineage[c] for c in candidates])
    return found


def _last_in(equal: list[int], named: list[int], is_next: Callable[[int], bool]) -> int | None:
    """Several layers can give the same values, as a reshape or a ReLU of positive numbers does."""
    if confirmed := [call for call in equal if call in named]:
        return max(confirmed)
    return min(filter(is_next, equal), default=None) if named else min(equal, default=None)


def _work(calls: Sequence[Call], bits: int) -> bool:
    return any(calls[call].flops for call in _members(bits))


def _union(sets: Sequence[int]) -> int:
    bits = 0
    for each in sets:
        bits |= each
    return bits


def _members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
