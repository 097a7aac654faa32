"""What stands below a table about memory."""

from collections.abc import Collection, Iterator

from jaxprof.analysis import usage
from jaxprof.reports import units
from jaxprof.reports.sheet import Note
from jaxprof.reports.tables.columns import PEAK_MARK, peak_row
from jaxprof.results.profile import Case
from jaxprof.results.resources import Memory

_MOST_HOLDERS = 3
# Live is said to mislead once it is this many times XLA's figure, or as far below it.
_FAR_APART = 1.25


def totals(case: Case, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """`names` are the columns shown."""
    if memory := case.memory:
        parts = [memory.total, memory.arguments, memory.temporaries, memory.outputs]
        whole, given, temporary, returned = map(units.byte_count, parts)
        donated = f" ({units.byte_count(memory.donated)} donated)" if memory.donated else ""
        shares = f"{given} given{donated}, {temporary} temporary, {returned} returned"
        yield "Memory", f"{whole} {provenance(case, memory)}: {shares}"
        if memory.device_peak:
            yield "Device peak", f"{units.byte_count(memory.device_peak)}, by its allocator"
    if "at_peak" in names or case.out_of_memory:
        yield from at_peak(case)
    if "live" in names and (row := peak_row(case, case.rows)):
        yield "Most alive", f"{units.byte_count(row.live_bytes)}, during {row.label}"
    if "saved" in names and case.has_backward:
        saved = sum(row.saved_bytes or 0 for row in case.rows)
        yield "Saved", f"{units.byte_count(saved)} for the backward pass"


def provenance(case: Case, memory: Memory) -> str:
    """Which devices a memory figure is for, and what worked the figure out."""
    where = "on each device, " if case.mesh or memory.devices > 1 else ""
    if memory.compiled_for:
        return f"{where}compiled for {memory.compiled_for}"
    return f"{where}by {case.method.runtime_name}"


def at_peak(case: Case) -> Iterator[tuple[str, str]]:
    if not (kinds := usage.peak_bytes_by_kind(case)):
        return
    parts = [f"{units.byte_count(size)} {kind}" for kind, size in kinds.items()]
    gaps = case.memory.total - sum(kinds.values()) if case.memory else 0
    if case.memory and gaps > case.memory.total / 100:
        parts.append(f"{units.byte_count(gaps)} in gaps between buffers")
    yield "At the peak", ", ".join(parts)
    largest = usage.rows_at_peak(case)[:_MOST_HOLDERS]
    yield (
        "Most held by",
        ", ".join(f"{x.label} {units.byte_count(x.at_peak_bytes)}" for x in largest),
    )


def not_sorted(case: Case) -> str:
    return f"The rows are not sorted by memory: {_why_no_peak(case)}"


def _why_no_peak(case: Case) -> str:
    if case.runtime is None and not case.memory and not case.method.per_kernel:
        return (
            "this summary has no compiled model. `jaxprof summary --sort memory` and Python's "
            "`memory=True` compile it, if XLA can do so on this machine."
        )
    return (
        "this case has no record of XLA's buffers. `layers` and `summary` make one for a JAX model "
        "on a CPU, GPU or TPU."
    )


def notes(case: Case, names: Collection[str]) -> Iterator[Note]:
    if usage.has_memory_peak(case):
        if "at_peak" in names:
            yield Note(
                "At peak is the memory that the layer's buffers take when the compiled model's "
                "memory use is highest.",
                is_legend=True,
            )
    elif "at_peak" in names or ("live" in names and case.memory):  # The group leaves it out.
        yield Note(f"At peak is unknown: {_why_no_peak(case)}")
    if "live" not in names:
        return
    yield Note(
        "Live is an estimate of all the memory in use during the layer, if layers run one by one. "
        f"{PEAK_MARK} marks the highest.",
        is_legend=True,
    )
    row, memory = peak_row(case, case.rows), case.memory
    if row and row.live_bytes and memory and memory.devices == 1:
        sizes = row.live_bytes, memory.total
        if max(sizes) > _FAR_APART * min(sizes):
            live, compiled = map(units.byte_count, sizes)
            yield Note(
                f"Live reaches {live}, but the compiled model needs {compiled}, since XLA fuses "
                "and reorders layers. Judge a saving by Memory and At peak."
            )
