"""A comparison in sentences: what changed most, and what the gate made of it."""

from collections.abc import Iterator, Sequence

from jaxprof.comparing import evidence
from jaxprof.comparing.changes import (
    ADDED,
    MATTERS,
    MODEL_ROW,
    REMOVED,
    SUM_ROW,
    ComparedRow,
    Table,
    TimeChange,
    leading_changes,
    memory_changes,
)
from jaxprof.comparing.comparison import AnyBreach, Comparison
from jaxprof.comparing.flops_gate import MoreFlops
from jaxprof.comparing.gate import budgeted_ms
from jaxprof.comparing.pairing import Side
from jaxprof.comparing.recompiles import NewRecompile
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.comparison.work import describe_change, work_sentences
from jaxprof.reports.job.compiles import cause_of
from jaxprof.results.profile import Case
from jaxprof.results.warning_codes import WarningCode

_MOST_LEADING = 3
# A calibration kernel's time differs by less than this between any two quiet runs.
NOTABLE_DRIFT = 0.05
_NOTABLE_MEMORY = 0.05
_SPOIL_A_COMPARISON: tuple[WarningCode, ...] = ("throttled", "unread-line", "rows-missing")
_WHOLES = {MODEL_ROW: "The model", SUM_ROW: "The sum of all rows"}


def lead(table: Table, at: int) -> Iterator[str]:
    letter, model = table.sides[at + 1].letter, table.model.changes[at]
    if model.ratio is not None:
        times = " to ".join(units.duration(table.model.times_ms[side]) for side in (0, at + 1))
        name = "Whole model" if table.model.layer == MODEL_ROW else "Sum of all rows"
        if lone := table.lone_backward(at):
            yield f"{name}, A to {letter}: {times}, but only {lone.letter} has a backward pass."
        else:
            yield f"{name}, A to {letter}: {model.verdict}, {times} ({_change_text(model)})."
    before, after = (table.model.memory_bytes[side] for side in (0, at + 1))
    is_comparable = table.has_one_memory_measure(at)
    if is_comparable and before and after and abs(after / before - 1) >= _NOTABLE_MEMORY:
        yield f"Memory, A to {letter}: {_memory_growth(table, at, before, after)}"
    yield from work_sentences(table, at)
    rows = list(leading_changes(table, at))
    if not rows:
        if any(row.changes[at].ratio for row in table.rows):
            yield f"No layer with {MATTERS:.0%} of the time shows a clear change in {letter}."
        return
    first = rows[:_MOST_LEADING]
    named = [_describe_row(table, at, row) for row in first]
    text = f"Changed most in {letter}: {'; '.join(named)}."
    if any(not row.part_of for row in first):
        text += f" That is {_difference(first, at)}, of {_difference(table.rows, at)} in all rows."
    yield text


def verdict_text(table: Table, at: int, change: TimeChange) -> str:
    base, side = table.sides[0], table.sides[at + 1]
    if change.verdict in (ADDED, REMOVED) and table.is_across_runtimes(at):
        return f"only in {side.letter if change.verdict == ADDED else base.letter}"
    return change.verdict


def _describe_row(table: Table, at: int, row: ComparedRow) -> str:
    change = row.changes[at]
    size = verdict_text(table, at, change) if change.ratio is None else _change_text(change)
    return f"{_name(row)} {units.signed_duration(change.difference_ms)} ({size})"


def _memory_growth(table: Table, at: int, before: int, after: int) -> str:
    sizes = f"{units.byte_count(before)} to {units.byte_count(after)} ({after / before - 1:+.0%})."
    changes = [
        f"{row.label} {'+' if size > 0 else '-'}{units.byte_count(abs(size))}"
        for row, size in memory_changes(table, at)
        if (size > 0) == (after > before)
    ]
    if not changes:
        return sizes
    return f"{sizes} Changed most at the peak: {'; '.join(changes[:_MOST_LEADING])}."


def _name(row: ComparedRow) -> str:
    return f"{row.label} alone" if row.part_of else row.label


def _difference(rows: Sequence[ComparedRow], at: int) -> str:
    changes = [row.changes[at] for row in rows if not row.part_of]
    return units.signed_duration(sum(change.difference_ms or 0 for change in changes))


def _change_text(change: TimeChange) -> str:
    if change.ratio is None:
        return change.verdict
    text, net = _ratio_text(change.ratio), change.net_ratio or change.ratio
    if change.ratio > 0 and abs(net / change.ratio - 1) >= NOTABLE_DRIFT:
        text += f", or {_ratio_text(net)} after correcting for the machine's speed"
    return text


def _ratio_text(ratio: float) -> str:
    return f"{round(100 * (ratio - 1)):+}%" if 0.2 < ratio < 3 else f"{units.ratio(ratio)} times"


def failures_of(comparison: Comparison) -> list[str]:
    return [_failure(breach, comparison) for breach in comparison.breaches]


def gate_sentences(comparison: Comparison) -> list[str]:
    """Why the gate fails, passes or cannot judge. Without a gate there are none."""
    if comparison.breaches or not comparison.gate.is_set:
        return failures_of(comparison)
    return [comparison.undecided or f"The gate passes: {why_it_passes(comparison)}."]


