"""Reads the plane of one TPU core."""

import bisect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxprof.attribution.events import KernelEvent, Trace
from jaxprof.attribution.planes import Plane, integer, shared_text
from jaxprof.results.resources import Bandwidth, Peaks


class _Execution(NamedTuple):
    span: tuple[int, int]
    module: str
    program_id: int | None


def read(plane: Plane, device: str, trace: Trace) -> Iterator[KernelEvent]:
    """Yields the events, and puts the chip's name and peaks and instructions' costs in `trace`.

    `Async XLA Ops` is passed over. That line only spans, once more, each op's start and its end.
    """
    facts = plane.stats(plane.message)
    trace.device_names[device] = str(facts.get("device_type_string") or "TPU")
    if peaks := _peaks(facts):
        trace.peaks[device] = peaks
    lines = {line.name: line for line in plane.message.lines}
    if "XLA Ops" not in lines:
        return
    executions = sorted(_executions(plane, lines.get("XLA Modules")), key=lambda each: each.span)
    starts = [each.span[0] for each in executions]
    known: dict[int, tuple[str, int | None]] = {}
    for _, start, end, message in plane.events(lines["XLA Ops"]):
        if message.metadata_id not in known:
            known[message.metadata_id] = _instruction(plane, message.metadata_id, trace)
        name, program_id = known[message.metadata_id]
        at = bisect.bisect(starts, start) - 1
        # An op outside every module is from an execution that began before the trace, or outlasted
        # the trace. Such ops get the odd run IDs between those of the whole executions.
        event = KernelEvent(
            name, start, end, launched=start, hlo_op=name, program_id=program_id, run_id=2 * at + 3
        )
        if at >= 0 and start <= (around := executions[at]).span[1]:
            event.module, event.execution, event.run_id = around.module, around.span, 2 * at + 2
            event.program_id = around.program_id if program_id is None else program_id
        yield event


def _executions(plane: Plane, line: Any) -> Iterator[_Execution]:
    if not line:
        return
    for name, start, end, _ in plane.events(line):
        found = re.fullmatch(r"(.*)\((\d+)\)", name)
        module = shared_text(found[1] if found else name)
        yield _Execution((start, end), module, integer(found[2]) if found else None)


def _instruction(plane: Plane, key: int, trace: Trace) -> tuple[str, int | None]:
    """An instruction's name and its program's ID. The event is named by the whole HLO text."""
    if (entry := plane.event_metadata.get(key)) is None:
        return "", None
    stats, written = plane.stats(entry), re.match(r"%?(\S+) = ", entry.name)
    name = written[1] if written else entry.display_name or entry.name
    program_id = integer(stats.get("program_id"))
    flops, moved = integer(stats.get("flops")), integer(stats.get("bytes_accessed"))
    if flops is not None and moved is not None:
        trace.costs[program_id, name] = flops, moved
    return name, program_id


def _peaks(facts: dict[str, Any]) -> Peaks | None:
    rates = [facts.get(f"peak_{x}_per_second") for x in ("teraflops", "hbm_bw_gigabytes")]
    known = [rate for rate in rates if isinstance(rate, (int, float)) and 0 < rate < 1e9]
    if len(known) < len(rates):
        return None
    return Peaks({"bfloat16": 1e12 * known[0]}, [Bandwidth(0, 1e9 * known[1])], is_stated=True)
