"""What the agent may say. Anything else is a fault: a board's words are data, and are checked."""

from dataclasses import dataclass

from jaxprof.hosts.faults import Death, FaultKind

UNREADABLE_SENSORS = (
    "The board has power sensors that this user cannot read.",
    "There, run: sudo sh -c 'chmod -R a+rX /sys/bus/i2c/drivers/ina3221*/*-*/'",
)


@dataclass(frozen=True)
class FaultReport:
    fault: FaultKind
    detail: str
    slice_index: int | None = None  # of the slice that failed
    death: Death | None = None  # if the worker process has ended


@dataclass(frozen=True)
class Platform:
    """The facts that decide which wheels fit a machine."""

    machine: str
    python: str
    glibc: str | None


@dataclass(frozen=True)
class Meter:
    """A power sensor, and how long its reading takes to follow a change."""

    source: str
    lag_s: float


@dataclass(frozen=True)
class Description:
    model: str | None
    os: str
    cpu: str | None
    cores: int | None
    power_mode: str | None
    packages: list[str]
    meter: Meter | None
    has_unreadable_sensors: bool
    no_meter: str | None = None  # why RAPL cannot be read, if RAPL was asked for
    litert: str | None = None  # the version of ai-edge-litert that is installed
    memory_total: int | None = None
    memory_free: int | None = None


@dataclass(frozen=True)
class Resources:
    """The agent's folder and its size, and what is free on the machine."""

    folder: str
    bytes: int
    free_bytes: int
    writable: bool
    memory: int | None = None
    is_busy: bool = False


@dataclass(frozen=True)
class Room:
    """By digest: the files that must be sent, and the path that each file will have."""

    missing: list[str]
    paths: dict[str, str]


@dataclass(frozen=True)
class ClockSpeed:
    governor: str | None
    khz: int | None
    most_khz: int | None


@dataclass(frozen=True)
class Condition:
    """A machine's clocks, temperature and signs of throttling at one moment."""

    clocks: list[ClockSpeed]
    temperature_c: float | None
    slowed_by: list[str] | None  # None if the board does not say
    events: dict[str, int]


@dataclass(frozen=True)
class SensorReading:
    """All of a machine's sensors, so many seconds into a sustained run."""

    at_s: float
    condition: Condition
    watts: float | None
    power_source: str | None
    memory_bytes: int | None  # of the process that runs the model


@dataclass(frozen=True)
class JaxDevices:
    devices: list[tuple[str, str]]  # the platform and the name of each
    failure: str | None


@dataclass(frozen=True)
class News:
    """From jaxprof's own code on a host: a part of a message, or the work's progress."""

    part: str | None = None
    is_last: bool = False
    stage: str | None = None
    progress: float = 0.0
