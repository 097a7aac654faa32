"""The table of one set of cases: each row's times, and what changed from the first case."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from jaxprof.analysis.usage import has_memory_peak
from jaxprof.comparing import evidence
from jaxprof.comparing.matching import Matches
from jaxprof.comparing.pairing import Side
from jaxprof.comparing.work import CountChange, Measure, Work
from jaxprof.results.profile import FORWARD, WAITING_ROWS, Case, label_of

ADDED, REMOVED, UNKNOWN = "added", "removed", "unknown"
# SUM_ROW stands in for MODEL_ROW where a source does not give the whole model's time.
MODEL_ROW, SUM_ROW = "(model)", "(all rows)"
# A row matters if it has this much of either case's time. Smaller ones are mostly noise.
MATTERS = 0.02


@dataclass(frozen=True)
class TimeChange:
    """A row in a later case, against the baseline. None is unknown."""

    verdict: str
    ratio: float | None = None  # of the times as measured
    difference_ms: float | None = None
    # The ratio without the machine's part, and its confidence interval.
    net_ratio: float | None = None
    low: float | None = None
    high: float | None = None
    matters: bool = False
    matched_by: str | None = None  # name or shape
    single_high: float | None = None  # `high`, if no other row were judged. It is not exported.


@dataclass(frozen=True)
class ComparedRow:
    layer: str
    direction: str
    times_ms: list[float | None]  # in each case
    changes: list[TimeChange]  # for each case after the first
    members: list[str] = field(default_factory=list)  # the other layers that the row's times hold
    other_names: list[str] = field(default_factory=list)  # the row's names in other cases
    # Set for a heavy layer that shares the named row's kernel. Its times are then those alone.
    part_of: str | None = None
    estimated: frozenset[int] = frozenset()  # the cases in which the time is an estimate
    # In each case: a layer's buffers at the memory peak, or all that the whole model needs.
    memory_bytes: list[int | None] = field(default_factory=list)
    work: list[Work | None] = field(default_factory=list)  # None where the row has no layer

    @property
    def label(self) -> str:
        return label_of(self.layer, self.direction)


@dataclass(frozen=True)
class Table:
    sides: list[Side] = field(repr=False)
    in_model: list[bool]  # for each side, whether its times are the in-model ones
    model: ComparedRow
    rows: list[ComparedRow] = field(repr=False)
    matches: list[Matches] = field(repr=False)
    bases: list[str]  # what each later case is judged by
    machine_ratios: list[float | None]  # of the calibration kernel's times
    is_net: list[bool]  # whether the machine's speed was taken out

    def is_foreign(self, at: int) -> bool:
        """Whether this later case and the baseline were measured by different tools."""
        return self.sides[0].case.tool != self.sides[at + 1].case.tool

    def is_across_runtimes(self, at: int) -> bool:
        """If so, a row that one side lacks need not have been added to the model, or removed."""
        return self.is_foreign(at) or self.sides[0].case.runtime != self.sides[at + 1].case.runtime

    def has_one_memory_measure(self, at: int) -> bool:
        """False if the memory of this later case and the baseline's are different things."""
        return len({self.sides[side].case.memory_measure for side in (0, at + 1)} - {None}) < 2

    def count_change(self, row: ComparedRow, at: int, measure: Measure) -> CountChange | None:
        """None if a count is unknown, or from another tool. A layer that a case lacks counts 0."""
        sides = row.work[0], row.work[at + 1]
        before, after = (getattr(work, measure) if work else 0 for work in sides)
        # A trace has its compiler's counts, for one device.
        is_mixed = len({self.sides[side].case.is_imported_trace for side in (0, at + 1)}) > 1
        if before is None or after is None or is_mixed or self.is_foreign(at):
            return None
        return CountChange(before, after)

    def lone_backward(self, at: int) -> Side | None:
        """This later case or the baseline, if it alone has a backward pass."""
        both = [self.sides[side] for side in (0, at + 1) if self._has_backward[side]]
        return both[0] if len(both) == 1 else None

    @cached_property
    def _has_backward(self) -> list[bool]:
        """For each side. It takes a pass over the rows, and every row asks."""
        return [side.case.has_backward for side in self.sides]


def has_every_time(case: Case, in_model: bool) -> bool:
    """Whether each row has a time. If not, the sum of the rows is only a lower limit."""
    return (case.in_model_ms if in_model else case.layers_ms) is not None


def memory_changes(table: Table, at: int) -> list[tuple[ComparedRow, int]]:
    """The rows that hold more or less at the peak in a later case, the largest change first."""
    if not all(has_memory_peak(table.sides[side].case) for side in (0, at + 1)):
        return []
    changes = [
        (row, (row.memory_bytes[at + 1] or 0) - (row.memory_bytes[0] or 0))
        for row in table.rows
        if not row.part_of
    ]
    changed = [(row, growth) for row, growth in changes if growth]
    return sorted(changed, key=lambda pair: -abs(pair[1]))


def is_clear(table: Table, row: ComparedRow, at: int) -> bool:
    """Whether the row is clearly slower or faster, or takes time on only one side."""
    change = row.changes[at]
    if table.lone_backward(at) and row.direction != FORWARD:
        return False  # A pass that one side did not measure is no change to a layer.
    if change.verdict in (ADDED, REMOVED):
        return bool(change.difference_ms)
    return change.verdict in (evidence.SLOWER, evidence.FASTER)


def leading_changes(table: Table, at: int) -> Iterator[ComparedRow]:
    """The rows whose change is real and matters, the largest first. `at` indexes their changes."""
    model = table.model.changes[at]

    def matters(row: ComparedRow) -> bool:
        if row.layer not in WAITING_ROWS:
            return row.changes[at].matters
        # Waits differ from process to process, so they lead only if the model changed with them.
        wait_ms, model_ms = row.changes[at].difference_ms or 0, model.difference_ms or 0
        longest_ms = max(table.model.times_ms[side] or 0 for side in (0, at + 1))
        is_notable = wait_ms * model_ms > 0 and abs(wait_ms) >= MATTERS * longest_ms
        return is_notable and is_clear(table, table.model, at)

    rows = [row for row in table.rows if matters(row) and is_clear(table, row, at)]
    yield from sorted(rows, key=lambda row: -abs(row.changes[at].difference_ms or 0))
