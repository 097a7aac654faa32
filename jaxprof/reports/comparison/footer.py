"""What stands below the table of a comparison: its totals, and notes on how to read it."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxprof.analysis.usage import peak_bytes_by_kind
from jaxprof.comparing import evidence
from jaxprof.comparing.changes import ComparedRow, Table, has_every_time
from jaxprof.comparing.differences import differences
from jaxprof.comparing.grouping import is_copy
from jaxprof.comparing.pairing import Side
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.comparison.sentences import NOTABLE_DRIFT
from jaxprof.reports.tables import footer
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.profile import OVERHEAD_ROWS, Row, total
from jaxprof.results.resources import Held

_JUDGED_BY = {
    evidence.PAIRS: "The two sides took turns. Verdicts use the spread between pairs of processes, "
    "plus a margin of {:.1%}.",
    evidence.PROCESSES: "Verdicts use the spread between processes, plus a margin of {:.0%}.",
    evidence.ROUNDS: "A run has fewer than three processes, so verdicts use the spread between "
    "rounds, plus a wider margin of {:.0%}. Measure with --repeat 5 for firmer verdicts.",
    evidence.NO_SAMPLES: "One run has no samples, so its noise is unknown: only a change of over "
    "{:.0%} gets a verdict.",
}


def totals(table: Table) -> Iterator[tuple[str, str]]:
    def each_side(values: Sequence[str]) -> str:
        return "; ".join(f"{s.letter} {text}" for s, text in zip(table.sides, values, strict=True))

    def sums(rows: Sequence[ComparedRow]) -> list[str]:
        times = [sum(row.times_ms[at] or 0 for row in rows) for at in range(len(table.sides))]
        return list(map(units.duration, times))

    rows = [row for row in table.rows if not row.part_of]
    shared = [row for row in rows if None not in row.times_ms]
    yield "Whole model", each_side([footer.whole_model_time(side.case) for side in table.sides])
    all_rows = [
        text if has_every_time(side.case, in_model) else f"at least {text}"
        for side, in_model, text in zip(table.sides, table.in_model, sums(rows), strict=True)
    ]
    yield "Sum of all rows", each_side(all_rows)
    if shared and any(any(row.times_ms) for row in rows if None in row.times_ms):
        yield "Sum of shared rows", each_side(sums(shared))
    measures = dict.fromkeys(filter(None, (side.case.memory_measure for side in table.sides)))
    for measure in measures:
        sizes = [
            units.byte_count(side.case.memory_bytes)
            if side.case.memory_measure in (measure, None)
            else "-"
            for side in table.sides
        ]
        yield f"Memory, {measure}" if len(measures) > 1 else "Memory", each_side(sizes)
    kinds = [peak_bytes_by_kind(side.case) for side in table.sides]
    if all(kinds):
        for kind in Held:
            sizes = [units.byte_count(each.get(kind, 0)) for each in kinds]
            if len(set(sizes)) > 1:
                yield f"Of that, {kind}", each_side(sizes)
    if any(side.case.communicates for side in table.sides):
        for title, field in (("Communication", "comm_ms"), ("Of that, exposed", "comm_exposed_ms")):
            yield title, each_side([units.duration(_sum_of(side, field)) for side in table.sides])
        yield (
            "Messages",
            each_side([units.byte_count(_sum_of(x, "comm_bytes")) for x in table.sides]),
        )
    for name, values in differences(table.sides).items():
        yield f"Differs: {name}", each_side([value or units.UNKNOWN for value in values])
    for at in range(len(table.matches)):
        yield from _unmatched(table, at)


def _sum_of(side: Side, field: str) -> Any:
    """The total of a communication field. A case on one device is known to send nothing."""
    return 0 if side.case.devices == 1 else total(getattr(row, field) for row in side.case.rows)


def _unmatched(table: Table, at: int) -> Iterator[tuple[str, str]]:
    base, side, partners = table.sides[0], table.sides[at + 1], table.matches[at].partners
    kept = set(partners.values())
    added = [row.label for row in _layers(side) if row.key not in partners]
    removed = [row.label for row in _layers(base) if row.key not in kept]
    separator = side.case.method.name_separator
    if separator and separator == base.case.method.name_separator:
        added, removed = (
            _layers_not_in(added, removed, separator),
            _layers_not_in(removed, added, separator),
        )
    labels = f"Added in {side.letter}", f"Removed in {side.letter}"
    if table.is_across_runtimes(at):
        unlike = f", not {side.letter}" if len(table.matches) > 1 else ""
        labels = f"Only in {side.letter}", f"Only in A{unlike}"
    for label, names in zip(labels, (added, removed), strict=True):
        if names:
            yield label, first_few(names)


def _layers_not_in(names: Sequence[str], others: Sequence[str], separator: str) -> list[str]:
    """Splits the names of fused rows into layers, and gives the layers that `others` lack."""
    known = {part for name in others for part in name.split(separator)}
    return [part for name in names for part in name.split(separator) if part not in known]


def _layers(side: Side) -> list[Row]:
    return [row for row in side.case.rows if row.is_layer and not is_copy(row, side.case)]


def notes(table: Table, shown: Sequence[ComparedRow]) -> Iterator[str]:
    for at, side in enumerate(table.sides[1:]):
        found, letter, drift = table.matches[at], side.letter, table.machine_ratios[at]
        if found.by_shape:
            yield (
                f"{plural(len(found.by_shape), 'layer')} of {letter} matched by kind, shape and "
                "order, not by name. The other run's name follows the = sign."
            )
        if found.in_doubt:
            yield f"{plural(found.in_doubt, 'layer')} of {letter} could be paired only by a guess."
        if not any(
            row.changes[at].matched_by for row in table.rows if row.layer not in OVERHEAD_ROWS
        ):
            why = _lack_of_shapes([table.sides[0], side]) or "so do the shapes"
            yield f"No layer of {letter} could be matched: the names differ, and {why}."
        if not table.has_one_memory_measure(at):
            ours, theirs = table.sides[0].case.memory_measure, side.case.memory_measure
            yield f"Memory is not compared: A has {ours}, and {letter} has {theirs}."
        if drift and abs(drift - 1) >= NOTABLE_DRIFT:
            yield f"The calibration kernel took {drift:.2f} times as long in {letter} as in A."
        yield _JUDGED_BY[table.bases[at]].format(evidence.MARGINS[table.bases[at]])
    if any(table.is_net):
        yield (
            "Net is the ratio after correcting for changes in the machine's speed. Verdicts use "
            "it. It also differs where a few slow calls raised a row's mean."
        )
    if any(row.members for row in shown):
        yield "+N: the row holds N more layers, which share a kernel or a loop with it in a run."
    if any(row.estimated for row in shown):
        yield f"{ESTIMATE_MARK} An estimate: a share of a time that was measured for several rows."
    if any(row.part_of for row in shown):
        yield (
            "(alone): a matmul or convolution of such a row, compared by its time when run "
            "alone. Totals leave it out."
        )
    yield from filter(None, (side.profile.credit for side in table.sides))


def _lack_of_shapes(sides: Sequence[Side]) -> str | None:
    letters = [side.letter for side in sides if not any(r.input_shapes for r in side.case.rows)]
    verb = "lack" if len(letters) > 1 else "lacks"
    return f"{' and '.join(letters)} {verb} shapes" if letters else None
