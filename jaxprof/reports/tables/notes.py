"""The notes below the table of a case, on how to read it."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from jaxprof.analysis.kernel_kinds import transposed_share
from jaxprof.analysis.shown_cases import traced_ms
from jaxprof.analysis.trust import ROUGH
from jaxprof.analysis.views import PATTERN, View, cannot_sort, rows_in
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.case_titles import program_of
from jaxprof.reports.sheet import Note
from jaxprof.reports.tables import bound_facts, communication, memory_facts, resource_facts
from jaxprof.reports.tables.time_columns import (
    ESTIMATE_MARK,
    FLOOR_MARK,
    NOISY_MARK,
    alone_mark,
    in_model_mark,
)
from jaxprof.results.method import Clock
from jaxprof.results.profile import (
    BACKWARD,
    IDLE_ROW,
    LAYOUT_ROW,
    UNUSED_ROW,
    Case,
    Excerpt,
    Profile,
    Row,
    Tracing,
)

_LONG_TABLE = 50
_RUNNERS = {
    "xnnpack": "XNNPACK",
    "builtin": "TFLite's own kernels",
    "external": "the delegate",
    "gpu": "the GPU",
}
# A run saves each note as plain text. The note's hint is a last sentence that names an option.
_SAVED_HINT = re.compile(r"(?P<text>.*\.) (?P<hint>[^.]*--(?:columns|format)\b[^.]*\.)")


def shown_of(shown: int, available: int) -> Iterator[Note]:
    if shown < available:
        yield Note(f"Showing {shown} of {available} rows.")


def not_sorted(case: Case, view: View) -> str:
    if view.sort == "memory":
        return memory_facts.not_sorted(case)
    return (
        "The rows are not sorted by their share of the peak: that needs each layer's time, FLOPs "
        "and bytes, and the device's peak rates."
    )


def about_the_view(case: Case, view: View, count: int, shows_count: bool = True) -> Iterator[Note]:
    """`count` is the number of rows that the view has."""
    if cannot_sort(case, view):
        yield Note(not_sorted(case, view))
    if view.filters:
        wanted = " or ".join(f"'{text}'" for text in view.filters)
        yield Note(
            f"These are the layers that match {wanted}. Shares and totals are of the whole model."
            if count
            else f"No layer's name or kind matches {wanted}."
        )
    if view.group:
        if shows_count:
            yield Note("Count is the number of layers that a row adds up.", is_legend=True)
    elif count > _LONG_TABLE and not view.top:
        short = len(rows_in(case, replace(view, group=PATTERN)))
        if 2 * short <= count:
            hint = f"--group pattern adds up the repeated blocks, which leaves {short} rows."
            yield Note("", hint=hint)


def about_the_run(profile: Profile) -> list[Note]:
    failures = profile.plan.failures() if profile.plan else []
    notes = [Note(f"Failed, and so left out: {title}, as {why}.") for title, why in failures]
    if profile.credit:
        notes.append(Note(profile.credit))
    return notes


def without_tables(cases: Sequence[Case]) -> Note:
    times: Counter[str] = Counter()
    for case in cases:
        times.update({program_of(case): traced_ms(case)})
    names = [f"{name} ({units.duration(ms, 2)})" for name, ms in times.most_common()]
    choice = shlex.quote(f"latest@program={cases[0].program or 'none'}")
    return Note(
        f"These programs took less time, and have no table here: {first_few(names)}.",
        hint=f"The CSV has them all, and `jaxprof show {choice}` shows one.",
    )


def notes_on(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[Note]:
    """`names` are the columns shown."""
    yield from map(_saved_note, case.notes)
    if "time" in names or "alone" in names:
        yield from _time_notes(case, rows, names)
    if not {"min", "mean", "p50", "p90", "p99", "max"}.isdisjoint(names) and case.tracing:
        has_alone = any(row.alone_ms is not None for row in case.rows)
        yield Note(f"Min to Max are of the times {'alone' if has_alone else 'in the model'}.")
    if case.method.per_kernel:
        yield from _kernel_notes(case, rows)
    if "own_error" in names:
        yield Note(
            "Own error is that of the model's output when only this layer is quantised.",
            is_legend=True,
        )
    yield from communication.notes(case, rows, names)
    yield from bound_facts.notes(case)
    yield from memory_facts.notes(case, names)
    yield from resource_facts.notes(case, rows, names)
    if never := [row.label for row in case.rows if row.is_layer and row.calls == 0]:
        yield Note(f"With these inputs, {first_few(never)} never ran.")
    if case.runtime is None and any(row.calls is None for row in case.rows):
        yield Note(
            "The number of calls in a while loop or a cond depends on the data. `layers` counts "
            "them."
        )
    if any(row.layer == UNUSED_ROW for row in rows):
        yield Note(f"{UNUSED_ROW} holds the parameters that the output does not depend on.")


def _saved_note(text: str) -> Note:
    parts = _SAVED_HINT.fullmatch(text)
    return Note(parts["text"], hint=parts["hint"]) if parts else Note(text)


def _time_notes(case: Case, rows: Sequence[Row], names: Collection[str]) -> Iterator[Note]:
    if transposing := [row.label for row in rows if transposed_share(row)]:
        yield Note(
            f"Most of the time of {first_few(transposing)} goes to transposes, not to arithmetic.",
            topic="transposes",
            hint="--kernels lists them.",
        )
    if "time" in names and any(row.fused_into for row in rows):
        yield Note(
            "→ Fused: one kernel does several layers' work, and the row named holds its time.",
            is_legend=True,
        )
    marks = {alone_mark(row) for row in rows if "alone" in names or not case.tracing}
    marks |= {in_model_mark(row) for row in rows if "time" in names}
    if ESTIMATE_MARK in marks:
        yield from _estimate_notes(case)
    if FLOOR_MARK in marks and not case.dispatch_floor.median_ms:
        yield Note(
            f"{FLOOR_MARK} Too short to distinguish from the cost of an empty call.", topic="floor"
        )
    elif FLOOR_MARK in marks:
        floor = units.duration(case.dispatch_floor.median_ms, 2)
        yield Note(
            f"{FLOOR_MARK} Rough: it is less than the {floor} of an empty call, which was "
            "subtracted."
            if case.method.floor_is_subtracted
            else f"{FLOOR_MARK} Mostly dispatch overhead: an empty call takes {floor}.",
            topic="floor",
        )
    if NOISY_MARK in marks:
        yield Note(
            f"{NOISY_MARK} Uncertain by {ROUGH:.0%} or more, with 95% confidence.",
            is_legend=True,
        )
    if case.tracing and "time" in names:
        yield from _in_model_notes(case, case.tracing)
    if case.method.clock == Clock.DEVICE:
        yield Note("Alone is the time that the device was busy, without the launch and the wait.")
    is_repeated = any((row.calls or 1) > 1 and row.alone_ms is not None for row in case.rows)
    if is_repeated and case.method.loops_are_scaled:
        yield Note(
            "In a loop, the Alone time is an estimate: one call's time, times the number of calls."
        )


def _estimate_notes(case: Case) -> Iterator[Note]:
    def note(topic: str, reason: str, hint: str = "") -> Note:
        return Note(f"{ESTIMATE_MARK} An estimate: {reason}", topic=topic, hint=hint)

    kernels = [kernel for row in case.rows for kernel in row.kernels]
    shared = [kernel for kernel in kernels if kernel.is_shared_work]
    slowdown = case.tracing.slowdown if case.tracing else None
    excerpt = case.tracing.excerpt if case.tracing else None
    if excerpt:
        yield note("excerpt", _describe_excerpt(excerpt))
    if any(kernel.fenced_ms for kernel in shared):
        yield note(
            "fenced",
            "several heavy layers are fused into one kernel, whose time is split in proportion to "
            "their unfused times.",
            hint="--kernels shows the kernel's measured time.",
        )
    if any(not kernel.fenced_ms for kernel in shared):
        yield note(
            "flops", "several heavy layers are fused into one kernel, whose time is split by FLOPs."
        )
    if slowdown and case.is_on_gpu:
        yield note(
            "gaps",
            "tracing slows launches, so the gaps are worked out from the timing of untraced calls.",
        )
    elif slowdown:
        yield note(
            "slowed",
            f"tracing made its kernels {slowdown:.1f} times as slow, so their time was measured "
            "untraced, and split among them.",
        )
    if not (excerpt or shared or slowdown or any(kernel.shares for kernel in kernels)):
        yield note("share", "it is a share of a measured time.")


def _describe_excerpt(excerpt: Excerpt) -> str:
    share = f"{100 * excerpt.share:.2g}%"
    if not 1e-5 < excerpt.share < 0.995:
        share = "all" if excerpt.share > 0.5 else "under 0.001%"
    if not excerpt.windows:
        return (
            f"the model ran with its long loops cut short, to {share} of its kernels, and each "
            "kernel counts as often as a whole call runs it."
        )
    text = (
        f"{plural(excerpt.windows, 'short window')} inside the call traced {share} of its kernels"
    )
    if excerpt.stopped_after_ms:
        return f"{text}. Tracing slows short kernels, so use the rows only as proportions."
    return f"{text}, which were scaled to the whole call."


def _label_with_time(label: str, time_ms: float) -> str:
    """Gives `conv (1.0 ms)`, or with one pair of brackets, `conv (backward, 1.0 ms)`."""
    text = f"{label} ({units.duration(time_ms, 2)})"
    return text.replace(f"({BACKWARD}) (", f"({BACKWARD}, ")


def _in_model_notes(case: Case, tracing: Tracing) -> Iterator[Note]:
    served: Counter[str] = Counter()
    for kernel in (k for row in case.rows if row.layer == LAYOUT_ROW for k in row.kernels):
        if kernel.serves:
            served.update({kernel.serves: kernel.time_ms})
    if served:
        largest = [_label_with_time(label, ms) for label, ms in served.most_common()]
        yield Note(
            f"{LAYOUT_ROW} has copies made for {first_few(largest)}.",
            hint="--kernels lists them.",
            topic="copies",
        )
    unknown = [
        row.label
        for row in case.rows
        if row.is_layer and row.in_model_ms is None and not row.fused_into
    ]
    if unknown and tracing.excerpt and tracing.excerpt.windows:
        yield Note(
            f"No kernel in a window carries the name of {first_few(unknown)}: that work ran "
            "outside the windows, or the compiler removed or merged it.",
            topic="no kernel",
        )
    elif unknown and tracing.is_complete:
        yield Note(
            f"No kernel carries the name of {first_few(unknown)}: the compiler removed that work, "
            "or merged it into another row's.",
            topic="no kernel",
        )
    if tracing.changed_settings:
        settings = ", ".join(
            f'{name}="{value}"' for name, value in tracing.changed_settings.items()
        )
        yield Note(f"Traced with {settings}; the whole model ran with JAX's own settings.")
    if case.is_on_gpu and any(r.layer == IDLE_ROW and not r.in_model_estimated for r in case.rows):
        yield Note(f"Tracing slows each launch, so {IDLE_ROW} is an upper bound.")


def _kernel_notes(case: Case, rows: Sequence[Row]) -> Iterator[Note]:
    if any(row.weight_dtype not in (None, row.compute_dtype) for row in rows):
        yield Note(
            "A type such as f32/int8 is that of the outputs, and then that of the weights.",
            is_legend=True,
        )
    floats = [row for row in case.rows if row.is_layer and row.compute_dtype == "float32"]
    floats = sorted((row for row in floats if row.own_ms), key=lambda row: -(row.own_ms or 0))
    if case.quantize == "int8" and floats:
        yield Note(f"These stayed float: {first_few([row.layer for row in floats])}.")
    if any(row.layer == LAYOUT_ROW for row in rows):
        yield Note(f"{LAYOUT_ROW} holds the conversions and copies that belong to no layer.")
    if constant := [row.layer for row in rows if row.own_ms == 0 and not row.kernels]:
        yield Note(f"Computed once, while converting: {first_few(constant)}.")
    runners = {row.ran_by for row in case.rows if row.ran_by}
    if len(runners) == 1:
        (ran_by,) = runners
        names = [_RUNNERS.get(name, name) for name in ran_by.split("+")]
        yield Note(f"Every op was run by {' or '.join(names)}.")
