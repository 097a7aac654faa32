"""Which row of one case is which row of another. A row in doubt stays unmatched."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jaxprof.results.profile import Case, Row, RowKey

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
    partners: dict[RowKey, RowKey]  # for a row of the later case, the baseline's row
    by_shape: set[RowKey]  # the later case's rows that were matched by shape, and not by name
    in_doubt: int  # rows that are like several others, and so have no partner


def match(base: Case, other: Case) -> Matches:
    is_foreign = base.tool != other.tool or len({base.framework, other.framework} - {None}) > 1
    ours, theirs = ({row.key: row for row in case.rows} for case in (base, other))
    renumbered = _renumbered_series(base.rows, other.rows)
    partners = {}
    for key, row in theirs.items():
        if own := ours.get(key):
            is_another = is_foreign and len({family_of(own), family_of(row)} - {None}) > 1
            has_moved = _series(row) in renumbered and not _are_alike(own, base, row, other)
            if not (is_another or has_moved):
                partners[key] = key

    def unmatched(case: Case) -> list[Row]:
        rows = (row for row in case.rows if row.is_layer and row.key not in partners)
        return [row for row in rows if is_foreign or _series(row) in renumbered]

    pairs, in_doubt = _match_by_shape(unmatched(base), base, unmatched(other), other, is_foreign)
    by_shape = {row.key: own.key for own, row in pairs}
    return Matches(partners | by_shape, set(by_shape), in_doubt)


def family_of(row: Row) -> str | None:
    return next((name for name, words in _FAMILIES.items() if re.search(words, row.kind)), None)


def _series(row: Row) -> RowKey:
    """The row's key without the numbers that a framework counts up.

    Another tool's rows have no parameters, and their numbers are part of their names.
    """
    name = row.layer.partition("#")[0] if row.params is None else _COUNTER.sub("", row.layer)
    return row.direction, name


def _renumbered_series(ours: Sequence[Row], theirs: Sequence[Row]) -> set[RowKey]:
    """Where a layer joined or left a numbered series, a number may now be another layer's."""
    before, after = Counter(map(_series, ours)), Counter(map(_series, theirs))
    return {series for series in before if after[series] not in (0, before[series])}


def _shape(row: Row, case: Case, shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """The largest of the shapes, for one example, in a form that ignores where channels are."""
    if not shapes:
        return None
    shape = max(shapes, key=math.prod)
    sizes = [size for size in (shape[1:] if shape[:1] == [case.batch] else shape) if size != 1]
    return (math.prod(sizes),) if family_of(row) == "dense" else tuple(sorted(sizes))


def _are_alike(own: Row, base: Case, row: Row, other: Case) -> bool:
    """Whether the rows agree in every fact that both have, and have at least one in common."""

    def facts(each: Row, case: Case) -> list[object]:
        settings = [each.settings.get(name) for name in _SETTINGS]
        return [
            _shape(each, case, each.input_shapes),
            _shape(each, case, each.output_shapes),
            each.params or None,
            *(None if sizes is None else set(sizes) for sizes in settings),
        ]

    pairs = zip(facts(own, base), facts(row, other), strict=True)
    known = [ours == theirs for ours, theirs in pairs if ours is not None and theirs is not None]
    return bool(known) and all(known)


def _match_by_shape(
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
        if _are_alike(first, base, second, other)
    ]
    kept = _drop_crossed(sorted(pairs, key=lambda pair: pair[0].index))
    return kept, sum(len(rows) for _, rows in both) - len(kept)


def _drop_crossed(pairs: Sequence[tuple[Row, Row]]) -> list[tuple[Row, Row]]:
    """Drops pairs that cross: where two tools run branches in other orders, order says nothing."""
    indices = [row.index for _, row in pairs]
    # A pair stays if no earlier pair has a higher index, and no later pair a lower one.
    highest, lowest = accumulate(indices, max), [*accumulate(indices[::-1], min)][::-1]
    return [pair for pair, high, low in zip(pairs, highest, lowest, strict=True) if high == low]
