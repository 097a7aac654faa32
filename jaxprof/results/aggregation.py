"""The rules by which a field of several rows becomes one value.

`ROW_FIELDS` says which rule each field follows. A rule in capitals suits any field.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxprof.results.communication import Collective
from jaxprof.results.profile import BACKWARD, ESTIMATED_SHARE, Kernel, Row, most, total
from jaxprof.results.timing import Timing, pool_timings, sum_bursts

Rows = Sequence[Row]
# Takes the rows and a field's name, and gives that field's value for the rows together.
Rule = Callable[[Rows, str], Any]

# Has each field's default, and stands in for a row that a device or a process lacks.
BLANK_ROW = Row(index=0, layer="", kind="")


def _rule(combine: Callable[[list[Any]], Any]) -> Rule:
    """Makes a rule of a function that needs only the field's values."""
    return lambda rows, name: combine([getattr(row, name) for row in rows])


def among(choose: Callable[[Rows], Rows], rule: Rule) -> Rule:
    """Applies the rule to only the rows that `choose` gives."""
    return lambda rows, name: rule(choose(rows), name)


# Which rows count


def _heaviest(rows: Rows) -> Rows:
    return [max(rows, key=lambda row: (row.flops or 0, row.bytes or 0))]


def _most_called(rows: Rows) -> Rows:
    """A tie goes to the first row of a forward pass, and to the last of a backward pass."""
    sign = 1 if rows[0].direction == BACKWARD else -1
    return [max(rows, key=lambda row: (row.calls or 0, sign * row.index))]


def unmerged_rows(rows: Rows) -> Rows:
    return [row for row in rows if not row.is_merged] or rows


def timed_rows(rows: Rows) -> Rows:
    return [row for row in rows if row.own_ms]


def rows_with_flops(rows: Rows) -> Rows:
    return [row for row in rows if row.flops] or rows


def in_forward_order(rows: Rows) -> Rows:
    """A backward pass runs last layer first, and its rows have the forward pass's shapes."""
    return rows[::-1] if rows[0].direction == BACKWARD else rows


def unless_main_is_lost(rows: Rows) -> Rows:
    """If the time of a layer's main part was lost, the other parts' would pass for the layer's."""
    (main,) = _heaviest(rows)
    is_fused = main.fused_into and any(row.kernels for row in rows)
    return rows if main.in_model_ms is not None or is_fused else [main]


# Rules for any field


