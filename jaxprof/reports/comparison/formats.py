"""A comparison in each format. CSV's columns and JSON's keys are a contract."""

import json
from collections.abc import Iterator
from dataclasses import replace

from jaxprof.comparing.changes import ComparedRow, Table
from jaxprof.comparing.comparison import Comparison
from jaxprof.comparing.differences import differences
from jaxprof.comparing.work import Work
from jaxprof.errors import RequestError
from jaxprof.reports.comparison.sentences import doubts_of, gate_sentences
from jaxprof.reports.comparison.sheet import comparison_sheet, select_rows
from jaxprof.reports.exports.csv_format import records_csv
from jaxprof.reports.exports.markup import markdown_text, render_html, render_markdown
from jaxprof.reports.terminal.layout import Screen, render_terminal
from jaxprof.results.profile import Notice

COLUMNS = (
    *("set", "side", "base_run", "run", "base_case", "case", "direction", "layer"),
    *("base_ms", "ms", "difference_ms", "ratio", "net_ratio", "low", "high", "verdict", "matters"),
    *("matched_by", "other_names", "members", "part_of", "estimated"),
    *("base_memory_bytes", "memory_bytes"),
    *("base_flops", "flops", "base_bytes", "bytes", "base_params", "params"),
)
# A pull request shows this many rows and folds the rest. GitHub takes 65,536 characters.
_OPEN_ROWS, _FOLDED_ROWS = 10, 300
_WIDE, _ROOM_FOR_VERDICTS = Screen(), 110


def render_comparison(
    comparison: Comparison, format: str, sort: str, top: int | None, screen: Screen = _WIDE
) -> str:
    shown = [(table, select_rows(table, sort, top)) for table in comparison.tables]
    if format in ("csv", "json"):
        records = [x for at, pair in enumerate(shown) for x in _records(at, *pair)]
        if format == "json":
            return _json(comparison, records)
        return records_csv(COLUMNS, map(_flatten_lists, records))
    gate = gate_sentences(comparison)
    if format == "md":
        return _markdown(comparison, shown, gate, is_cut=top is not None)
    is_narrow = (screen.width or _ROOM_FOR_VERDICTS) < _ROOM_FOR_VERDICTS
    sheets = [comparison_sheet(table, rows, is_narrow) for table, rows in shown]
    if format == "html":
        notices = [
            Notice("gate", text, "") for text in (*comparison.failures, *doubts_of(comparison))
        ]
        return "\n".join(render_html(s, notices if s is sheets[-1] else []) for s in sheets)
    if format != "table":
        raise RequestError(f"Unknown format '{format}'.", "Choose table, csv, json, md or html.")
    if not sheets:
        return "".join(f"{sentence}\n" for sentence in gate)
    return "\n".join(render_terminal(sheet, screen) for sheet in sheets)


def _records(number: int, table: Table, rows: list[ComparedRow]) -> Iterator[dict[str, object]]:
    base = table.sides[0]
    for at, side in enumerate(table.sides[1:]):
        for row in (*rows, table.model):
            is_mixed = row is table.model and not table.has_one_memory_measure(at)
            yield {
                "set": number,
                "side": side.letter,
                "base_run": base.profile.id,
                "run": side.profile.id,
                "base_case": base.case.label,
                "case": side.case.label,
                "direction": row.direction,
                "layer": row.layer,
                "base_ms": row.times_ms[0],
                "ms": row.times_ms[at + 1],
                **{name: x for name, x in vars(row.changes[at]).items() if name != "single_high"},
                "other_names": row.other_names,
                "members": row.members,
                "part_of": row.part_of,
                "estimated": not row.estimated.isdisjoint((0, at + 1)),
                "base_memory_bytes": None if is_mixed else row.memory_bytes[0],
                "memory_bytes": None if is_mixed else row.memory_bytes[at + 1],
                **{f"base_{name}": x for name, x in vars(row.work[0] or Work()).items()},
                **vars(row.work[at + 1] or Work()),
            }


def _flatten_lists(record: dict[str, object]) -> dict[str, object]:
    return {name: "; ".join(x) if isinstance(x, list) else x for name, x in record.items()}


def _json(comparison: Comparison, records: list[dict[str, object]]) -> str:
    sets = [
        {
            "sides": [side.letter for side in table.sides],
            "in_model": table.in_model,
            "differences": differences(table.sides),
            "judged_by": table.bases,
            "calibration_ratios": table.machine_ratios,
        }
        for table in comparison.tables
    ]
    has_verdict = comparison.gate.is_set and not comparison.undecided
    document = {
        "passed": not comparison.breaches if has_verdict else None,
        "failures": comparison.failures,
        "warnings": doubts_of(comparison),
        "sets": sets,
        "rows": records,
    }
    return json.dumps(document, allow_nan=False) + "\n"


def _markdown(
    comparison: Comparison,
    shown: list[tuple[Table, list[ComparedRow]]],
    gate: list[str],
    is_cut: bool,
) -> str:
    blocks = ["**The gate fails.**\n"] if comparison.breaches else []
    blocks += ["".join(f"- {markdown_text(text)}\n" for text in (*gate, *doubts_of(comparison)))]
    for table, rows in shown:
        first = rows if is_cut else rows[:_OPEN_ROWS]
        most_folded = _FOLDED_ROWS // len(shown) // len(table.matches)
        rest = rows[len(first) : len(first) + most_folded]
        blocks.append(render_markdown(comparison_sheet(table, first, False, folded=rest)))
        if rest:
            sheet = comparison_sheet(table, rest, is_narrow=False)
            folded = render_markdown(
                replace(sheet, title="", header=[], lead=[], totals=[], notes=[])
            )
            blocks.append(
                f"<details><summary>The next {len(rest)} rows</summary>\n\n{folded}\n</details>\n"
            )
    return "\n".join(filter(None, blocks))
