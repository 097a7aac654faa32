"""What the table of a comparison says."""

from collections.abc import Sequence

from jaxprof.analysis.views import check_count, check_sort
from jaxprof.comparing import evidence
from jaxprof.comparing.changes import (
    ADDED,
    REMOVED,
    UNKNOWN,
    ComparedRow,
    Table,
    TimeChange,
    is_clear,
    leading_changes,
)
from jaxprof.errors import first_few
from jaxprof.reports import units
from jaxprof.reports.case_titles import devices_of
from jaxprof.reports.comparison import footer as comparison_footer
from jaxprof.reports.comparison.sentences import lead, verdict_text
from jaxprof.reports.comparison.work import work_columns
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.reports.tables.notes import shown_of
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.profile import FORWARD, OPTIMIZER_ROW, OVERHEAD_ROWS, Profile

SORT_KEYS = ("change", "order", "time")
_SHORT = {evidence.SAME: "no change", evidence.NOISY: "too noisy", UNKNOWN: units.UNKNOWN}
_STATISTICS = {"median": "times", "mean": "means", "min": "minima"}


def select_rows(table: Table, sort: str, top: int | None) -> list[ComparedRow]:
    """The rows to show. Sorted by change, the rows with a real change come first."""
    check_sort(sort, SORT_KEYS)
    check_count("top", top)
    real = {id(row) for at in range(len(table.matches)) for row in leading_changes(table, at)}

    def by_change(row: ComparedRow) -> tuple[int, float]:
        has_changed = any(is_clear(table, row, at) for at in range(len(row.changes)))
        largest_ms = max(abs(change.difference_ms or 0) for change in row.changes)
        if id(row) in real:
            return 0, -largest_ms
        return 1 if has_changed else 2, -largest_ms

    def by_time(row: ComparedRow) -> tuple[int, float]:
        return 0, -max(ms or 0 for ms in row.times_ms)

    ranked = sorted(table.rows, key=by_time if sort == "time" else by_change)[:top]
    kept = set(map(id, ranked))
    return [row for row in table.rows if id(row) in kept] if sort == "order" else ranked


def comparison_sheet(
    table: Table, rows: Sequence[ComparedRow], is_narrow: bool, folded: Sequence[ComparedRow] = ()
) -> Sheet:
    """The notes explain the marks of `rows`, and of the `folded` rows that are shown below."""
    columns = [Column("Layer", list(map(_name, rows)), wraps=True, is_key=True)]
    if any(row.direction != FORWARD for row in table.rows):
        has_no_pass = (*OVERHEAD_ROWS, OPTIMIZER_ROW)
        passes = ["-" if row.layer in has_no_pass else row.direction for row in rows]
        columns.append(Column("Pass", passes, is_key=True))
    for index, side in enumerate(table.sides):
        marks = [ESTIMATE_MARK if index in row.estimated else "" for row in rows]
        times = [_time(row, index) for row in rows]
        columns.append(Column(side.letter, times, numeric=True, marks=marks))
        if index:
            changes = [row.changes[index - 1] for row in rows]
            columns += _change_columns(table, index - 1, changes, is_narrow)
            columns += work_columns(table, index - 1, rows)
    if any(row.members for row in rows):
        members = [first_few(row.members) for row in rows]
        columns.append(Column("With", members, hide_rank=1))
    models = dict.fromkeys(side.case.program or side.profile.model for side in table.sides)
    return Sheet(
        columns,
        title=" against ".join(reversed(models)) if len(models) < 3 else ", ".join(models),
        header=[[], *(_side_facts(table, index) for index in range(len(table.sides)))],
        lead=[text for at in range(len(table.matches)) for text in lead(table, at)],
        totals=list(comparison_footer.totals(table)),
        notes=[
            *shown_of(len(rows), len(table.rows)),
            *map(Note, dict.fromkeys(comparison_footer.notes(table, [*rows, *folded]))),
        ],
    )


def _name(row: ComparedRow) -> str:
    name = " = ".join([row.layer, *row.other_names])
    if row.members:
        name += f" +{len(row.members)}"
    return f"{name} (alone)" if row.part_of else name


def _time(row: ComparedRow, index: int) -> str:
    verdicts = [change.verdict for change in row.changes]
    is_absent = verdicts[index - 1] == REMOVED if index else ADDED in verdicts
    return "-" if is_absent and row.times_ms[index] is None else units.duration(row.times_ms[index])


def _change_columns(
    table: Table, at: int, changes: Sequence[TimeChange], is_narrow: bool
) -> list[Column]:
    letter = table.sides[at + 1].letter
    prefix = f"{letter} " if len(table.matches) > 1 else ""

    def title(name: str) -> str:
        return prefix + name.lower() if prefix else name

    def verdict(change: TimeChange) -> str:
        text = verdict_text(table, at, change)
        return _SHORT.get(text, text) if is_narrow else text

    differences = [units.signed_duration(change.difference_ms) for change in changes]
    columns = [
        Column(title("Change"), differences, numeric=True, hide_rank=3),
        Column(f"{letter}/A", [units.ratio(change.ratio) for change in changes], numeric=True),
    ]
    if table.is_net[at]:
        ratios = [units.ratio(change.net_ratio) for change in changes]
        columns.append(Column(title("Net"), ratios, numeric=True, hide_rank=4))
    return [*columns, Column(title("Verdict"), list(map(verdict, changes)))]


def _part_of_job(run: Profile, runs: Sequence[Profile]) -> str | None:
    if run.job and (capture := run.job[0].capture):
        return f"capture at step {capture.first_step:,}"
    captures = (part.capture for each in runs for part in each.job)
    return "the job's start" if any(x and x.start and x.job == run.id for x in captures) else None


def _side_facts(table: Table, index: int) -> list[str]:
    side = table.sides[index]
    case, run = side.case, side.profile
    times = "times in the model" if table.in_model[index] else "times alone"
    device = devices_of(case)
    if case.device_name:
        device += f" ({case.device_name})"
    about = [
        f"{side.letter}: {run.id or 'a run with no ID'}{' (partial)' if run.partial else ''}",
        run.settings.get("revision"),
        _part_of_job(run, [each.profile for each in table.sides]),
        device if case.device else None,
        f"mesh {case.mesh.shape}" if case.mesh and case.mesh.axes else None,
        case.adapter,
        case.swept,
        f"batch {case.batch}" if case.batch else None,
        case.size,
        case.quantize or case.dtype,
        None if case.method.is_jaxs_own else case.runtime,
        f"{case.tool}'s {_STATISTICS[case.statistic]}" if case.tool else times,
    ]
    return [fact for fact in about if fact]
