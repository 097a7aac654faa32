"""One table for the same layers on several devices, with a column for each."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from jaxprof.analysis.views import View, roll_up, select
from jaxprof.reports import edge_facts, footer, units
from jaxprof.reports.layer_sheet import header, static_columns
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.reports.time_columns import alone_mark, in_model_mark, time_cell
from jaxprof.results.profile import UNUSED_ROW, Case, Profile, Row

# Below this an error is float32's rounding, and gets no column.
_NOTABLE_ERROR = 1e-4
# Stands for a bracketed row that only other devices have.
_ABSENT = Row(0, UNUSED_ROW, "", calls=0)


def comparable(cases: Sequence[Case]) -> list[list[Case]]:
    """Groups the cases that ran the same layers on the same inputs."""
    groups: dict[Hashable, list[Case]] = {}
    for index, case in enumerate(cases):
        names = tuple(row.layer for row in case.rows if row.is_layer)
        is_own = case.runtime and case.inputs  # Not an imported trace, nor a summary.
        key = (*case.inputs, case.dtype, case.signature, names) if is_own else index
        groups.setdefault(key, []).append(case)
    return list(groups.values())


def side_by_side(profile: Profile, cases: Sequence[Case], view: View) -> Sheet:
    """Sorting goes by the first case."""
    lines, available = select(cases[0], view)
    tables = [{row.layer: row for row in roll_up(case, view.depth)} for case in cases]
    rows = [line.row for line in lines]
    if not view.top:
        others = {name: row for table in tables for name, row in table.items()}
        rows += [row for name, row in others.items() if name not in tables[0]]
    places = {name: row.index for name, row in tables[0].items()}
    last = max(places.values())
    rows = [r if r.layer in places else replace(r, index=(last := last + 1)) for r in rows]

    titles, columns, notes = _titles(cases), list(static_columns(rows, is_measured=True)), []
    for case, table, title in zip(cases, tables, titles, strict=True):
        own = [table.get(row.layer, _ABSENT) for row in rows]
        has_errors = any((row.error or 0) > _NOTABLE_ERROR for row in case.rows)
        columns.append(_times(case, own, title, table))
        if case.deployment:
            columns += edge_facts.type_column(case, own, f"{title} type")
            columns += edge_facts.energy_column(case, own, f"{title} energy")
            columns += edge_facts.error_column(case, own, f"{title} error") if has_errors else ()
        # The floor is that of the times alone, which a traced case does not show here.
        shown = [
            replace(r, on_floor=r.on_floor and not case.tracing) for r in own if r is not _ABSENT
        ]
        shown = shown if has_errors else [replace(row, error=None) for row in shown]
        notes += [(note, title) for note in footer.notes(case, shown)]

    headers = [header(profile, case) for case in cases]
    settings = [groups[1][1:] for groups in headers]
    shared = [fact for fact in settings[0] if all(fact in each for each in settings)]
    return Sheet(
        columns,
        title=profile.model + (" (partial run)" if profile.partial else ""),
        header=[
            [*headers[0][0], *shared],
            *(
                _line(title, groups[1:-1], shared)
                for title, groups in zip(titles, headers, strict=True)
            ),
            headers[0][-1],
        ],
        totals=[(title, _summary(case)) for title, case in zip(titles, cases, strict=True)],
        notes=[*footer.shown_of(len(lines), available), _meaning(cases), *_merged(notes)],
    )


def _titles(cases: Sequence[Case]) -> list[str]:
    """Each has only what sets its case apart."""
    facts: list[Callable[[Case], str | None]] = [
        lambda case: (case.device or "").removeprefix("ssh://"),
        lambda case: case.quantize or ("float32" if case.deployment else None),
        lambda case: f"x{case.threads}" if case.deployment else None,
    ]
    telling = [fact for fact in facts if len(set(map(fact, cases)) - {None}) > 1]
    titles = [" ".join(filter(None, (fact(case) for fact in telling))) for case in cases]
    is_clear = all(titles) and len(set(titles)) == len(titles)
    return titles if is_clear else [f"{title} case {i}".strip() for i, title in enumerate(titles)]


def _line(title: str, groups: Sequence[Sequence[str]], shared: Sequence[str]) -> list[str]:
    first, *rest = (fact for group in groups for fact in group if fact not in shared)
    return [
        first if first.removeprefix("ssh://").startswith(f"{title} ") else f"{title}: {first}",
        *rest,
    ]


def _times(case: Case, rows: Sequence[Row], title: str, table: dict[str, Row]) -> Column:
    marks = list(map(in_model_mark if case.tracing else alone_mark, rows))

    def cell(row: Row, mark: str) -> str:
        if row.layer == UNUSED_ROW:
            return "-"
        if case.time_of(row) is None and row.fused_into in table:
            return f"→ #{table[row.fused_into].index}"
        return time_cell(case.time_of(row), mark)

    return Column(title, list(map(cell, rows, marks)), numeric=True, marks=marks)


def _summary(case: Case) -> str:
    rows_ms, model_ms, found = case.rows_ms, case.model_ms, case.deployment
    difference = f" ({rows_ms / model_ms - 1:+.1%})" if rows_ms and model_ms else ""
    facts = [
        f"whole model {units.duration(model_ms)}",
        f"rows {units.duration(rows_ms)}{difference}",
    ]
    if found:
        facts += [f"load {units.duration(found.load_ms)}"]
        facts += [f"peak memory {units.byte_count(found.memory_peak_bytes)}"]
    if errors := [row.error for row in case.rows if row.error is not None]:
        facts.append(f"largest error {units.error(max(errors))}")
    if case.power:
        draw = f"{units.power(case.power.model_w)}, idle {units.power(case.power.idle_w)}"
        facts.append(f"{units.energy(case.energy_mj)} a call at {draw}")
    return "; ".join(facts)


def _meaning(cases: Sequence[Case]) -> str:
    sentences = [
        "XLA's times are of each layer inside the compiled model."
        if case.tracing
        else "TFLite's times are of each layer's ops alone."
        if case.deployment
        else "Without tracing, XLA's times are of each layer alone."
        for case in cases
    ]
    return " ".join([*dict.fromkeys(sentences), "--kernels prints each column's own table."])


def _merged(notes: Sequence[tuple[str, str]]) -> Iterator[str]:
    """A note on how to read the table holds for all of it, and any other for its own columns."""
    whose: dict[str, list[str]] = {}
    for note, title in notes:
        whose.setdefault(note, []).append(title)
    for note, titles in whose.items():
        yield note if footer.is_legend(note) else f"{', '.join(titles)}: {note}"
