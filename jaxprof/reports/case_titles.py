"""Short names for a run's cases, each with only what sets it apart from the others."""

from collections import Counter
from collections.abc import Callable, Sequence

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.results.profile import Case

_SETTINGS: list[Callable[[Case], str | None]] = [
    lambda case: case.runtime,
    lambda case: case.accelerator,
    lambda case: plural(case.devices, "device") if case.devices else None,
    lambda case: case.signature,
    lambda case: f"batch {case.batch}" if case.batch else None,
    lambda case: case.size,
    lambda case: case.quantize or case.dtype,
    lambda case: plural(case.threads, "thread") if case.threads else None,
]


def titles_of(cases: Sequence[Case]) -> list[str]:
    """A setting is named on the devices where it varies."""
    if len({case.program for case in cases}) > 1:
        return _by_program(cases)
    by_device: dict[str | None, list[Case]] = {}
    for case in cases:
        by_device.setdefault(case.device, []).append(case)
    telling = {
        device: [fact for fact in _SETTINGS if len(set(map(fact, own))) > 1]
        for device, own in by_device.items()
    }
    titles = []
    for case in cases:
        device = (case.device or "").removeprefix("ssh://") if len(by_device) > 1 else None
        titles.append(" ".join(filter(None, [device, *(f(case) for f in telling[case.device])])))
    is_clear = len(cases) == 1 or (all(titles) and len(set(titles)) == len(titles))
    return titles if is_clear else [f"{title} case {i}".strip() for i, title in enumerate(titles)]


def devices_of(case: Case) -> str:
    if case.mesh and case.is_one_of_several:
        if case.mesh.members[1:]:
            return f"{len(case.mesh.members)} of {case.devices} x {case.platform}"
        return f"{case.device}, one of {case.devices}"
    return f"{case.devices} x {case.platform}" if case.mesh else case.device or units.UNKNOWN


def program_of(case: Case) -> str:
    return case.program or "outside any program"


def _by_program(cases: Sequence[Case]) -> list[str]:
    counts = Counter(case.program for case in cases)
    return [program_of(x) + f" on {x.device}" * (counts[x.program] > 1) for x in cases]