def doubts_of(comparison: Comparison) -> list[str]:
    """What the gate could not look at, or not decide."""
    found = [breach for table in comparison.tables for breach in comparison.gate.doubts(table)]
    names = first_few(
        [f"{f.row.label} ({_change_text(f.change)})" for f in found if f.row and f.change]
    )
    advice = "--repeat helps."
    if any(evidence.NO_SAMPLES in table.bases for table in comparison.tables):
        least = evidence.MARGINS[evidence.NO_SAMPLES]
        advice = (
            f"A run without samples can fail the gate only with a change of {least:.0%} or more."
        )
    sentences = [f"Too noisy to tell, but past the limit: {names}. {advice}"] if found else []
    if too_large := [_side_name(side) for side in comparison.left_out if side.case.out_of_memory]:
        sentences.append(f"Not compared, as it ran out of memory: {first_few(too_large)}.")
    if unpaired := [_side_name(x) for x in comparison.left_out if not x.case.out_of_memory]:
        sentences.append(f"Not compared, as no measured case matches it: {first_few(unpaired)}.")
    unlike = {
        f"A and {side.letter} ran on different kinds of machine, so the gate judges that "
        "difference along with the model's."
        for table in comparison.tables
        for side in table.sides[1:]
        if comparison.gate.fail_above is not None and _is_on_other_hardware(table.sides[0], side)
    }
    sentences += sorted(unlike)
    sides = {id(side.case): side for table in comparison.tables for side in table.sides}.values()
    sentences += [
        f"{side.letter}: {warning.message}"
        for side in sides
        for warning in side.case.warnings
        if side.case.tool or warning.code in _SPOIL_A_COMPARISON
    ]
    return list(dict.fromkeys(sentences))


def _is_on_other_hardware(base: Side, side: Side) -> bool:
    ours, theirs = base.case, side.case
    is_known = ours.machine and theirs.machine and ours.platform == theirs.platform
    return bool(is_known) and ours.hardware != theirs.hardware and ours.location != theirs.location


def why_it_passes(comparison: Comparison) -> str:
    """Why the gate passes, as a clause without a capital or a full stop."""
    gate, facts = comparison.gate, []
    if gate.fail_above is not None:
        facts.append(f"nothing that matters is clearly over {100 * gate.fail_above:g}% slower")
    if gate.budget_ms is not None:
        slowest = max((side.case for side in comparison.candidates), key=budgeted_ms)
        facts.append(
            f"the model takes {budgeted_time(slowest)} of {units.duration(gate.budget_ms)}"
        )
    if gate.memory_above is not None:
        facts.append(f"the memory has not grown by over {100 * gate.memory_above:g}%")
    if gate.flops_above is not None:
        facts.append(f"the FLOPs have not grown by over {100 * gate.flops_above:g}%")
    if gate.on_recompile:
        facts.append("there is no new recompile")
    if gate.max_memory is not None:
        most = max((side.case.memory_bytes or 0 for side in comparison.candidates), default=0)
        facts.append(f"it needs {units.byte_count(most)} of {units.byte_count(gate.max_memory)}")
    return ", and ".join(facts)


def budgeted_time(case: Case) -> str:
    time = units.duration(budgeted_ms(case))
    if not case.sustained:
        return time
    return f"{time} (p99{', from when an input is due' if case.sustained.rate else ''})"


def _side_name(side: Side) -> str:
    return f"{side.letter} ({side.case.label})" if len(side.profile.cases) > 1 else side.letter


def _subject(row: ComparedRow) -> str:
    name = _WHOLES.get(row.layer, _name(row))
    return f"{name}, with {first_few(row.members)}," if row.members else name


def _flops_failure(breach: MoreFlops) -> str:
    whole = "The sum of the chosen layers" if breach.is_filtered else "The model"
    subject = _subject(breach.row) if breach.row else whole
    change = describe_change(breach.change, "flops")
    return f"{subject} has more FLOPs in {_side_name(breach.side)}: {change}."


def _recompile_failure(breach: NewRecompile) -> str:
    first, counts = breach.first, plural(breach.after, "recompile")
    return (
        f"{first.function} has {counts} in {breach.letter}, and {breach.before or 'none'} in A. "
        f"The first was in step {first.step + 1:,} ({cause_of(first)})."
    )


def _failure(breach: AnyBreach, comparison: Comparison) -> str:
    if isinstance(breach, MoreFlops):
        return _flops_failure(breach)
    if isinstance(breach, NewRecompile):
        return _recompile_failure(breach)
    run, after = _side_name(breach.side), units.duration(breach.after_ms)
    if breach.side.case.out_of_memory:
        return f"{run} runs out of memory."
    if breach.table and breach.before_bytes and breach.after_bytes:
        at = [side.letter for side in breach.table.sides].index(breach.side.letter) - 1
        growth = _memory_growth(breach.table, at, breach.before_bytes, breach.after_bytes)
        return f"{run} needs more memory: {growth}"
    if breach.after_bytes:
        size, most = map(units.byte_count, (breach.after_bytes, comparison.gate.max_memory))
        return f"{run} needs {size} of memory, and the limit is {most}."
    if not (breach.row and breach.change):
        budget = units.duration(comparison.gate.budget_ms)
        return f"{run} takes {budgeted_time(breach.side.case)}, and the budget is {budget}."
    times = f"{units.duration(breach.before_ms)} to {after}"
    if breach.change.ratio is not None:
        times += f" ({_change_text(breach.change)})"
    text = f"{_subject(breach.row)} is slower in {run}: {times}."
    if breach.flops:
        flops = describe_change(breach.flops, "flops")
        text += f" Its times are noisy, but its FLOPs grew too: {flops}."
    return text
