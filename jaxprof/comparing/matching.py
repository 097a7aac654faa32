"""Which row of one case is which row of another. A row in doubt stays unmatched."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxprof.results.profile import Case, Row

Key = tuple[str, str]

# Each tool has its own words for a kind. The first pattern that fits names its family.
_FAMILIES = {
    "pool": r"pool",
    "conv": r"conv(?!ert)",
    "dense": r"^(dense|linear|fully_?connected|inner_?product|gemm|mat_?mul|dot)",
    "activation": r"relu|activation|[cgs]elu$|^elu$|silu|sigmoid|logistic|tanh|swish",
    "flatten": r"flatten|reshape|squeeze",
    "batch_norm": r"batch_?norm",
    "concat": r"concat",
    "softmax": r"softmax",
    "dropout": r"dropout",
    "add": r"^(add|eltwise)$",
}
_SETTINGS = ("out_channels", "out_features", "kernel_size", "stride", "padding", "groups")
# What a framework counts up: `relu#2`, and Linen's `Dense_1`.
_COUNTER = re.compile(r"#\d+(?=/|$)|(?<=[A-Za-z0-9])_\d+(?=/|#|$)")


@dataclass(frozen=True)
class Matches:
    partners: dict[Key, Key]  # the baseline's key for each of the other's
    by_shape: set[Key]  # the other's that were not matched by name
    in_doubt: int  # rows that are like several others, and so have no partner


def match(base: Case, other: Case) -> Matches:
    is_foreign = base.tool != other.tool or len({base.framework, other.framework} - {None}) > 1
    ours, theirs = ({row.key: row for row in case.rows} for case in (base, other))
    recounted = _recounted(base.rows, other.rows)
    partners = {}
    for key, row in theirs.items():
        if own := ours.get(key):
            is_another = is_foreign and len({family_of(own), family_of(row)} - {None}) > 1
            has_moved = _series(row) in recounted and not _alike(own, base, row, other)
            if not (is_another or has_moved):
                partners[key] = key

    def unmatched(case: Case) -> list[Row]:
        rows = (row for row in case.rows if row.is_layer and row.key not in partners)
        return [row for row in rows if is_foreign or _series(row) in recounted]

    pairs, in_doubt = _by_shape(unmatched(base), base, unmatched(other), other, is_foreign)
    by_shape = {row.key: own.key for own, row in pairs}
    return Matches(partners | by_shape, set(by_shape), in_doubt)


def family_of(row: Row) -> str | None:
    return next((name for name, words in _FAMILIES.items() if re.search(words, row.kind)), None)


def _series(row: Row) -> Key:
    """Another tool's rows have no parameters, and their numbers are part of their names."""
    name = row.layer.partition("#")[0] if row.params is None else _COUNTER.sub("", row.layer)
    return row.direction, name


def _recounted(ours: Sequence[Row], theirs: Sequence[Row]) -> set[Key]:
    """Where a layer joined or left a numbered series, a number may now be another layer's."""
    before, after = Counter(map(_series, ours)), Counter(map(_series, theirs))
    return {series for series in before if after[series] not in (0, before[series])}


def _shape(row: Row, case: Case, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """That of the largest, for one example, and the same wherever the channels are."""
    if not shapes:
        return None
    shape = max(shapes, key=math.prod)
    sizes = [size for size in (shape[1:] if shape[:1] == [case.batch] else shape) if size != 1]
    return (math.prod(sizes),) if family_of(row) == "dense" else tuple(sorted(sizes))


def _alike(own: Row, base: Case, row: Row, other: Case) -> bool:
    """They agree in all that is known of both, and something is."""

    def facts(each: Row, case: Case) -> list[object]:
        shapes = [_shape(each, case, x) for x in (each.input_shapes, each.output_shapes)]
        sizes = [each.settings.get(n) for n in _SETTINGS]
        return [*shapes, each.params or None, *(size and set(size) for size in sizes)]

    pairs = zip(facts(own, base), facts(row, other), strict=True)
    known = [ours == theirs for ours, theirs in pairs if ours is not None and theirs is not None]
    return bool(known) and all(known)


def _by_shape(
    ours: Sequence[Row], base: Case, theirs: Sequence[Row], other: Case, is_foreign: bool
) -> tuple[list[tuple[Row, Row]], int]:
    """Rows of one kind and shape pair in order, but only if both cases have equally many."""
    alike: dict[Hashable, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, (rows, case) in enumerate([(ours, base), (theirs, other)]):
        for row in rows:
            kind = (
                family_of(row)
                if is_foreign
                else (_series(row), row.kind, row.params, str(row.settings))
            )
            if kind and (shape := _shape(row, case, row.input_shapes)) is not None:
                alike[row.direction, kind, shape][side].append(row)
    both = [(own, rows) for own, rows in alike.values() if own and rows]
    pairs = [
        (first, second)
        for own, rows in both
        if len(own) == len(rows)
        for first, second in zip(own, rows, strict=True)
        if _alike(first, base, second, other)
    ]
    kept = _uncrossed(sorted(pairs, key=lambda pair: pair[0].index))
    return kept, sum(len(rows) for _, rows in both) - len(kept)


def _uncrossed(pairs: Sequence[tuple[Row, Row]]) -> list[tuple[Row, Row]]:
    """Where two tools run branches in different orders, the order says nothing."""
    places = [row.index for _, row in pairs]
    highest, lowest = accumulate(places, max), [*accumulate(places[::-1], min)][::-1]
    return [pair for pair, high, low in zip(pairs, highest, lowest, strict=True) if high == low]
