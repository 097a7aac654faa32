"""A program from JAX's persistent cache runs under its old ID, and its HLO is under a new one."""

from collections import defaultdict
from contextlib import suppress

from jaxprof.attribution.events import Trace
from jaxprof.protos import DecodeError, HloProto


def mend_program_ids(trace: Trace) -> None:
    """Gives events the ID of the one HLO that has their module's name. With several, of none."""
    names: dict[int | None, str] = {}
    for key, hlo in trace.hlo.items():
        with suppress(DecodeError):  # It is reported if it ran.
            names[key] = HloProto.FromString(hlo).hlo_module.name
    keys: dict[str, list[int | None]] = defaultdict(list)
    for known, name in names.items():
        keys[name].append(known)

    events = trace.events.values()
    ran = {(event.program_id, event.module) for own in events for event in own}
    stale = sorted(
        (key, name)
        for key, name in ran
        if key is not None and name in keys and names.get(key) != name
    )
    mended: dict[tuple[int | None, str], int | None] = {}
    for number, (key, name) in enumerate(stale, start=1):
        is_only_one = len(keys[name]) == 1 == sum(name == other for _, other in ran)
        mended[key, name] = keys[name][0] if is_only_one else -number
    for event in (event for own in events if mended for event in own):
        event.program_id = mended.get((event.program_id, event.module), event.program_id)
