"""The table of a job's compiles, and the words for their causes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.results.job import (
    ANEW,
    BEHIND_DEVICE,
    COMPILING,
    IN_OTHER_THREADS,
    NEW_BODY,
    STATIC,
    UNEXPLAINED,
    ArgumentChange,
    Compile,
    JobPart,
)

# More compiles of one function for one sort of cause are a single row.
_MOST_ALIKE, _MOST_ROWS, _MOST_EAGER_LINES = 3, 20, 2
_CAUSES = {
    ANEW: "jitted again: each new function object is compiled again",
    UNEXPLAINED: "no argument changed: a JAX setting changed, or JAX's caches were cleared",
    NEW_BODY: "its body is a new function in each call",
}
# The table and the row of compiling agree if they differ by less than both of these.
_AGREEING_SHARE, _AGREEING_MS = 0.05, 30
_OVERLAPS = {
    BEHIND_DEVICE: "overlapped with work on the device, and is counted under that work",
    IN_OTHER_THREADS: "was in threads other than the step's, such as a callback's",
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
    if record.unfinished and record.stopped_by:
        return f"{record.unfinished} was stopped by {record.stopped_by}"
    if record.unfinished:
        return f"still {record.unfinished} when the run ended"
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
    longest = sorted(rows, key=lambda row: (not (row.is_again or row.unfinished), -row.time_ms))
    rest = [row for row in longest[_MOST_ROWS:] if row.function]
    rows = sorted(longest[:_MOST_ROWS], key=lambda row: row.start_ms)
    if rest:
        unnamed = replace(add_up_compiles(rest), cause=None, changes=[], unfinished=None)
        rows.append(replace(unnamed, function="others", place=None))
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
        notes=list(map(Note, _notes(part, whole))),
    )


def _notes(part: JobPart, whole: Compile) -> Iterator[str]:
    if whole.from_cache:
        yield f"{plural(whole.from_cache, 'program')} came from JAX's persistent cache."
    row_ms = part.time_in(COMPILING)
    tolerance_ms = max(_AGREEING_SHARE * whole.time_ms, _AGREEING_MS)
    if abs(whole.time_ms - row_ms) <= tolerance_ms:
        return
    sentences = [f'The row "{COMPILING}" has {units.duration(row_ms)}.']
    unexplained_ms = whole.time_ms - row_ms
    for reason, words in _OVERLAPS.items():
        time_ms = part.overlapped_compiling_ms.get(reason, 0.0)
        if time_ms > tolerance_ms / 2 and unexplained_ms > 0:
            sentences.append(f"Of this table's time, about {units.duration(time_ms)} {words}.")
            unexplained_ms -= time_ms
    if abs(unexplained_ms) > tolerance_ms:
        sentences.append("That row is estimated by sampling, whereas each compile here was timed.")
    yield " ".join(sentences)


def _function_rows(compiles: Sequence[Compile]) -> list[Compile]:
    alike: dict[Hashable, list[Compile]] = {}
    for each in (each for each in compiles if each.function):
        first = (each.changes[0].argument, each.changes[0].what) if each.changes else None
        line = each.place if each.is_control_flow else None
        key = each.function, each.cause, first, line, each.unfinished, each.stopped_by
        alike.setdefault(key, []).append(each)
    return [
        row
        for same in alike.values()
        for row in ([add_up_compiles(same)] if len(same) > _MOST_ALIKE else same)
    ]


def _place(row: Compile) -> str:
    return row.place.short if row.place else "elsewhere"


def _first_cause(row: Compile) -> str:
    return f"{cause_of(row)}, and so on" if row.changes and row.count > 1 else cause_of(row)
