"""Decides which layer each op of a converted model belongs to.

Names alone would mislead: a tensor's name lists every layer that shares a constant with its op. So
a name counts only if the data flow allows it, and a tensor that has the values of a layer's output
ends that layer.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.conversion import LayerCall, calls_named_in
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph

# Well above float32 rounding in a deep network, and well below the effect of any real layer.
_TOLERANCE = 1e-3
# Rounding alone can put this much between two tensors, or make a tensor this many times as far off.
_ROUNDING, _AS_CLOSE = 1e-5, 10
# Past this a value is a mask. The converter writes -inf as the lowest float.
_LARGEST = 1e30
# So many values are compared first, which rules out most orders of the axes.
_SAMPLE_SIZE = 512
_MOST_PERMUTED_AXES = 5


@dataclass
class OpMap:
    owners: dict[int, int] = field(default_factory=dict)  # the call that each op is credited to
    ended_by: dict[int, int] = field(default_factory=dict)  # the op that ends each call
    holds: dict[int, int] = field(default_factory=dict)  # the call whose output a tensor is


def map_ops(
    graph: Graph,
    calls: Sequence[LayerCall],
    output_calls: Sequence[Sequence[int]],
    matches: Callable[[int], Collection[int]],
) -> OpMap:
    """`matches` gives the calls whose outputs have a tensor's values.

    A set of calls is held as an integer, with a bit for each call.
    """
    lineage: list[int] = []  # each call with all that it depends on
    for number, call in enumerate(calls):
        lineage.append(_union([1 << number, *(lineage[each] for each in call.reads)]))
    finals = dict(zip(graph.subgraph.outputs, output_calls, strict=True))
    # Upstream of each tensor that depends on the inputs: the calls ended, and the calls begun.
    ended = dict.fromkeys(graph.subgraph.inputs, 0)
    begun = dict(ended)
    found = OpMap()
    contracted: set[int | None] = set()  # the calls that already have a matmul or a convolution

    for op in graph.ops:
        reads, writes = [t for t in graph.reads(op) if t in ended], graph.writes(op)
        done, seen = _union([ended[t] for t in reads]), _union([begun[t] for t in reads])
        named = [
            c for t in writes for c in calls_named_in(graph.name(t)) if calls[c].varies or not reads
        ]
        fresh = [c for c in named if not _has(done, c) and c not in found.ended_by]
        ends = 0
        varying_writes = writes if reads else []
        for tensor in varying_writes:
            equal = [c for c in matches(tensor) if calls[c].varies and not _has(done, c)]
            last = _call_ended(equal, named, lambda c: not lineage[c] & ~(seen | 1 << c))  # noqa: B023
            if last is not None:
                found.holds[tensor] = last
                ends |= lineage[last]
            ends |= _union([lineage[c] for c in finals.get(tensor, ()) if calls[c].varies])
        ending = [c for c in _members(ends & ~done) if c not in found.ended_by]

        if ending:
            candidates = [c for c in ending if c in named] or ending
        else:
            allowed = seen | _union([1 << c for c in fresh])
            candidates = [c for c in fresh if not _has_flops(calls, lineage[c] & ~allowed)]
            # A layer that seemed to have ended can go on, to reshape or to give a second output.
            continuing = [c for c in named if not lineage[c] & ~(seen | 1 << c)]
            # A layer with several outputs can also have a branch beside the op that ended it.
            beside = [c for c in named if c in found.ended_by and not _has(done, c)]
            beside = [c for c in beside if not seen & ~lineage[c]]
            candidates = candidates or sorted(beside)[:1] or fresh[:1] or sorted(continuing)[-1:]
        if graph.kind(op) in CONTRACTIONS:
            heavy = [c for c in candidates if calls[c].contracts]
            candidates = heavy or [c for c in ending + fresh if calls[c].contracts] or candidates
            # A dense layer's bias can be folded into the next layer, whose op then ends both.
            candidates = [c for c in candidates if c not in contracted] or candidates
        if candidates:
            found.owners[op] = max(sorted(candidates), key=lambda c: calls[c].flops)
        if graph.kind(op) in CONTRACTIONS:
            contracted.add(found.owners.get(op))
        found.ended_by.update(dict.fromkeys(ending, op))
        for tensor in varying_writes:
            ended[tensor] = done | ends
            begun[tensor] = seen | ends | _union([lineage[c] for c in candidates])
    return found


def _call_ended(equal: list[int], named: list[int], is_next: Callable[[int], bool]) -> int | None:
    """The call that a tensor ends, among the calls whose outputs `equal` it.

    Several layers can give the same values, as a reshape or a ReLU of positive numbers does.
    """
    if confirmed := [call for call in equal if call in named]:
        return max(confirmed)
    return min(filter(is_next, equal), default=None) if named else min(equal, default=None)


def _has_flops(calls: Sequence[LayerCall], bits: int) -> bool:
    return any(calls[call].flops for call in _members(bits))


def _has(bits: int, call: int) -> bool:
    return bool(bits >> call & 1)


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


class OutputMatcher:
    """Finds which of a converted model's tensors hold which calls' outputs, by their values."""

    def __init__(self, outputs: Mapping[tuple[int, int], Any]) -> None:
        """Takes JAX's arrays, by call and position."""
        self._by_size = defaultdict(list)
        for output, array in outputs.items():
            self._by_size[array.size].append((output, array, _norm(_unmasked(array))))

    def matches(self, tensors: Iterable[tuple[int, Any]]) -> dict[int, dict[int, Any]]:
        """By tensor, each call that gave its values, and JAX's array in the tensor's axis order.

        A layer that changes little, such as a norm of what is nearly normal, has steps that come
        close to its output. Only the tensors that are about as close as the closest hold it.
        """
        near = [(number, *match) for number, x in tensors for match in self._near(x)]
        least: dict[tuple[int, int], float] = {}
        for _, output, _, distance in near:
            least[output] = min(distance, least.get(output, distance))
        found: dict[int, dict[int, Any]] = defaultdict(dict)
        for number, output, arranged, distance in near:
            if distance <= max(_ROUNDING, _AS_CLOSE * least[output]):
                found[number].setdefault(output[0], arranged)
        return found

    def _near(self, tensor: Any) -> Iterator[tuple[tuple[int, int], Any, float]]:
        if tensor.size not in self._by_size:
            return
        flat = _unmasked(tensor).reshape(-1)
        norm, has_mask = _norm(flat), _has_mask(tensor)
        for output, array, own_norm in self._by_size[tensor.size]:
            allowed = _TOLERANCE * own_norm
            if abs(norm - own_norm) > allowed or (has_mask and not _has_mask(array)):
                continue  # A NaN is not the zero that a `where` then makes of it.
            if match := _find_axis_order(array, flat, allowed):
                yield output, match[0], match[1] / (own_norm or 1.0)


def _find_axis_order(array: Any, flat: Any, allowed: float) -> tuple[Any, float] | None:
    """`array` with its axes in the order that is close to `flat`, and the distance. Or None.

    The converter moves the channels last, and may merge or split axes.
    """
    array = np.squeeze(array)
    orders = itertools.permutations(range(array.ndim))
    sample = np.linspace(0, flat.size - 1, min(_SAMPLE_SIZE, flat.size)).astype(int)
    rough = 100 * allowed * (sample.size / flat.size) ** 0.5
    for order in itertools.islice(orders, None if array.ndim <= _MOST_PERMUTED_AXES else 1):
        moved = array.transpose(order)
        is_near = _norm(_unmasked(moved.flat[sample]) - flat[sample]) <= rough
        if is_near and (distance := _norm(_unmasked(moved).reshape(-1) - flat)) <= allowed:
            return moved, distance
    return None


def _has_mask(array: Any) -> bool:
    with np.errstate(invalid="ignore"):
        return not (np.abs(array) < _LARGEST).all()


def _unmasked(array: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(array) < _LARGEST, array, 0)


def _norm(array: Any) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))
