"""What is said about a search for the largest value that fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, takewhile
from typing import Any

from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Note
from jaxprof.results.largest import Ending, Largest, TriedValue
from jaxprof.results.profile import Case

# Separate measurements of one model differ by this much, however steady each of them is.
_LEAST_NOISE = 0.03
# A figure has fallen if a larger value's is smaller by more than this part.
_MEMORY_DIP, _TIME_DIP = 0.02, 0.25
_MOST_DIGITS = 12


def totals(found: Largest) -> Iterator[tuple[str, str]]:
    if best := found.best:
        yield f"Largest {found.name}", f"{best.value} fits: {_figures(found, best)}"
    if too_large := found.next:
        yield "Next", f"{too_large.value} does not fit: {_figures(found, too_large)}"
    elif found.ending is Ending.MODEL_LIMIT:
        yield "Next", f"none, as the model rejects larger values: {found.reason}"
    elif found.ending is Ending.SEARCH_LIMIT:
        yield "Next", f"not tried, and may fit too: {found.reason}"


def answer(found: Largest) -> str:
    """The totals as sentences, which also suit a search that has not finished."""
    lines = [text for _, text in totals(found)]
    if not found.next and len(lines) > 1:
        lines[1] = f"Next: {lines[1]}"
    return f"{found.name} {'. '.join(line.removesuffix('.') for line in lines)}."


def notes(found: Largest, case: Case) -> Iterator[Note]:
    """How the answer was found. `case` is that of the answer."""
    how = "by compiling, and none was run"
    if any(each.time_ms for each in found.tried):
        how = "on the whole model"
    sentences = [f"The search tried {plural(len(found.tried), 'value')} {how}."]
    if found.rejected and found.ending is not Ending.MODEL_LIMIT:
        rejected = first_few(list(map(str, _nearest_rejected(found))))
        sentences.append(f"It skipped values that the model rejects, such as {rejected}.")
    yield Note(" ".join(sentences))
    yield from map(Note, doubts(found, case))


def doubts(found: Largest, case: Case) -> Iterator[str]:
    """Why the answer may not hold."""
    if found.chip:
        here = case.memory.compiled_for if case.memory else "device"
        yield (
            f"The largest {found.name} is an estimate for the {found.chip}: its memory is that of "
            f"the model as compiled for this machine's {here}. Leave a margin."
        )
    if dip := _dip(found):
        yield f"{dip}. So the binary search may be wrong: check some values with a sweep."
    if found.budget_ms:
        yield from _doubts_of_time(found, found.budget_ms, case.model_ms)


def _doubts_of_time(found: Largest, budget_ms: float, again_ms: float | None) -> Iterator[str]:
    """`again_ms` is the answer's time in the table."""
    noise_ms = _noise_ms(found, budget_ms, again_ms)
    close = [x for x in _neighbours(found) if x.time_ms and abs(x.time_ms - budget_ms) <= noise_ms]
    if close:
        values = " and ".join(str(each.value) for each in close)
        subject = f"times of {values} are" if len(close) > 1 else f"time of {values} is"
        sentences = [
            f"The {subject} within noise of the budget ({units.duration(noise_ms, 2)} either way), "
            "so another search may end higher or lower."
        ]
        clear = list(
            takewhile(lambda x: (x.time_ms or math.inf) < budget_ms - noise_ms, found.tried)
        )
        if clear and found.best in close:
            value, time = clear[-1].value, units.duration(clear[-1].time_ms)
            sentences.append(f"Of those tried, {value} is the largest that clearly fits: {time}.")
        yield " ".join(sentences)
    if again_ms and again_ms > budget_ms:
        time = units.duration(again_ms)
        yield f"Measured again for the table, {found.value} took {time}, which is over the budget."


def _noise_ms(found: Largest, budget_ms: float, again_ms: float | None) -> float:
    """The largest disagreement that was seen: between bursts, values, or search and table."""
    near = [x.time_ms for x in found.tried if x.time_ms and 0.5 < x.time_ms / budget_ms < 2]
    seen = [smaller - larger for smaller, larger in combinations(near, 2)]
    seen += [each.time_error_ms or 0 for each in _neighbours(found)]
    if again_ms and found.best and found.best.time_ms:
        seen.append(abs(again_ms - found.best.time_ms))
    return max([_LEAST_NOISE * budget_ms, *seen])


