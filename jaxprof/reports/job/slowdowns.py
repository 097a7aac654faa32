"""What is said of steps that slowed down, and of memory that keeps growing."""

from collections.abc import Iterator

from jaxprof.reports import units
from jaxprof.reports.job.compile_origins import shorten_code
from jaxprof.reports.sheet import Column, Note, Sheet
from jaxprof.results.job import (
    Cause,
    GrowingArrays,
    JobPart,
    MemoryGrowth,
    Rise,
    Slowdown,
    shown_part,
)
from jaxprof.results.profile import Profile

_MOST_SLOWDOWNS = 3
_ALL_ARRAYS = 0.5  # Arrays explain a growth if they are this share of it.


def slowed_part(profile: Profile) -> JobPart:
    """The others wait for a process whose own code slowed, so that one has the cause."""
    blamed = (part for part in profile.job if any(x.is_on_host for x in part.slowdowns))
    return next(blamed, shown_part(profile.job))


def trend_findings(profile: Profile) -> Iterator[str]:
    def of(part: JobPart, text: str) -> str:
        return f"Process {part.process}: {text}" if part.processes > 1 else text

    part = slowed_part(profile)
    for each in _largest(part.slowdowns):
        yield of(part, describe_slowdown(each))
    growths = [(each, part) for part in profile.job for each in part.memory_growth]
    for is_on_device in (True, False):
        if own := [pair for pair in growths if pair[0].is_on_device == is_on_device]:
            growth, part = max(own, key=lambda pair: pair[0].bytes_per_step)
            yield of(part, describe_growth(growth))


def _largest(slowdowns: list[Slowdown]) -> list[Slowdown]:
    ranked = sorted(slowdowns, key=lambda x: (x.cause.is_machine, x.has_ended, -x.ratio))
    return sorted(ranked[:_MOST_SLOWDOWNS], key=lambda each: each.since_step)


def describe_slowdown(found: Slowdown) -> str:
    if found.ratio < 2:
        size = f"{units.percent(found.ratio - 1, 0)} longer"
    else:
        size = f"{found.ratio:.1f} times as long"
    since, last = f"step {found.since_step:,}", f"step {found.last_step:,}"
    if found.has_ended:
        what = f"From {since} to about {last}, steps took {size}"
    elif found.is_gradual:
        what = f"Steps have slowed steadily since about {since}, and by {last} take {size}"
    else:
        what = f"Since {since}, steps take {size}"
    sentences = [f"{what}: {_from_to(found.before_ms, found.after_ms)}.", _describe_cause(found)]
    if found.recompiled_at and not found.cause.is_machine:
        sentences.append(f"The step was compiled again in step {found.recompiled_at:,}.")
    return " ".join(sentences)


def _from_to(before_ms: float, after_ms: float) -> str:
    return f"{units.duration(before_ms)} → {units.duration(after_ms)}"


def _describe_cause(found: Slowdown) -> str:
    if found.cause is Cause.LESS_CPU:
        old, new = (units.percent(x, 0) for x in (found.waiting_before, found.waiting_after))
        return (
            f"The cause is the machine: the job waits for a core {new} of the time, against {old} "
            "before."
        )
    if found.cause is Cause.SLOWER_CPU:
        return "The likely cause is the machine: a fixed CPU workload also takes longer."
    if found.cause is Cause.ALL_ALIKE:
        return "The likely cause is the machine, since every part of the step slowed equally."
    if found.cause is Cause.LAYERS and found.layers and found.parts:
        top = found.layers[0]
        return (
            f"The layer {top.name} of {found.parts[0].name} grew most: "
            f"{_from_to(top.before_ms, top.after_ms)} a call."
        )
    if found.cause is Cause.UNKNOWN or not found.parts:
        return "No single part of the step accounts for that."
    top = found.parts[0]
    times = f"about {_from_to(top.before_ms, top.after_ms)} a step"
    if not top.is_on_device:
        return f"The extra time is in {_name_of(top)}: {times}."
    if found.recompiled_at or not top.before_ms:
        return f"The extra time is in {top.name}: {times}."
    return (
        f"The extra time is in {top.name}: {times}. Whether a layer or the machine slowed is "
        "unknown."
    )


def _name_of(part: Rise) -> str:
    if not (place := part.place):
        return part.name
    if not part.name.endswith(f":{place.function}"):  # a row such as that of transfers
        return f"{part.name} at {place.short}"
    return place.short if place.function == "<module>" else f"{place.function} ({place.short})"


def describe_growth(growth: MemoryGrowth) -> str:
    whose = "The device's memory" if growth.is_on_device else "The host's memory"
    sizes = f"{units.byte_count(growth.before_bytes)} → {units.byte_count(growth.after_bytes)}"
    text = (
        f"{whose} has grown by {_size(growth.bytes_per_step)} a step since about step "
        f"{growth.since_step:,}: {sizes} by step {growth.last_step:,}."
    )
    if growth.arrays is None:
        return f"{text} What holds it is unknown."
    sentences = [text, *map(_describe_arrays, growth.arrays)]
    if sum(each.bytes_per_step for each in growth.arrays) >= _ALL_ARRAYS * growth.bytes_per_step:
        sentences.append("Keep only what you need of them, such as a sum or a float.")
    elif growth.is_on_device:
        sentences.append("Most of it is not held by live arrays, so the source line is unknown.")
    else:
        sentences.append(
            "Most of it is not held by JAX arrays, so the source line is unknown; tracemalloc or "
            "Memray can find it."
        )
    return " ".join(sentences)


def _describe_arrays(arrays: GrowingArrays) -> str:
    where = f"at {arrays.place.short}" if arrays.place else "at an unknown line"
    return f"Arrays created {where} are never freed: {_size(arrays.bytes_per_step)} a step."


def _size(size: float) -> str:
    return units.byte_count(round(size))


def slowdown_sheet(profile: Profile) -> Sheet | None:
    """What grew in each slowdown that is the job's own."""
    rows: list[tuple[str, str, Rise]] = []
    for each in _largest(slowed_part(profile).slowdowns):
        since = f"{each.since_step:,}"
        for at, part in enumerate(each.parts):
            rows.append((since, _name_of(part), part))
            if at == 0:
                rows += [(since, f"{part.name}: {layer.name}", layer) for layer in each.layers]
    if not rows:
        return None
    rises = [rise for *_, rise in rows]
    columns = [
        Column("Since step", [since for since, *_ in rows], numeric=True),
        Column("What slowed", [name for _, name, _ in rows], wraps=True, is_key=True),
        Column("Before", [units.duration(x.before_ms) for x in rises], numeric=True),
        Column("After", [units.duration(x.after_ms) for x in rises], numeric=True),
        Column("Change", [units.signed_duration(x.rise_ms) for x in rises], numeric=True),
    ]
    if any(each.place for each in rises):
        codes = [shorten_code(x.place.text) if x.place else "-" for x in rises]
        columns.insert(2, Column("Code", codes, hide_rank=1, wraps=True))
    note = "Before and After are sampled estimates for one step."
    if any(each.layers for each in slowed_part(profile).slowdowns):
        note += " For a layer, they are for one call, from traces before and during the slowdown."
    return Sheet(columns, notes=[Note(note)])
