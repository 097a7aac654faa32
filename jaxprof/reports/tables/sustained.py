"""What is said of a sustained run: its tail, its throttling, its curves and its slower layers."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxprof.analysis.hot_layers import LEAST_SLOWDOWN, ended_hot
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.reports.tables.footer import tail
from jaxprof.reports.tables.time_columns import ESTIMATE_MARK
from jaxprof.results.sustained import Aftermath, Period, Sustained, Throttling
from jaxprof.results.timing import FEWEST_SAMPLES, Timing

_BLOCKS, _PLAIN_BLOCKS, _NO_READING = "▁▂▃▄▅▆▇█", "_.-~=+*#", "?"
_CURVE_WIDTH = 40
# A curve's height is at least this part of its highest value, so that noise stays flat.
_LEAST_SPAN = 0.25
_MOST_LAYERS = 10


@dataclass(frozen=True)
class Curve:
    field: str  # of a `Period`
    name: str
    format: Callable[[float], str]
    join: Callable[[Sequence[float]], float] = statistics.fmean  # several periods into one mark

    def values(self, periods: Sequence[Period]) -> list[float]:
        return [value for each in periods if (value := getattr(each, self.field)) is not None]


def curves_of(run: Sustained) -> list[Curve]:
    """All the curves that the run could have, whether or not their values are known."""
    owner = f"{run.processor} " if run.processor else ""
    curves = [
        Curve("median_ms", "Median call", units.duration, statistics.median),
        Curve("max_ms", "Longest call", units.duration, max),
        Curve("clock_mhz", f"{owner}clock", lambda mhz: f"{mhz:.0f} MHz"),
        Curve("temperature_c", "Temperature", _degrees),
        Curve("watts", "Power", units.power),
        Curve("memory_bytes", "Memory", lambda size: units.byte_count(round(size)), max),
    ]
    if run.missed:
        curves.insert(2, Curve("missed", "Missed", lambda count: f"{count:,.0f}", sum))
    return curves


def sustained_sheets(run: Sustained, case_title: str, can_draw: bool) -> list[Sheet]:
    """`can_draw` says whether text may hold block characters."""
    drawn = [x for x in (_draw(each, run, can_draw) for each in curves_of(run)) if x]
    if run.throttling and run.periods:
        marks = [any(x.is_throttled for x in part) for part in _parts(run)]
        blocks = _BLOCKS if can_draw else _PLAIN_BLOCKS
        drawn.append(("Throttled", "".join(blocks[-1 if mark else 0] for mark in marks)))
    sheet = Sheet(
        [],
        title=": ".join(filter(None, ["Sustained run", case_title])),
        header=[header(run)],
        totals=[*totals(run), *drawn],
        notes=list(notes(run)),
    )
    layers = slower_layers(run)
    return [sheet, layers] if layers else [sheet]


def header(run: Sustained) -> list[str]:
    length = _seconds(run.duration_s)
    if run.is_cut_short and run.planned_s:
        length = f"cut short after {length} of {_seconds(run.planned_s)}"
    return [f"{run.rate:g} calls a second" if run.rate else "back to back", length]


def totals(run: Sustained) -> Iterator[tuple[str, str]]:
    count = run.calls.samples or 0
    rate = units.number(count / run.duration_s) if run.duration_s else units.UNKNOWN
    yield "Calls", f"{count:,}, or {rate} a second"
    yield "Each call", f"median {units.duration(run.calls.median_ms)}, {tail(run.calls)}"
    if run.responses.max_ms:
        median = units.duration(run.responses.median_ms)
        yield "From when due", f"median {median}, {tail(run.responses)}"
    if run.missed is not None:
        yield "Missed deadlines", _missed(run, run.missed)
    if change := _change(run.first_tenth, run.last_tenth):
        yield "First to last tenth", f"median {change}"
    yield "Throttling", _throttling(run)
    if run.throttling and run.periods:
        yield "Its cost", _cost(run.throttling)


def _missed(run: Sustained, missed: int) -> str:
    if run.dropped is None:
        return f"{missed:,}"
    due = (run.calls.samples or 0) + run.dropped
    if not missed:
        return f"none of {due:,}"
    late = plural(missed - run.dropped, "late call")
    return f"{_part_of(missed, due)}: {late} and {plural(run.dropped, 'dropped input')}"


def _part_of(count: int, whole: int) -> str:
    share = count / whole if whole else 0.0
    percent = "under 0.1%" if 0 < share < 0.001 else units.percent(share)
    return f"{count:,} of {whole:,} ({percent})"


def _change(before: Timing, after: Timing) -> str | None:
    if min(before.samples or 0, after.samples or 0) < FEWEST_SAMPLES:
        return None
    return _from_to(before.median_ms, after.median_ms)


def _from_to(before_ms: float | None, after_ms: float | None) -> str | None:
    if not (before_ms and after_ms):
        return None
    percent = round(100 * (after_ms / before_ms - 1))
    return f"{units.duration(before_ms)} to {units.duration(after_ms)} ({percent:+,}%)"


def _throttling(run: Sustained) -> str:
    if not (found := run.throttling):
        return "unknown: no sensor says" if run.is_throttled is None else "none was reported"
    facts = [f"began at {_seconds(found.began_s)}" if found.began_s else "began before the run"]
    if found.temperature_c is not None:
        facts.append(f"at {_degrees(found.temperature_c)}")
    if found.causes:
        facts.append(f"by {first_few(found.causes)}")
    lasted = "" if found.share is None else f"; {units.percent(found.share, 0)} of the run"
    return ", ".join(facts) + lasted


def _cost(found: Throttling) -> str:
    if not (change := _change(found.before, found.during)):
        side = "before it" if (found.before.samples or 0) < FEWEST_SAMPLES else "while it lasted"
        return f"unknown: too few calls ran {side}"
    facts = [f"median call {change}"]
    if p99 := _from_to(found.before.p99_ms, found.during.p99_ms):
        facts.append(f"p99 {p99}")
    if found.missed_before is not None and found.missed_during is not None:
        missed = plural(found.missed_during, "deadline")
        facts.append(f"{missed} missed while it lasted, and {found.missed_before:,} before")
    return "; ".join(facts)


def notes(run: Sustained) -> Iterator[Note]:
    if run.rate:
        yield Note(
            f"An input is due every {units.duration(1000 / run.rate)}, and its result before the "
            "next. After a late call, the next takes the newest input that is due. Skipped inputs "
            "are dropped, and count as waiting for that call's result."
        )
    if run.no_sensors:
        yield Note(f"The sensors are unknown: {run.no_sensors}.")
    elif unknown := [x.name for x in curves_of(run) if not x.values(run.periods)]:
        yield Note(f"Unknown, since no sensor could be read: {', '.join(unknown)}.")
    if run.power_source:
        yield Note(f"Power is from {run.power_source}.")
    if any(each.memory_bytes for each in run.periods):
        of_gpu = "all that is in use on the GPU, with what JAX has reserved"
        yield Note(f"Memory is {of_gpu if run.processor == 'GPU' else 'that of the process'}.")
    if run.periods and not run.aftermath:
        why = (
            ""
            if run.is_cut_short
            else f" That needs {FEWEST_SAMPLES} samples of each, before and after."
        )
        yield Note(f"Which layers are slower after the run is unknown.{why}")
    elif run.aftermath and not run.aftermath.slower:
        change = _model_change(run.aftermath)
        model = f" The whole model went from {change}." if change else ""
        yield Note(
            f"Straight after the run, no layer was clearly over {LEAST_SLOWDOWN:.0%} slower than "
            f"before it.{model}"
        )


def slower_layers(run: Sustained) -> Sheet | None:
    if not (run.aftermath and run.aftermath.slower):
        return None
    shown = run.aftermath.slower[:_MOST_LAYERS]
    marks = [ESTIMATE_MARK if each.is_estimate else "" for each in shown]
    columns = [
        Column("Before", [units.duration(x.before_ms) for x in shown], marks=marks),
        Column("After", [units.duration(x.after_ms) for x in shown], marks=marks),
        Column("Change", [f"{x.after_ms / x.before_ms - 1:+,.0%}" for x in shown]),
    ]
    return Sheet(
        [
            Column("Layer", [each.layer for each in shown], wraps=True, is_key=True),
            *(replace(column, numeric=True) for column in columns),
        ],
        lead=["Layers that are slower when hot:" if ended_hot(run) else "Slower after the run:"],
        totals=[("Whole model", x) for x in [_model_change(run.aftermath)] if x],
        notes=list(map(Note, _layer_notes(run, len(run.aftermath.slower) - len(shown), marks))),
    )


def _model_change(found: Aftermath) -> str | None:
    return _from_to(found.model_before_ms, found.model_after_ms)


def _layer_notes(run: Sustained, hidden: int, marks: Sequence[str]) -> Iterator[str]:
    if hidden:
        yield f"{plural(hidden, 'more layer')} lost less time. --format json has all."
    if any(marks):
        yield f"{ESTIMATE_MARK} An estimate: a share of a kernel, or of an untraced time."
    if not ended_hot(run):
        yield "No sensor shows that the device ended hot, so other work on it may be the cause."


def _parts(run: Sustained) -> list[Sequence[Period]]:
    """The periods under each mark of a curve. Marks stand for equal times."""
    width = min(len(run.periods), _CURVE_WIDTH)
    parts: list[list[Period]] = [[] for _ in range(width)]
    for period in run.periods:
        middle = (period.start_s + period.end_s) / 2 / (run.duration_s or math.inf)
        parts[min(int(width * middle), width - 1)].append(period)
    # One long call can span several marks.
    ends = [run.duration_s * (at + 0.5) / width for at in range(width)]
    return [
        part or [next((x for x in run.periods if x.end_s >= end_s), run.periods[-1])]
        for part, end_s in zip(parts, ends, strict=True)
    ]


def _draw(curve: Curve, run: Sustained, can_draw: bool) -> tuple[str, str] | None:
    marks = [curve.join(x) if (x := curve.values(part)) else None for part in _parts(run)]
    if not (known := [mark for mark in marks if mark is not None]):
        return None
    low, high, blocks = min(known), max(known), _BLOCKS if can_draw else _PLAIN_BLOCKS
    span = max(high - low, _LEAST_SPAN * abs(high)) or 1
    line = "".join(
        _NO_READING if mark is None else blocks[round((len(blocks) - 1) * (mark - low) / span)]
        for mark in marks
    )
    return curve.name, f"{line}  {' to '.join(dict.fromkeys(map(curve.format, (low, high))))}"


def _degrees(celsius: float) -> str:
    return f"{celsius:.1f} °C"


def _seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g} s" if seconds < 1 else f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = (*divmod(minutes, 60), rest)
    return " ".join(f"{n} {unit}" for n, unit in zip(parts, ("h", "min", "s"), strict=True) if n)
