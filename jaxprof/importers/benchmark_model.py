"""The log or the CSV of `benchmark_model`, from TFLite or from LiteRT's own profiler."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from jaxprof.errors import RequestError
from jaxprof.importers import doubts
from jaxprof.importers.benchmark_tables import OpTable, OpTiming, op_tables
from jaxprof.importers.reading import Reading, doubt, layer, number_rows
from jaxprof.importers.row_counts import TableMarks
from jaxprof.importers.text import (
    NUMBER,
    TextLine,
    crash_in,
    fact,
    failure_in,
    integer_fact,
    matches,
    number,
    sections,
    until,
)
from jaxprof.results.profile import Case, Notice, Row
from jaxprof.results.timing import Timing

_FAILED = r"(?:.*\] )?Benchmarking failed\.?"
_WHOLE_MODEL_US = rf".*timings in us.* Inference(?: \(avg\))?: ({NUMBER}).*"
_RUNS = r".*(?:Warmup|Inference) \(avg\): \S+ ms \((\d{1,9}) runs\)"
# LiteRT's profiler knows a node only by its number.
_NUMBERED = re.compile(r"\[(?:Builtin|Delegate)\]:(\d+)")
_NOTABLE_REST = 0.01  # of a delegate's time
MARKS = TableMarks("Run Order", r"\d%", end="==")


def read(lines: Sequence[TextLine]) -> Reading | None:
    logs = [until(lines, "STARTING!"), *sections(lines, "STARTING!")]
    tables = [op_tables(log) for log in logs]
    if all(each is None for each in tables):
        return None
    parts = [_case(log, own) for log, own in zip(logs, tables, strict=True) if own]
    if not parts:
        explain_absence(lines)
    graph = fact(lines, r"Graph: \[(.+)\]")
    return Reading(
        [case for case, _ in parts],
        [line for _, unread in parts for line in unread],
        model=PurePosixPath(graph).name if graph else None,
    )


def explain_absence(lines: Sequence[TextLine]) -> None:
    """Raises RequestError for a log of this tool that has no table of ops."""
    is_its_log = any(matches(lines, rf"Graph: \[.+\]|{_WHOLE_MODEL_US}|{_RUNS}"))
    if any(matches(lines, _FAILED)) or (is_its_log and crash_in(lines)):
        reason = failure_in(until(lines, _FAILED)) or "it says no more."
        raise RequestError(
            f"This is the log of a benchmark_model run that failed: {reason:.300}",
            "Fix that, and run it again with --enable_op_profiling=true.",
        )
    if is_its_log:
        raise RequestError(
            "This is a log of benchmark_model, but it has no times for the ops.",
            "Run it with --enable_op_profiling=true, or LiteRT's with --use_profiler=true.",
        )


def _case(log: Sequence[TextLine], tables: Sequence[OpTable]) -> tuple[Case, list[TextLine]]:
    main, *others = tables
    inner = next((each for each in others if each.is_delegates), None)
    runs = _runs_in_totals(main, log)
    rows = [_row(op, main, runs) for op in main.ops]
    warnings = [
        *doubts.of_count(None if main.is_by_type else main.stated_count, len(main.ops)),
        *doubts.of_percentages([op.percent for op in main.ops]),
    ]
    unread = main.unread
    if inner and any(map(_is_a_delegate, main.ops)):
        rows, unread = _expand_delegates(rows, main, inner), [*unread, *inner.unread]
        others.remove(inner)
    if any(not op.calls for op in main.ops):
        message = "The source says that ops which took time were called 0 times."
        advice = "Their number of calls is unknown, so each time is for one call."
        warnings.append(doubt("no-calls", message, advice))
    if others:
        message = f"{len(others)} of the {len(tables)} tables of ops were not read."
        advice = (
            "A subgraph's time is included in the op that calls it. If the log holds several "
            "runs, save each in its own file."
        )
        warnings.append(doubt("more-tables", message, advice))
    by_type = "The source has only a summary, so each row is all the ops of one type."
    case = Case(
        number_rows(rows),
        runtime="tflite",
        tool="benchmark_model",
        threads=integer_fact(log, r"Num threads: \[([1-9]\d{0,3})\]"),
        whole_model=_whole_model(log, main.runs),
        notes=[by_type] if main.is_by_type else [],
        warnings=[*warnings, *_counted_twice(main, runs)],
    )
    return case, unread


def _whole_model(log: Sequence[TextLine], samples: int | None) -> Timing:
    if mean := fact(log, _WHOLE_MODEL_US):
        return Timing(mean_ms=round(number(mean) / 1000, 6), samples=samples)
    found = next(matches(log, rf".*Inference \(avg\): ({NUMBER}) ms \((\d{{1,9}}) runs\)"), None)
    return Timing(mean_ms=number(found[1]), samples=int(found[2])) if found else Timing()


def _runs_in_totals(table: OpTable, log: Sequence[TextLine]) -> int | None:
    """The number of runs over which LiteRT counted calls, which it omits. None for TFLite."""
    counts = [op.calls // op.nodes for op in table.ops if op.nodes and op.calls >= op.nodes]
    if table.is_by_type:
        # LiteRT's last line has the sum of all calls' times.
        all_ms = sum(op.mean_ms * op.calls for op in table.ops)
        is_litert = table.last_ms is not None and abs(all_ms - table.last_ms) <= 0.05 * all_ms
        return min(counts) if counts and is_litert and min(counts) > 1 else None
    if not (counts and all(_NUMBERED.fullmatch(op.name) for op in table.ops)):
        return None
    stated = sum(int(found[1]) for found in matches(log, _RUNS))
    # A loop's ops run more often than the first op, and two delegates' ops can share a number.
    return stated if stated in counts else min(counts[0], statistics.mode(counts))


def _row(op: OpTiming, table: OpTable, runs: int | None) -> Row:
    calls = op.calls / (runs or 1)
    is_sum = table.is_by_type and not runs
    mean_ms = op.mean_ms if is_sum or not calls else op.mean_ms * calls
    timing = Timing(
        mean_ms=round(mean_ms, 6),
        first_call_ms=op.first_ms,
        samples=runs or table.runs,
    )
    kind = op.kind.removeprefix("Delegate/")
    if found := _NUMBERED.fullmatch(op.name):
        name = f"{op.kind}:{found[1]}"
    else:  # An op's name is that of its outputs, in brackets and before its index.
        name = re.sub(r"^\[(.+)\](?::\d+)?$", r"\1", op.name)
    if kind == "DelegateOpInvoke":
        kind = re.split("[ :]", name.removeprefix("Delegate/"))[0]
    whole_calls = int(calls) if calls and calls.is_integer() else None
    return replace(layer(name, kind, timing), calls=whole_calls)


def _is_a_delegate(op: OpTiming) -> bool:
    return "delegate" in op.kind.lower() and not op.kind.startswith(("Delegate/", "DelegateOp"))


def _expand_delegates(rows: Sequence[Row], main: OpTable, inner: OpTable) -> list[Row]:
    """Puts a delegate's ops in its place. The rest of its time, such as copies, keeps a row."""
    positions = [at for at, op in enumerate(main.ops) if _is_a_delegate(op)]
    own = [_row(op, inner, None) for op in inner.ops]
    whole_ms = sum(rows[at].own_ms or 0 for at in positions)
    rest_ms = round(whole_ms - sum(row.own_ms or 0 for row in own), 6)
    if rest_ms > _NOTABLE_REST * whole_ms:
        kind = main.ops[positions[0]].kind
        own.append(layer(f"the rest of {kind}", kind, Timing(mean_ms=rest_ms)))
    later = [row for at, row in enumerate(rows) if at > positions[0] and at not in positions]
    return [*rows[: positions[0]], *own, *later]


def _counted_twice(table: OpTable, runs: int | None) -> list[Notice]:
    if not (runs and any(op.kind in ("WHILE", "IF") for op in table.ops)):
        return []
    return [doubt("cumulative", "The ops inside a WHILE or an IF are in its time too.")]
