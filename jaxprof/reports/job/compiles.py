"""The table of a job's compiles, and the words for their causes."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.results.job import ANEW, STATIC, UNEXPLAINED, ArgumentChange, Compile, JobPart

# More compiles of one function for one sort of cause are a single row.
_MOST_ALIKE, _MOST_ROWS, _MOST_EAGER_LINES = 3, 20, 2
_CAUSES = {
    ANEW: "jitted anew: each new function object is compiled again",
    UNEXPLAINED: "no argument changed: a setting of JAX's did, or its caches were cleared",
}


def add_up_compiles(compiles: Sequence[Compile]) -> Compile:
    """The compiles as one, with the first compile's place and cause."""
    return replace(
        compiles[0],
        python_ms=sum(each.python_ms for each in compiles),
        xla_ms=sum(each.xla_ms for each in compiles),
        count=sum(each.count for each in compiles),
        from_cache=sum(each.from_cache for each in compiles),
    )


def cause_of(record: Compile) -> str:
    if not record.changes:
        return _CAUSES.get(record.cause or "", record.cause or "-")
    first, *others = record.changes
    if len(others) == 1:
        return f"{_describe_change(first)}; {_describe_change(others[0])}"
    text = "; ".join(
        _describe_change(each) for each in record.changes if each.argument == first.argument
    )
    if more := {change.argument for change in others} - {first.argument}:
        text += f"; and {plural(len(more), 'more argument')}"
    return text


def _describe_change(change: ArgumentChange) -> str:
    what = "static value" if change.what == STATIC else change.what
    return f"{change.argument}: {what} {change.old} → {change.new}"


def compile_sheet(part: JobPart) -> Sheet | None:
    rows = _function_rows(part.compiles)
    longest = sorted(rows, key=lambda row: (not row.is_again, -row.time_ms))
    rest = [row for row in longest[_MOST_ROWS:] if row.function]
    rows = sorted(longest[:_MOST_ROWS], key=lambda row: row.start_ms)
    if rest:
        rows.append(
            replace(add_up_compiles(rest), function="others", place=None, cause=None, changes=[])
        )
    eager = sorted((x for x in part.compiles if not x.function), key=lambda row: -row.time_ms)
    rows += eager[:_MOST_EAGER_LINES]
    if others := eager[_MOST_EAGER_LINES:]:
        rows.append(replace(add_up_compiles(others), place=None))
    if not rows:
        return None
    whole = add_up_compiles(part.compiles)
    totals = [("Compiling", f"{units.duration(whole.time_ms)} in {plural(whole.count, 'compile')}")]
    if again := [each for each in part.compiles if each.is_again]:
        lost = add_up_compiles(again)
        totals.append(
            ("Lost", f"{units.duration(lost.time_ms)} in {plural(lost.count, 'recompile')}")
        )
    cached = f"{plural(whole.from_cache, 'program')} came from JAX's persistent cache."
    return Sheet(
        [
            Column("Compiled", [row.function or "eager operations" for row in rows], is_key=True),
            Column("Called at", [_place(row) for row in rows], hide_rank=3),
            Column(
                "Step",
                [f"{row.step + 1:,}" if row.step else "-" for row in rows],
                numeric=True,
                hide_rank=2,
            ),
            Column("Count", [f"{row.count:,}" for row in rows], numeric=True),
            Column(
                "Tracing",
                [units.duration(row.python_ms) for row in rows],
                numeric=True,
                hide_rank=1,
            ),
            Column("Time", [units.duration(row.time_ms) for row in rows], numeric=True),
            Column("Cause", [_first_cause(row) for row in rows], wraps=True),
        ],
        totals=totals,
        notes=[Note(cached)] if whole.from_cache else [],
    )


def _function_rows(compiles: Sequence[Compile]) -> list[Compile]:
    alike: dict[Hashable, list[Compile]] = {}
    for each in (each for each in compiles if each.function):
        first = (each.changes[0].argument, each.changes[0].what) if each.changes else None
        alike.setdefault((each.function, each.cause, first), []).append(each)
    return [
        row
        for same in alike.values()
        for row in ([add_up_compiles(same)] if len(same) > _MOST_ALIKE else same)
    ]


def _place(row: Compile) -> str:
    return row.place.short if row.place else "elsewhere"


def _first_cause(row: Compile) -> str:
    return f"{cause_of(row)}, and so on" if row.changes and row.count > 1 else cause_of(row)
