"""One set of cases, row by row: each row's times, and what changed from the first case."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxprof.analysis.views import name_at
from jaxprof.comparing import evidence
from jaxprof.comparing.differences import is_one_machine
from jaxprof.comparing.evidence import Judgement, KernelPace, Pace, Series, Shift
from jaxprof.comparing.grouping import Group, groups_of, is_copy
from jaxprof.comparing.matching import Matches, match
from jaxprof.comparing.pairing import Side
from jaxprof.results.profile import (
    FORWARD,
    IDLE_ROW,
    LAYOUT_ROW,
    OVERHEAD_ROWS,
    Case,
    Row,
    label_of,
    total,
)
from jaxprof.results.timing import Timing

ADDED, REMOVED, UNKNOWN = "added", "removed", "unknown"
# The second stands in where a source does not give the whole model's time.
MODEL_ROW, SUM_ROW = "(model)", "(all rows)"
# A row matters if it has this much of either case's time. Smaller ones are mostly noise.
MATTERS = 0.02


@dataclass(frozen=True)
class Change:
    """A row in a later case, against the baseline. None is unknown."""

    verdict: str
    ratio: float | None = None  # of the times as measured
    difference_ms: float | None = None
    # The ratio without the machine's part in it, and its confidence interval.
    net_ratio: float | None = None
    low: float | None = None
    high: float | None = None
    matters: bool = False
    matched_by: str | None = None  # name or shape


@dataclass(frozen=True)
class ComparedRow:
    layer: str
    direction: str
    times_ms: list[float | None]  # in each case
    changes: list[Change]  # for each case after the first
    members: list[str] = field(default_factory=list)  # the other layers that its times hold
    other_names: list[str] = field(default_factory=list)  # where a case calls it something else
    # Set for a heavy layer that shares the named row's kernel. Its times are then those alone.
    part_of: str | None = None

    @property
    def label(self) -> str:
        return label_of(self.layer, self.direction)


@dataclass(frozen=True)
class Table:
    sides: list[Side] = field(repr=False)
    in_model: list[bool]  # whether each side's times are those in the model
    model: ComparedRow
    rows: list[ComparedRow] = field(repr=False)
    matches: list[Matches] = field(repr=False)
    bases: list[str]  # what each later case is judged by
    machine_ratios: list[float | None]  # of the calibration kernel's times
    is_net: list[bool]  # whether the machine's speed was taken out


def table_of(sides: Sequence[Side], alone: bool, depth: int | None) -> Table:
    cases = [side.case for side in sides]
    in_model = _uses_in_model(cases, alone)
    matches = [match(cases[0], case) for case in cases[1:]]
    groups = groups_of(cases, matches, in_model, depth)
    entries = [_Entry(group, in_model) for group in groups]
    entries = [entry for entry in entries if any(entry.times) or entry.is_layer]
    parts = {} if depth else _parts_of(entries, cases, matches, in_model)
    judges = [_Judge(sides, at, entries, parts, matches[at - 1]) for at in range(1, len(sides))]

    def compared(entry: _Entry, part_of: str | None = None) -> ComparedRow:
        name, direction, members, others = _names(entry, cases, matches, depth)
        changes = [each.change(entry, part_of is not None) for each in judges]
        return ComparedRow(name, direction, entry.times, changes, members, others, part_of)

    rows = []
    for entry in entries:
        rows.append(whole := compared(entry))
        rows += [compared(part, whole.label) for part in parts.get(id(entry), ())]
    times = [case.whole_model.typical_ms for case in cases]
    model = ComparedRow(MODEL_ROW, FORWARD, times, [each.change_of_model() for each in judges])
    if None in times:
        times = [sum(entry.times[at] or 0 for entry in entries) for at in range(len(cases))]
        model = ComparedRow(SUM_ROW, FORWARD, times, [each.change_of_sum() for each in judges])
    return Table(
        list(sides),
        in_model,
        model,
        rows,
        matches,
        [each.basis for each in judges],
        [each.machine_ratio for each in judges],
        [each.is_net for each in judges],
    )


def _uses_in_model(cases: Sequence[Case], alone: bool) -> list[bool]:
    """Like goes with like. Other profilers run layers one by one, and TFLite fuses as XLA does."""
    has_only_alone = any(
        not case.tracing and (case.tool or case.runtime == "xla") for case in cases
    )
    is_alone = alone or (has_only_alone and all(case.has_alone for case in cases))
    return [bool(case.tracing) and not is_alone for case in cases]


class _Entry:
    """A group, with its time in each case."""

    def __init__(self, group: Group, in_model: Sequence[bool]) -> None:
        self.rows, self._in_model = group.rows, in_model
        self.is_layer = all(row.is_layer for rows in self.rows for row in rows)
        self.times = [self._time(side) for side in range(len(in_model))]

    def time_of(self, side: int, row: Row) -> float | None:
        return row.in_model_ms if self._in_model[side] else row.alone.typical_ms

    def timings(self, side: int) -> list[Timing]:
        return [row.in_model if self._in_model[side] else row.alone for row in self.rows[side]]

    def _time(self, side: int) -> float | None:
        times = [(row, self.time_of(side, row)) for row in self.rows[side]]
        own = [ms for row, ms in times if ms is not None or not row.fused_into]
        # In the model, a layer with no kernel has its work in another's row.
        own = [ms for ms in own if ms is not None] if self._in_model[side] else own
        found = total(own) if own else None
        return found and round(found, 6)


def _parts_of(
    entries: Sequence[_Entry],
    cases: Sequence[Case],
    matches: Sequence[Matches],
    in_model: Sequence[bool],
) -> dict[int, list[_Entry]]:
    """Heavy layers that share a kernel can be told apart only by their times alone."""
    if not any(in_model) or not all(case.has_alone for case in cases):
        return {}
    alone = [False] * len(cases)
    heavy = {}
    for group in groups_of(cases, matches, alone, None):
        if all(group.rows) and (row := next((row for row in group.rows[0] if row.mnk), None)):
            heavy[row.key] = _Entry(group, alone)
    parts = {id(e): [heavy[row.key] for row in e.rows[0] if row.key in heavy] for e in entries}
    return {key: found for key, found in parts.items() if len(found) > 1}


def _names(
    entry: _Entry, cases: Sequence[Case], matches: Sequence[Matches], depth: int | None
) -> tuple[str, str, list[str], list[str]]:
    """Its name and direction, the other layers in it, and its names in other cases."""
    side = next(at for at, rows in enumerate(entry.rows) if rows)
    rows = entry.rows[side]
    if any(row.layer == LAYOUT_ROW for each in entry.rows for row in each) or is_copy(
        rows[0], cases[side]
    ):
        return LAYOUT_ROW, FORWARD, [], []
    # Not by the time, which is noisy: a row's name should be the same in every comparison.
    main = max(rows, key=lambda row: (not row.fused_into, row.flops or 0))
    theirs = [
        (row, found.partners.get(row.key))
        for found, each in zip(matches, entry.rows[1:], strict=True)
        for row in each
    ]
    others = [row.layer for row, own in theirs if own == main.key and row.layer != main.layer]
    members = [*rows, *(row for row, own in theirs if own is None)]
    if depth:
        name = name_at(main, depth)
        outside = [label_of(name_at(row, depth), row.direction) for row in members]
        names = [each for each in outside if each != label_of(name, main.direction)]
        return name, main.direction, list(dict.fromkeys(names)), []
    names = [row.label for row in members if row.key != main.key]
    return main.layer, main.direction, list(dict.fromkeys(names)), list(dict.fromkeys(others))


class _Judge:
    """Of one later case against the baseline."""

    def __init__(
        self,
        sides: Sequence[Side],
        at: int,
        entries: Sequence[_Entry],
        parts: dict[int, list[_Entry]],
        matches: Matches,
    ) -> None:
        self._at, self._matches, self._cases = at, matches, (sides[0].case, sides[at].case)
        self.basis = evidence.basis_of([case.whole_model for case in self._cases])
        self._totals = {
            False: [sum(entry.times[side] or 0 for entry in entries) for side in (0, at)],
            True: [case.layers_ms or math.inf for case in self._cases],
        }
        notable = {
            False: [entry for entry in entries if self._matters(entry, False)],
            True: [part for each in parts.values() for part in each if self._matters(part, True)],
        }
        self._few = 1 + sum(map(len, notable.values()))
        self._all = 1 + len(entries) + sum(map(len, parts.values()))

        before, after = (case.calibration.median_ms for case in self._cases)
        is_comparable = before and after and len({case.runtime for case in self._cases}) == 1
        self.machine_ratio = after / before if before and after and is_comparable else None
        self._paces: dict[bool, Pace | KernelPace | None] = dict.fromkeys(notable)
        if self.basis != evidence.NO_SAMPLES and is_one_machine(sides[0], sides[at]):
            calibration = self._series([[case.calibration] for case in self._cases])
            margin = evidence.MARGINS[self.basis]
            for is_part, found in notable.items():
                layers = [self._series_of(entry) for entry in found if entry.is_layer]
                self._paces[is_part] = evidence.pace_of(layers, calibration, margin)
        self.is_net = self._paces[False] is not None

    def change(self, entry: _Entry, is_part: bool) -> Change:
        ours, theirs = entry.rows[0], entry.rows[self._at]
        times, matters = (entry.times[0], entry.times[self._at]), self._matters(entry, is_part)
        if not (ours and theirs and (entry.is_layer or None not in times)):
            verdict = (
                UNKNOWN
                if not (ours or theirs)
                else REMOVED
                if times[0] is not None or not theirs
                else ADDED
            )
            difference = (times[1] or 0) - (times[0] or 0)
            return Change(verdict, difference_ms=round(difference, 6), matters=matters)
        is_by_shape = any(row.key in self._matches.by_shape for row in theirs)
        change = self._judged(times, self._series_of(entry), self._paces[is_part], matters)
        return replace(change, matched_by="shape" if is_by_shape else "name")

    def change_of_model(self) -> Change:
        before, after = (case.whole_model for case in self._cases)
        series = self._series([[before], [after]])
        times = before.typical_ms, after.typical_ms
        return self._judged(times, series, self._paces[False], matters=True, is_whole=True)

    def change_of_sum(self) -> Change:
        before, after = self._totals[False]
        return self._judged((before, after), ({}, {}), None, matters=True)

    def _matters(self, entry: _Entry, is_part: bool) -> bool:
        rows = [row for side in (0, self._at) for row in entry.rows[side]]
        if any(row.layer == IDLE_ROW or (is_part and row.on_floor) for row in rows):
            return False
        times = entry.times[0], entry.times[self._at]
        pairs = zip(times, self._totals[is_part], strict=True)
        return any(ms and ms >= MATTERS * whole for ms, whole in pairs)

    def _series_of(self, entry: _Entry) -> tuple[Series, Series]:
        return self._series([entry.timings(0), entry.timings(self._at)])

    def _series(self, timings: Sequence[Sequence[Timing]]) -> tuple[Series, Series]:
        before, after = (evidence.series_of(each, self.basis) for each in timings)
        return before, after

    def _judged(
        self,
        times: tuple[float | None, float | None],
        series: tuple[Series, Series],
        pace: Pace | KernelPace | None,
        matters: bool,
        is_whole: bool = False,
    ) -> Change:
        before, after = times
        if before is None or after is None:
            return Change(UNKNOWN, matters=matters)
        if not (before and after):
            difference = round(after - before, 6)
            if any(case.tool and not ms for case, ms in zip(self._cases, times, strict=True)):
                return Change(evidence.NOISY, None, difference, matters=matters)  # It was rounded.
            clear = evidence.SLOWER if after else evidence.FASTER
            found = Judgement(clear if matters else evidence.NOISY if difference else evidence.SAME)
        else:
            tests = self._few if matters else self._all
            # As measured, the ratio that is shown is the one that is judged.
            spread = evidence.shift_between(*series) or Shift(0)
            raw = replace(spread, value=math.log(after / before))
            net = pace.judge(raw, series, tests, self.basis, is_whole) if pace else None
            found = net or evidence.judge(raw, tests, self.basis)
        return Change(
            found.verdict,
            after / before if before else None,
            round(after - before, 6),
            found.ratio,
            found.low,
            found.high,
            matters,
        )


def leading(table: Table, at: int) -> Iterator[ComparedRow]:
    """The rows whose change is real and matters, the largest first. `at` indexes their changes."""
    real = (evidence.SLOWER, evidence.FASTER, ADDED, REMOVED)
    rows = [
        row for row in table.rows if row.changes[at].matters and row.changes[at].verdict in real
    ]
    rows = [r for r in rows if r.layer not in OVERHEAD_ROWS or r.changes[at].verdict in real[:2]]
    yield from sorted(rows, key=lambda row: -abs(row.changes[at].difference_ms or 0))
