"""What the table of a comparison says."""

from collections.abc import Iterator, Sequence

from jaxprof.comparing import evidence
from jaxprof.comparing.changes import (
    ADDED,
    MATTERS,
    MODEL_ROW,
    REMOVED,
    SUM_ROW,
    UNKNOWN,
    Change,
    ComparedRow,
    Table,
    leading,
)
from jaxprof.comparing.comparison import Comparison
from jaxprof.comparing.differences import differences
from jaxprof.comparing.gate import Finding
from jaxprof.comparing.grouping import FUSED_BY_TENSORRT, is_copy
from jaxprof.comparing.pairing import Side
from jaxprof.errors import RequestError, first_few, plural
from jaxprof.reports import footer, units
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.results.profile import FORWARD, OVERHEAD_ROWS, Row

SORT_KEYS = ("change", "order", "time")
_MOST_LEADING = 3
# A calibration kernel's time differs by less than this between any two quiet runs.
_NOTABLE_DRIFT = 0.05
_SHORT = {evidence.SAME: "no change", evidence.NOISY: "too noisy", UNKNOWN: units.UNKNOWN}
_STATISTICS = {"median": "times", "mean": "means", "min": "minima"}
_WHOLES = {MODEL_ROW: "The model", SUM_ROW: "The sum of all rows"}
_JUDGED_BY = {
    evidence.PROCESSES: "Verdicts go by the spread between processes, and a margin of {:.0%}.",
    evidence.ROUNDS: "With fewer than three processes a side, verdicts go by the spread between "
    "rounds, and a wider margin of {:.0%}. Measuring with --repeat 5 gives firmer ones.",
    evidence.NO_SAMPLES: "A side has no samples, so its noise is unknown: only a change of over "
    "{:.0%} gets a verdict.",
}


def selected(table: Table, sort: str, top: int | None) -> list[ComparedRow]:
    """By change, those with a real one come first."""
    if sort not in SORT_KEYS:
        raise RequestError(f"Cannot sort by '{sort}'.", f"Choose from: {', '.join(SORT_KEYS)}.")
    if top is not None and top < 1:
        raise RequestError(f"--top cannot be {top}.", "Give a number above zero.")
    real = {id(row) for at in range(len(table.matches)) for row in leading(table, at)}

    def by_change(row: ComparedRow) -> tuple[bool, float]:
        return id(row) not in real, -max(abs(change.difference_ms or 0) for change in row.changes)

    def by_time(row: ComparedRow) -> tuple[bool, float]:
        return False, -max(ms or 0 for ms in row.times_ms)

    ranked = sorted(table.rows, key=by_time if sort == "time" else by_change)[:top]
    kept = set(map(id, ranked))
    return [row for row in table.rows if id(row) in kept] if sort == "order" else ranked


def comparison_sheet(table: Table, rows: Sequence[ComparedRow], is_narrow: bool) -> Sheet:
    columns = [Column("Layer", list(map(_name, rows)), wraps=True, is_key=True)]
    if any(row.direction != FORWARD for row in table.rows):
        passes = ["-" if row.layer in OVERHEAD_ROWS else row.direction for row in rows]
        columns.append(Column("Pass", passes, is_key=True))
    for index, side in enumerate(table.sides):
        columns.append(Column(side.letter, [_time(row, index) for row in rows], numeric=True))
        if index:
            columns += _changes(
                table, index - 1, [row.changes[index - 1] for row in rows], is_narrow
            )
    if any(row.members for row in rows):
        columns.append(Column("With", [first_few(row.members) for row in rows], hide_rank=1))
    models = dict.fromkeys(side.profile.model for side in table.sides)
    return Sheet(
        columns,
        title=" against ".join(reversed(models)) if len(models) < 3 else ", ".join(models),
        header=[[], *(_about(table, index) for index in range(len(table.sides)))],
        lead=[text for at in range(len(table.matches)) for text in _lead(table, at)],
        totals=list(_totals(table)),
        notes=[*footer.shown_of(len(rows), len(table.rows)), *dict.fromkeys(_notes(table))],
    )


def _name(row: ComparedRow) -> str:
    more = f" +{len(row.members)}" if row.members else ""
    names = "".join(f" = {name}" for name in row.other_names)
    return row.layer + names + more + " (alone)" * bool(row.part_of)


def _time(row: ComparedRow, index: int) -> str:
    verdicts = [change.verdict for change in row.changes]
    is_absent = verdicts[index - 1] == REMOVED if index else ADDED in verdicts
    return "-" if is_absent and row.times_ms[index] is None else units.duration(row.times_ms[index])


