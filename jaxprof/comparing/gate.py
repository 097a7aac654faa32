"""Whether a comparison should fail a build."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from jaxprof.comparing.changes import MODEL_ROW, SUM_ROW, UNKNOWN, ComparedRow, Table, TimeChange
from jaxprof.comparing.evidence import NOISY, SAME, SLOWER
from jaxprof.comparing.pairing import Side
from jaxprof.comparing.work import CountChange
from jaxprof.errors import RequestError
from jaxprof.results.profile import Case
from jaxprof.results.timing import FEWEST_FOR_P99
from jaxprof.results.user_input import parse_amount, parse_budget, parse_byte_size, parse_percentage


@dataclass(frozen=True)
class Breach:
    """Something that is past one of the gate's limits."""

    side: Side
    row: ComparedRow | None = None  # None for a breach of the budget, or of a limit on memory
    change: TimeChange | None = None
    before_ms: float | None = None
    after_ms: float | None = None
    # The memory that the case needs. For a breach of --max-memory, there is no `before_bytes`.
    before_bytes: int | None = None
    after_bytes: int | None = None
    table: Table | None = None
    flops: CountChange | None = None  # Set if they decide a row whose times alone do not.


@dataclass(frozen=True)
class Gate:
    fail_above: float | None = None  # a fraction
    budget_ms: float | None = None
    memory_above: float | None = None  # a fraction
    max_memory: int | None = None
    flops_above: float | None = None  # a fraction
    on_recompile: bool = False

    @classmethod
    def of(
        cls,
        fail_above: object,
        budget: object,
        memory_above: object = None,
        max_memory: object = None,
        flops_above: object = None,
        on_recompile: bool = False,
    ) -> Self:
        percent = parse_amount(fail_above, {"%": 1}, "--fail-above", "a percentage, as in 10%")
        budget_ms = parse_budget(budget)
        growth = parse_percentage(memory_above, "--fail-memory-above")
        flops = parse_percentage(flops_above, "--fail-flops-above")
        size = parse_byte_size(max_memory, "--max-memory")
        return cls(
            fail_above=None if percent is None else percent / 100,
            budget_ms=budget_ms,
            memory_above=growth,
            max_memory=size,
            flops_above=flops,
            on_recompile=on_recompile,
        )

    @property
    def is_set(self) -> bool:
        return self.needs_baseline or self.has_limit

    @property
    def needs_baseline(self) -> bool:
        limits = self.fail_above, self.memory_above, self.flops_above
        return self.on_recompile or any(limit is not None for limit in limits)

    @property
    def has_limit(self) -> bool:
        """Whether there is a limit that a case meets or misses without a baseline."""
        return self.budget_ms is not None or self.max_memory is not None

    def growths(self, table: Table) -> Iterator[Breach]:
        if self.memory_above is not None:
            before, *sizes = (_memory_of(side, "--fail-memory-above") for side in table.sides)
            for at, (side, after) in enumerate(zip(table.sides[1:], sizes, strict=True)):
                if not table.has_one_memory_measure(at):
                    raise RequestError(
                        f"--fail-memory-above cannot compare {table.sides[0].case.memory_measure} "
                        f"in A with {side.case.memory_measure} in {side.letter}.",
                        "Compare two runs of one runtime, or give --max-memory.",
                    )
                if after > (1 + self.memory_above) * before:
                    yield Breach(side, before_bytes=before, after_bytes=after, table=table)

    def too_large(self, sides: Iterable[Side]) -> Iterator[Breach]:
        if self.max_memory is None:
            return
        for side in sides:
            if side.case.out_of_memory:
                continue
            if (size := _memory_of(side, "--max-memory")) > self.max_memory:
                yield Breach(side, after_bytes=size)

    def regressions(self, table: Table) -> Iterator[Breach]:
        return (each for each in self._above(table) if each.flops or _has(each, SLOWER))

    def doubts(self, table: Table) -> Iterator[Breach]:
        """What looks slower by more than the limit, but is too noisy to fail on."""
        return (each for each in self._above(table) if _has(each, NOISY) and not each.flops)

    def is_over_budget(self, case: Case) -> bool:
        if self.budget_ms is None or case.out_of_memory:
            return False
        return budgeted_ms(case) > self.budget_ms

    def check_can_judge(self, table: Table) -> None:
        """A gate that has nothing to look at must not pass."""
        if self.fail_above is None:
            return
        for at, side in enumerate(table.sides[1:]):
            changes = [row.changes[at] for row in table.rows]
            if table.model.layer == MODEL_ROW and table.model.changes[at].matters:
                changes.append(table.model.changes[at])
            if all(change.ratio is None or change.verdict == UNKNOWN for change in changes):
                raise RequestError(
                    f"A and {side.letter} have no layer and no total that can be compared.",
                    "Compare them without --fail-above to see why.",
                )

    def _above(self, table: Table) -> Iterator[Breach]:
        """The rows that matter and whose times are past the limit, whatever their verdicts."""
        if (limit := self.fail_above) is None:
            return
        for at, side in enumerate(table.sides[1:]):
            found = []
            for row in (*table.rows, table.model):
                change, flops = row.changes[at], table.count_change(row, at, "flops")
                if change.matters and _is_above(change, limit):
                    is_backed = change.verdict in (NOISY, SAME) and flops and flops.is_above(limit)
                    times = row.times_ms[0], row.times_ms[at + 1]
                    breach = Breach(side, row, change, *times, flops=flops if is_backed else None)
                    found.append(breach)
            yield from sorted(found, key=_layers_first)


def budgeted_ms(case: Case) -> float:
    """The time that a budget holds: a sustained run's p99, or else the model's typical time."""
    if case.sustained:
        latency = case.sustained.latency
        if latency.p99_ms is None:
            raise RequestError(
                f"--budget holds a sustained run's p99, which needs {FEWEST_FOR_P99} calls, and "
                f"this run has {case.sustained.calls.samples or 0}.",
                "Raise --duration.",
            )
        return latency.p99_ms
    if case.whole_model.typical_ms is None:
        raise RequestError(
            "--budget needs the whole model's time, which this run lacks.",
            "Use a run of `jaxprof layers`, or drop --budget.",
        )
    return case.whole_model.typical_ms


def _has(breach: Breach, verdict: str) -> bool:
    return breach.change is not None and breach.change.verdict == verdict


def _is_above(change: TimeChange, limit: float) -> bool:
    """A row that had no time before has no ratio, and is past any limit if it is slower."""
    return change.net_ratio > 1 + limit if change.net_ratio else change.verdict == SLOWER


def _memory_of(side: Side, flag: str) -> int:
    if side.case.memory_bytes is None:
        cause = f"{flag} needs the model's memory, which {side.letter} lacks."
        raise RequestError(cause, f"Use a run of `jaxprof layers`, or drop {flag}.")
    return side.case.memory_bytes


def _layers_first(breach: Breach) -> tuple[bool, float]:
    is_model = breach.row is not None and breach.row.layer in (MODEL_ROW, SUM_ROW)
    return is_model, (breach.before_ms or 0) - (breach.after_ms or 0)
