"""What the agent may say while it times a model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Opened:
    load_ms: float
    first_call_ms: float
    second_call_ms: float
    memory_before: int | None
    memory_peak: int | None


@dataclass(frozen=True)
class Deviation:
    rms: float | None
    most: float | None
    finite: bool


@dataclass(frozen=True)
class Event:
    """A part of a round's results, or of the power's."""

    whole: list[float] | None = None
    probes: list[list[float]] | None = None
    slice: int | None = None
    samples: list[float] | None = None
    ran_by: str | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of a slice's outputs, by tensor
    errors: dict[str, Deviation] = field(default_factory=dict)
    against_whole: list[Deviation] = field(default_factory=list)
    is_finite: bool | None = None
    watts: float | None = None
    idle_w: float | None = None
    model_w: float | None = None