def _changes(table: Table, at: int, changes: Sequence[Change], is_narrow: bool) -> list[Column]:
    letter = table.sides[at + 1].letter
    prefix = f"{letter} " if table.matches[1:] else ""

    def title(name: str) -> str:
        return prefix + name.lower() if prefix else name

    def verdict(change: Change) -> str:
        if change.verdict in (ADDED, REMOVED) and _is_foreign(table, at):
            return f"only in {letter if change.verdict == ADDED else 'A'}"
        return _SHORT.get(change.verdict, change.verdict) if is_narrow else change.verdict

    net = Column(title("Net"), [_ratio(each.net_ratio) for each in changes], True, hide_rank=4)
    return [
        Column(title("Change"), [_signed(c.difference_ms) for c in changes], True, hide_rank=3),
        Column(f"{letter}/A", [_ratio(change.ratio) for change in changes], numeric=True),
        *[net] * table.is_net[at],
        Column(title("Verdict"), list(map(verdict, changes))),
    ]


def _is_foreign(table: Table, at: int) -> bool:
    return table.sides[0].case.tool != table.sides[at + 1].case.tool


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.2f}" if 0.1 <= ratio < 10 or not ratio else units.number(ratio)


def _signed(milliseconds: float | None) -> str:
    if milliseconds is None:
        return units.UNKNOWN
    return ("-" if milliseconds < 0 else "+" * (milliseconds > 0)) + units.duration(
        abs(milliseconds)
    )


def _about(table: Table, index: int) -> list[str]:
    side = table.sides[index]
    case, run = side.case, side.profile
    times = "times in the model" if table.in_model[index] else "times alone"
    about = [
        f"{side.letter}: {run.id or 'a run with no ID'}{' (partial)' * run.partial}",
        case.device and case.device + f" ({case.device_name})" * bool(case.device_name),
        case.batch and f"batch {case.batch}",
        case.size,
        case.quantize or case.dtype,
        case.runtime if case.tool or case.runtime != "xla" else None,
        f"{case.tool}'s {_STATISTICS[case.statistic]}" if case.tool else times,
    ]
    return [str(fact) for fact in about if fact]


def _lead(table: Table, at: int) -> Iterator[str]:
    letter, model = table.sides[at + 1].letter, table.model.changes[at]
    if model.ratio is not None:
        times = f"{units.duration(table.model.times_ms[0])} to {_time(table.model, at + 1)}"
        name = "Whole model" if table.model.layer == MODEL_ROW else "Sum of all rows"
        yield f"{name}, A to {letter}: {model.verdict}, {times} ({_percent(model)})."
    rows = list(leading(table, at))
    if not rows:
        if any(row.changes[at].ratio for row in table.rows):
            yield f"No layer with {MATTERS:.0%} of the time shows a clear change in {letter}."
        return
    parts = [row.changes[at].difference_ms or 0 for row in rows[:_MOST_LEADING] if not row.part_of]
    whole = sum(row.changes[at].difference_ms or 0 for row in table.rows if not row.part_of)
    named = [
        f"{row.label}{' alone' * bool(row.part_of)} {_signed(row.changes[at].difference_ms)} "
        f"({_percent(row.changes[at])})"
        for row in rows[:_MOST_LEADING]
    ]
    share = f" That is {_signed(sum(parts))}, of {_signed(whole)} in all rows." * bool(parts)
    yield f"Changed most in {letter}: {'; '.join(named)}.{share}"


def _percent(change: Change) -> str:
    def of(ratio: float) -> str:
        return f"{round(100 * (ratio - 1)):+}%" if 0.2 < ratio < 3 else f"{_ratio(ratio)} times"

    if change.ratio is None:
        return change.verdict
    net = change.net_ratio or change.ratio
    is_drift = change.ratio > 0 and abs(net / change.ratio - 1) >= _NOTABLE_DRIFT
    return of(change.ratio) + f", or {of(net)} net of the machine's speed" * is_drift


def _totals(table: Table) -> Iterator[tuple[str, str]]:
    def each_side(values: Sequence[str]) -> str:
        return "; ".join(f"{s.letter} {text}" for s, text in zip(table.sides, values, strict=True))

    def sums(rows: Sequence[ComparedRow]) -> str:
        times = [sum(row.times_ms[at] or 0 for row in rows) for at in range(len(table.sides))]
        return each_side(list(map(units.duration, times)))

    rows = [row for row in table.rows if not row.part_of]
    shared = [row for row in rows if None not in row.times_ms]
    yield "Whole model", each_side([footer.whole_model_time(side.case) for side in table.sides])
    yield "Sum of all rows", sums(rows)
    if shared and any(any(row.times_ms) for row in rows if None in row.times_ms):
        yield "Sum of shared rows", sums(shared)
    for name, values in differences(table.sides).items():
        yield f"Differs: {name}", each_side([value or units.UNKNOWN for value in values])
    base = {row.key: row for row in _layers(table.sides[0])}
    for at, (side, found) in enumerate(zip(table.sides[1:], table.matches, strict=True)):
        added = [r.label for r in _layers(side) if r.key not in found.partners]
        kept = set(found.partners.values())
        removed = [row.label for key, row in base.items() if key not in kept]
        if side.case.runtime == table.sides[0].case.runtime == "tensorrt":
            added, removed = _unfused(added, removed), _unfused(removed, added)
        words = ("Added in", "Removed in")
        labels = [f"{word} {side.letter}" for word in words]
        if _is_foreign(table, at):
            labels = [
                f"Only in {side.letter}",
                "Only in A" + f", not {side.letter}" * bool(table.matches[1:]),
            ]
        for label, names in zip(labels, (added, removed), strict=True):
            if names:
                yield label, first_few(names)


