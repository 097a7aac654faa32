"""The traces of a job's hosts as a run, with a case for each program on each device."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from jaxprof.attribution.events import Trace
from jaxprof.attribution.hlo import HloProgram
from jaxprof.importers.steps import find_steps
from jaxprof.importers.traced_program import DeviceProgram, cases_of
from jaxprof.protos import DecodeError, HloProto
from jaxprof.results.profile import Notice, Profile
from jaxprof.version import __version__


def run_of(traces: Sequence[Trace], source: Path, name: str, notes: Sequence[str]) -> Profile:
    """`name` is the run's name if no program has a name."""
    groups: dict[tuple[Hashable, str], list[DeviceProgram]] = {}
    programs: dict[Hashable, HloProgram] = {}
    for trace in traces:
        for identity, part in _parts_of(trace, programs):
            groups.setdefault((identity, part.device.partition(":")[0]), []).append(part)

    def importance(key: tuple[Hashable, str]) -> tuple[bool, bool, float]:
        """Beside an accelerator, what the CPU ran is the job's bookkeeping."""
        events = (event for part in groups[key] for event in part.steps.events())
        return key[1] == "cpu", key[0] is None, -sum(x.end - x.start for x in events)

    cases, names, taken = [], dict[Hashable, str](), Counter[str]()
    for identity, platform in sorted(groups, key=importance):
        parts, program = groups[identity, platform], programs.get(identity)
        if identity is not None and identity not in names:
            module = program.name if program else next(parts[0].steps.events()).module
            stem = module.removeprefix("jit_") or "program"
            taken[stem] += 1
            names[identity] = stem if taken[stem] == 1 else f"{stem}#{taken[stem]}"
        cases += [
            replace(case, program=names.get(identity), notes=[*notes, *case.notes])
            for peers in _peers(parts)
            for case in cases_of(peers, program, is_outside=identity is None and bool(programs))
        ]
    started_ns = traces[0].started_ns
    created = datetime.fromtimestamp(started_ns / 1e9, UTC) if started_ns else datetime.now(UTC)
    return Profile(
        next(iter(names.values()), name),
        cases,
        created=created.isoformat(timespec="seconds"),
        settings={"imported_from": str(source)},
        versions={"jaxprof": __version__},
    )


def _peers(parts: list[DeviceProgram]) -> list[list[DeviceProgram]]:
    """Groups the devices to average. A device that only copies would lower the others' mean."""
    copying = [part for part in parts if part.program_id is None and part.only_copies]
    others = [part for part in parts if part not in copying]
    return [others, *([part] for part in copying)] if others else [parts]


def _parts_of(
    trace: Trace, known: dict[Hashable, HloProgram]
) -> Iterator[tuple[Hashable, DeviceProgram]]:
    """Each program on each device, with an identity that holds on every host, as IDs do not."""
    ran = {event.program_id for events in trace.events.values() for event in events}
    warnings = [
        Notice("profiler-warning", f"The profiler said: {complaint}", "Events may be missing.")
        for complaint in trace.complaints[:3]
    ]
    identities: dict[int | None, Hashable] = {None: None}
    programs: dict[int, HloProgram] = {}
    alike: Counter[Hashable] = Counter()
    for key in sorted(key for key in trace.hlo if key in ran):
        try:
            program = HloProgram(HloProto.FromString(trace.hlo[key]).hlo_module)
        except (DecodeError, ValueError):
            message = f"The HLO of program {key} is damaged, so its kernels have no layers."
            warnings.append(Notice("damaged-hlo", message, "Copy the trace again."))
            continue
        outline = program.name, *((x.name, x.elements) for x in program.by_name.values())
        alike[outline] += 1
        identities[key] = hash(outline), alike[outline]
        programs[key] = known.setdefault(identities[key], program)
    for device in sorted(trace.events, key=lambda name: (len(name), name)):
        for found, steps in find_steps(trace.events[device], programs).items():
            yield identities.get(found, found), DeviceProgram(trace, device, found, steps, warnings)
