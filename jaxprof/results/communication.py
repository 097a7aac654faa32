"""What a case that ran on several devices has beside its rows."""

import re
from dataclasses import dataclass, field

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = "all-reduce", "all-gather", "reduce-scatter"
ALL_TO_ALL, PERMUTE, BROADCAST = "all-to-all", "collective-permute", "collective-broadcast"


@dataclass(frozen=True)
class Span:
    """A kernel as it ran, timed from the start of the call's first."""

    row: int
    kernel: str
    start_ns: int
    duration_ns: int


@dataclass(frozen=True)
class Collective:
    """A kernel that communicates. Its times are those of all its launches in one call."""

    kind: str
    bytes: int  # of one message. For an all-gather or a reduce-scatter, of the whole array.
    devices: int | None  # in each group
    axes: list[str]  # of the mesh, along which a group lies; empty if they are unknown
    time_ms: float  # whether or not compute hides it
    wait_ms: float | None = None  # the part of `time_ms` spent waiting for the slowest device
    undone_by: str | None = None  # the kernel that reshards its result before any work needs it

    @property
    def transfer_ms(self) -> float | None:
        return None if self.wait_ms is None else max(self.time_ms - self.wait_ms, 0.0)

    def bus_bytes_per_s(self, launches: int) -> float | None:
        """The bus bandwidth as nccl-tests define it, to hold against a link's own speed."""
        if not (self.transfer_ms and self.devices):
            return None
        others = (self.devices - 1) / self.devices
        factor = {ALL_REDUCE: 2 * others, PERMUTE: 1, BROADCAST: 1}.get(self.kind, others)
        return 1000 * factor * self.bytes * launches / self.transfer_ms


@dataclass(frozen=True)
class MeshDevice:
    """One device's part in a typical call."""

    name: str
    compute_ms: float
    wait_ms: float | None = None  # in collectives, for the slowest device
    lags: bool = False  # The other devices wait for this one in nearly every call.
    timeline: list[Span] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Mesh:
    axes: dict[str, int] = field(default_factory=dict)  # empty if they are unknown
    members: list[MeshDevice] = field(default_factory=list)  # the devices that this case traced
    shares_cores: bool = False
    # The bytes of each large weight that every device holds whole.
    replicated: dict[str, int] = field(default_factory=dict)

    @property
    def shape(self) -> str:
        return format_axes(self.axes)


def format_axes(axes: dict[str, int]) -> str:
    return " x ".join(f"{name}={size}" for name, size in axes.items())


def parse_axes(text: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r"(\S+)=(\d{1,9})", text)}
