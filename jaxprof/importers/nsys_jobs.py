"""Checks that several archives of nsys-jax are the processes of one job.

An archive does not name its job, so this looks for what cannot be true of one job.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxprof.attribution.events import Trace
from jaxprof.attribution.messages import CollectiveOutline, collectives_in
from jaxprof.errors import RequestError
from jaxprof.protos import DecodeError, HloProto

_CLOCK_DRIFT = 1e-3  # Two hosts' clocks keep pace far more closely than this.
_IMPORT_APART = (
    "Import each job's archives by themselves. If these are of one job, join them with "
    "nsys-jax-combine, and import that."
)


@dataclass(frozen=True)
class _Program:
    """What is the same of a program in each process. Its ID and its kernels need not be."""

    name: str
    collectives: tuple[CollectiveOutline, ...]


@dataclass(frozen=True, eq=False)
class Process:
    archive: Path
    trace: Trace
    number: int | None  # in its job, if the archive says
    knows_gpus: bool  # whether the trace's devices have their numbers in the whole job

    @cached_property
    def calls(self) -> dict[_Program, list[tuple[int, int]]]:
        """The start and the end of each program's calls, on the process's first GPU."""
        spans: dict[tuple[int | None, str], dict[int | None, tuple[int, int]]] = {}
        for event in self.trace.events[min(self.trace.events)]:
            own = spans.setdefault((event.program_id, event.module), {})
            start, end = own.get(event.run_id, (event.start, event.end))
            own[event.run_id] = min(start, event.start), max(end, event.end)
        found: dict[_Program, list[tuple[int, int]]] = {}
        for (key, name), own in spans.items():
            program = _Program(name, _collectives(self.trace.hlo.get(key or 0, b"")))
            found[program] = sorted([*found.get(program, ()), *own.values()])
        return found

    @property
    def main(self) -> _Program:
        """The longest program that communicates, or else the longest."""
        times = {key: sum(end - start for start, end in own) for key, own in self.calls.items()}
        return max(times, key=lambda key: (bool(key.collectives), times[key]))

    @property
    def digest(self) -> Hashable:
        return hash(frozenset((x.start, x.end) for own in self.trace.events.values() for x in own))


def _collectives(hlo: bytes) -> tuple[CollectiveOutline, ...]:
    try:
        return tuple(sorted(collectives_in(HloProto.FromString(hlo).hlo_module)))
    except (DecodeError, ValueError, IndexError):  # The import warns of a damaged program.
        return ()


def check_one_job(processes: Sequence[Process]) -> Iterator[str]:
    """Raises RequestError if they are not of one job. Yields what could not be checked."""
    seen: dict[Hashable, Process] = {}
    for each in processes:
        if (twin := seen.setdefault(each.digest, each)) is not each:
            cause = f"{twin.archive} and {each.archive} hold the same profile."
            raise RequestError(cause, "Give each process's archive once.")
    for each in (each for each in processes if each.knows_gpus):
        for device in each.trace.events:
            if (owner := seen.setdefault(device, each)) is not each:
                raise _not_one_job(owner, each, f"both have the job's {device}")
    first, *others = processes
    for each in others:
        if first.main not in each.calls or each.main not in first.calls:
            if first.main.name == each.main.name:
                raise _not_one_job(first, each, f"their {first.main.name} differs")
            raise _not_one_job(first, each, f"they ran {first.main.name} and {each.main.name}")
        if not _ran_together(first, each):
            raise _not_one_job(first, each, "their steps did not run at the same times")
    if any(len(each.calls[first.main]) != len(first.calls[first.main]) for each in others):
        yield "they traced different numbers of steps"
    if all(each.knows_gpus for each in processes):
        return
    if not first.main.collectives:
        raise _not_one_job(first, others[0], "nothing in them shows that they communicated")
    traced = sum(len(each.trace.events) for each in processes)
    devices = max(each.devices for each in first.main.collectives)
    if 0 < devices < traced:
        reason = f"{first.main.name} runs on {devices} GPUs, and the archives have {traced}"
        raise _not_one_job(first, others[-1], reason)
    if not devices:
        yield "they do not say which GPUs they had"


def _ran_together(one: Process, other: Process) -> bool:
    """Calls that communicate overlap. Each archive's clock starts at a moment of its own, so this
    asks whether any one offset makes all of those calls overlap.
    """
    pairs = [
        pair
        for program, own in one.calls.items()
        if program.collectives and len(own) == len(other.calls.get(program, ()))
        for pair in zip(own, other.calls[program], strict=True)
    ]
    if not pairs:
        return True
    least = max(start - other_end for (start, _), (_, other_end) in pairs)
    most = min(end - other_start for (_, end), (other_start, _) in pairs)
    length = max(end for (_, end), _ in pairs) - min(start for (start, _), _ in pairs)
    return least <= most + _CLOCK_DRIFT * length


def _not_one_job(one: Process, other: Process, reason: str) -> RequestError:
    cause = f"{one.archive} and {other.archive} do not look like processes of one job: {reason}."
    return RequestError(cause, _IMPORT_APART)
