"""The kernel events of a trace, by device."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxprof.results.resources import Peaks

MARK_PREFIX = "jaxprof_call_"


@dataclass(slots=True, eq=False)
class KernelEvent:
    """A kernel, a copy or a fill that ran. Times are in picoseconds."""

    name: str
    start: int
    end: int
    launched: int  # by the host's clock, where the trace says
    hlo_op: str = ""
    module: str = ""
    program_id: int | None = None
    run_id: int | None = None  # which execution of its program; not in a GPU's xplane
    is_copy: bool = False
    framework_op: str = ""  # "scope/name:Type", from a framework that has no HLO
    in_graph: bool = False  # A CUDA graph launched the kernel.
    is_ending: bool = False  # The event only waits for a collective that began earlier to end.
    execution: tuple[int, int] | None = None  # when its whole program ran; on a TPU only
    device: str = ""


@dataclass
class Trace:
    events: dict[str, list[KernelEvent]] = field(
        default_factory=dict
    )  # by --device, in launch order
    device_names: dict[str, str] = field(default_factory=dict)
    marks: dict[int, tuple[int, int]] = field(default_factory=dict)  # jaxprof's own calls
    hlo: dict[int, bytes] = field(default_factory=dict)  # `HloProto`s by program ID
    complaints: list[str] = field(default_factory=list)  # the profiler's own errors and warnings
    planes: list[str] = field(default_factory=list)
    host: str | None = None
    started_ns: int | None = None  # since the epoch
    peaks: dict[str, Peaks] = field(default_factory=dict)  # by device, where the trace states them
    # XLA's own count of FLOPs and bytes, by program ID and instruction; on a TPU only
    costs: dict[tuple[int | None, str], tuple[int, int]] = field(default_factory=dict)


def by_device(events: Iterable[KernelEvent]) -> list[list[KernelEvent]]:
    found: dict[str, list[KernelEvent]] = {}
    for event in events:
        found.setdefault(event.device, []).append(event)
    return list(found.values())