def _neighbours(found: Largest) -> list[TriedValue]:
    return list(filter(None, [found.best, found.next]))


def why_no_answer(found: Largest) -> tuple[str, str]:
    """The cause and the fix, where nothing fits or the figures do not grow."""
    name, first, last = found.name, found.tried[0], found.tried[-1]
    if found.ending is Ending.NOTHING_FITS:
        cause = f"Even the smallest {name}, {first.value}, does not fit: {_figures(found, first)}."
        smaller = "--size" if name == "batch" else "--batch"
        return cause, f"Raise the limit, lower {smaller}, or use a smaller type or model."
    limits = {"memory": found.max_memory, "time": found.budget_ms}
    figures = [figure for figure, limit in limits.items() if limit]
    ends = [f"{_figures(found, x, with_limits=False)} at {x.value}" for x in (first, last)]
    verdict = "All values that were tried fit" if found.best else "No value that was tried fits"
    return (
        f"The model's {' and '.join(figures)} {'do' if len(figures) > 1 else 'does'} not grow "
        f"with {name}: {', and '.join(ends)}. {verdict}, so a binary search cannot find the "
        "largest.",
        "Search on something that makes the model larger, or compare some values with --sweep.",
    )


def _figures(found: Largest, tried: TriedValue, with_limits: bool = True) -> str:
    if tried.out_of_memory:
        return f"out of memory ({tried.out_of_memory.removesuffix('.')})"
    neighbours = _neighbours(found)

    def against(
        figure: float, limit: float, others: Sequence[float | None], show: Callable[..., str]
    ) -> str:
        digits = _digits_to_tell_apart(limit, list(filter(None, others)), show)
        shown = show(figure, digits)
        return f"{shown} of {_without_zeros(show(limit, digits))}" if with_limits else shown

    parts = []
    if found.max_memory and tried.memory_bytes is not None:
        sizes = [each.memory_bytes for each in neighbours]
        parts.append(against(tried.memory_bytes, found.max_memory, sizes, units.byte_count))
    if found.budget_ms and tried.time_ms is not None:
        times = [each.time_ms for each in neighbours]
        parts.append(against(tried.time_ms, found.budget_ms, times, units.duration))
    return ", and ".join(parts)


def _digits_to_tell_apart(limit: float, figures: Sequence[float], show: Callable[..., str]) -> int:
    for digits in range(3, _MOST_DIGITS):
        if all(x == limit or show(x, digits) != show(limit, digits) for x in figures):
            return digits
    return _MOST_DIGITS


def _without_zeros(amount: str) -> str:
    number, unit = amount.split()
    return f"{number.rstrip('0').removesuffix('.') if '.' in number else number} {unit}"


def _nearest_rejected(found: Largest) -> list[Any]:
    """Those just above the answer, where the values can be compared."""
    value = found.value
    if value is None or isinstance(value, str):
        return found.rejected[:3]
    return ([x for x in found.rejected if float(x) > value] or found.rejected)[:3]


def _dip(found: Largest) -> str | None:
    """Says where a larger value has a clearly smaller figure, unless that is far from the answer.

    A batch of 1, for one, is often compiled in a way of its own.
    """
    for before, after in reversed(list(combinations(found.tried, 2))):
        figures: list[tuple[str, Any, Any, Any, float, Callable[[Any], str]]] = [
            (
                "Memory",
                before.memory_bytes,
                after.memory_bytes,
                found.max_memory,
                _MEMORY_DIP,
                units.byte_count,
            ),
            ("Time", before.time_ms, after.time_ms, found.budget_ms, _TIME_DIP, units.duration),
        ]
        for figure, old, new, limit, part, show in figures:
            has_fallen = limit and old and new and new < (1 - part) * old
            if has_fallen and (new > limit / 2 or after is found.best):
                return (
                    f"{figure} does not always grow with {found.name}: it is {show(old)} at "
                    f"{before.value}, and {show(new)} at {after.value}"
                )
    return None