def _unfused(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """The layers of TensorRT's that are in none of the others."""
    known = {part for name in others for part in name.split(FUSED_BY_TENSORRT)}
    return [part for name in names for part in name.split(FUSED_BY_TENSORRT) if part not in known]


def _layers(side: Side) -> list[Row]:
    return [row for row in side.case.rows if row.is_layer and not is_copy(row, side.case)]


def _notes(table: Table) -> Iterator[str]:
    for at, side in enumerate(table.sides[1:]):
        found, letter, drift = table.matches[at], side.letter, table.machine_ratios[at]
        if found.by_shape:
            yield (
                f"{plural(len(found.by_shape), 'layer')} of {letter} matched by kind, shape and "
                "order, not by name. = gives the other name."
            )
        if found.in_doubt:
            yield f"{plural(found.in_doubt, 'layer')} of {letter} could be paired only by a guess."
        if not any(
            row.changes[at].matched_by for row in table.rows if row.layer not in OVERHEAD_ROWS
        ):
            shapeless = [
                s.letter
                for s in (table.sides[0], side)
                if not any(r.input_shapes for r in s.case.rows)
            ]
            why = (
                f"{' and '.join(shapeless)} lack{'s' * (len(shapeless) == 1)} shapes"
                if shapeless
                else "so do the shapes"
            )
            yield f"No layer of {letter} could be matched: the names differ, and {why}."
        if drift and abs(drift - 1) >= _NOTABLE_DRIFT:
            yield f"The calibration kernel took {drift:.2f} times as long in {letter} as in A."
        yield _JUDGED_BY[table.bases[at]].format(evidence.MARGINS[table.bases[at]])
    if any(table.is_net):
        yield "Net is the ratio without the change in the machine's own speed. Verdicts go by it."
    if any(row.members for row in table.rows):
        yield "+N: the row holds N more layers, which share a kernel with it in at least one run."
    if any(row.part_of for row in table.rows):
        yield "(alone): a heavy layer in such a row, by its own time alone. It is in no sum."
    yield from filter(None, (side.profile.credit for side in table.sides))


def failures_of(comparison: Comparison) -> list[str]:
    return [_sentence(finding, comparison) for finding in comparison.findings]


def doubts_of(comparison: Comparison) -> list[str]:
    """What the gate could not look at, or not decide."""
    found = [finding for table in comparison.tables for finding in comparison.gate.doubts(table)]
    names = first_few(
        [f"{f.row.label} ({_percent(f.change)})" for f in found if f.row and f.change]
    )
    advice = "--repeat helps."
    if any(evidence.NO_SAMPLES in table.bases for table in comparison.tables):
        least = evidence.MARGINS[evidence.NO_SAMPLES]
        advice = f"A run without samples can fail the gate only from {least:.0%}."
    sentences = [f"Too noisy to tell, but past the limit: {names}. {advice}"] * bool(found)
    for is_large, why in ((True, "it ran out of memory"), (False, "no measured case is like it")):
        whose = [_whose(s) for s in comparison.left_out if bool(s.case.out_of_memory) == is_large]
        sentences += [f"Not compared, as {why}: {first_few(whose)}."] * bool(whose)
    sides = {id(side.case): side for table in comparison.tables for side in table.sides}.values()
    sentences += [
        f"{side.letter}: {warning.message}"
        for side in sides
        for warning in side.case.warnings
        if side.case.tool or warning.code in ("throttled", "unread-line", "rows-missing")
    ]
    return list(dict.fromkeys(sentences))


def passed(comparison: Comparison) -> str:
    gate, facts = comparison.gate, []
    if gate.fail_above is not None:
        facts.append(f"nothing that matters is clearly over {100 * gate.fail_above:g}% slower")
    if gate.budget_ms is not None:
        longest = max(
            (s.case.whole_model.typical_ms or 0 for s in comparison.candidates), default=0
        )
        facts.append(
            f"the model takes {units.duration(longest)} of {units.duration(gate.budget_ms)}"
        )
    return f"The gate passes: {', and '.join(facts)}."


def _whose(side: Side) -> str:
    return side.letter + f" ({side.case.label})" * (len(side.profile.cases) > 1)


def _sentence(finding: Finding, comparison: Comparison) -> str:
    whose, after = _whose(finding.side), units.duration(finding.after_ms)
    if finding.side.case.out_of_memory:
        return f"{whose} runs out of memory."
    if not (finding.row and finding.change):
        return (
            f"{whose} takes {after}, and the budget is {units.duration(comparison.gate.budget_ms)}."
        )
    row = finding.row
    name = _WHOLES.get(row.layer, row.label + " alone" * bool(row.part_of))
    name += f", with {first_few(row.members)}," * bool(row.members)
    times = f"{units.duration(finding.before_ms)} to {after}"
    return f"{name} is slower in {whose}: {times} ({_percent(finding.change)})."