def _common_value(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


def _any_if_known(flags: list[bool | None]) -> bool | None:
    return None if set(flags) == {None} else any(flags)


def _sum_of_known(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _sum_by_key(parts: list[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, parts), Counter[str]()))


def _sum_ms(times: list[float | None]) -> float | None:
    known = [ms for ms in times if ms is not None]
    return round(sum(known), 6) if known else None


def _mean_ms(times: list[float | None]) -> float | None:
    """A mean and not a median, so that the rows still add up."""
    if all(ms is None for ms in times):
        return None
    return round(statistics.fmean(ms or 0 for ms in times), 6)


FIRST = _rule(lambda values: values[0])
LAST = _rule(lambda values: values[-1])
DEFAULT = among(lambda rows: [BLANK_ROW], FIRST)
HEAVIEST = among(_heaviest, FIRST)
MOST_CALLED = among(_most_called, FIRST)
FIRST_LIST = _rule(lambda lists: next(filter(None, lists), []))  # that is not empty
COMMON = _rule(_common_value)  # unknown if the rows differ
COMMON_OF_KNOWN = _rule(lambda values: _common_value([value for value in values if value]))
ANY = _rule(_any_if_known)
MAX = _rule(most)
SUM = _rule(total)  # unknown if any part is
SUM_OF_KNOWN = _rule(_sum_of_known)
SUM_BY_KEY = _rule(_sum_by_key)
SUM_MS = _rule(_sum_ms)
MEAN_MS = _rule(_mean_ms)
CONCATENATED = _rule(lambda lists: [item for each in lists for item in each])


# Rules for timings and kernels


@_rule
def sum_in_each_call(timings: list[Timing]) -> Timing:
    """The rows were timed in the same calls, so their sum in each call was measured too."""
    return Timing.of(sum_bursts([each.bursts for each in timings if each.bursts], by_rank=False))


@_rule
def sum_by_rank(given: list[Timing | None]) -> Timing | None:
    timings = [each for each in given if each]
    if not timings:
        return None
    return replace(
        Timing.of(sum_bursts([each.bursts for each in timings], by_rank=True)),
        compile_ms=total(each.compile_ms for each in timings),
        compile_cached=timings[0].compile_cached,
        first_call_ms=total(each.first_call_ms for each in timings),
    )


@_rule
def sum_of_averages(timings: list[Timing]) -> Timing:
    """Medians and means are added. The other statistics of a sum were not measured."""

    def sum_of(name: str) -> float | None:
        sum_ms = total(getattr(each, name) for each in timings)
        return None if sum_ms is None else round(sum_ms, 6)

    averages = Timing(
        median_ms=sum_of("median_ms"), mean_ms=sum_of("mean_ms"), stated_error_ms=sum_of("error_ms")
    )
    return averages if averages.statistic else Timing(min_ms=sum_of("min_ms"))


@_rule
def pooled_samples(timings: list[Timing | None]) -> Timing | None:
    """A timing that the first process lacks stays unknown."""
    return pool_timings(timings) if timings[0] else None


@_rule
def mean_kernels(lists: list[list[Kernel]]) -> list[Kernel]:
    by_name: dict[str, list[Kernel]] = {}
    for kernels in lists:
        for kernel in kernels:
            by_name.setdefault(kernel.name, []).append(kernel)
    return [
        replace(
            same[0],
            time_ms=round(sum(kernel.time_ms for kernel in same) / len(lists), 6),
            collective=_mean_collective([each.collective for each in same if each.collective]),
        )
        for same in by_name.values()
    ]


def _mean_collective(same: list[Collective]) -> Collective | None:
    if not same:
        return None
    known = [each for each in same if each.wait_ms is not None] or same
    time_ms = _mean_ms([each.time_ms for each in known]) or 0.0
    return replace(same[0], time_ms=time_ms, wait_ms=_mean_ms([each.wait_ms for each in known]))


# Rules for single fields


def rows_holding_bytes(name: str) -> Callable[[Rows], Rows]:
    """Where a runtime merged layers, the row that they went into has the bytes of them all."""
    return lambda rows: [row for row in rows if not row.is_merged or getattr(row, name)] or rows


@_rule
def all_runners(values: list[str | None]) -> str | None:
    """Joins the names with +. They are unknown if any row's are."""
    names = {name for value in values for name in (value or "").split("+")}
    return "+".join(sorted(names)) if names and "" not in names else None


def for_most_of_the_time(rows: Rows, name: str) -> bool | None:
    """Whether the rows that have this mark hold over half of the time alone."""
    whole_ms = total(row.alone_ms for row in unmerged_rows(rows))
    marked_ms = sum(row.alone_ms or 0 for row in rows if getattr(row, name))
    return marked_ms > whole_ms / 2 if whole_ms else None


def of_slowest_that_has_one(rows: Rows, name: str) -> Any:
    having = [row for row in rows if getattr(row, name)] or rows
    return getattr(max(having, key=lambda row: row.in_model_ms or row.alone_ms or 0), name)


def power_by_time(otherwise: Rule) -> Rule:
    """Weights each row by its time, so that the rows' energies add up to the whole's."""

    def rule(rows: Rows, name: str) -> Any:
        timed = timed_rows(rows)
        energy_mj = total(row.energy_mj for row in timed)
        if not energy_mj:
            return otherwise(rows, name)
        time_ms = sum(row.own_ms or 0 for row in timed)
        if name == "watts":
            return energy_mj / time_ms
        estimated_ms = sum(row.own_ms or 0 for row in timed if row.watts_estimated)
        return estimated_ms > ESTIMATED_SHARE * time_ms

    return rule


def flops_if_incomplete(rows: Rows, name: str) -> int | None:
    if all(row.flops is not None for row in rows):
        return None
    return sum(row.flops or row.least_flops or 0 for row in rows) or None


def dtypes_of_kernels(rows: Rows, name: str) -> Any:
    dtypes = dict.fromkeys(row.compute_dtype for row in timed_rows(rows) if row.compute_dtype)
    return "+".join(dtypes) or COMMON(rows_with_flops(rows), name)
