"""What the agent may say while it times a model."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    is_software: bool


@dataclass(frozen=True)
class GpuSupport:
    is_armv8_0: bool
    devices: list[VulkanDevice] | None  # None without Vulkan's loader


@dataclass(frozen=True)
class Adapter:
    name: str
    is_software: bool
    dtype: Literal["float16", "float32"]  # the type that the GPU really computes in


@dataclass(frozen=True)
class Fallback:
    """The GPU took only a part of the model, and left the rest to the CPU."""

    ops_on_gpu: int | None
    refusals: list[str]


@dataclass(frozen=True)
class Opened:
    """What loading the whole model and calling it twice showed."""

    load_ms: float
    first_call_ms: float
    second_call_ms: float
    memory_before: int | None
    memory_peak: int | None
    fallback: Fallback | None = None  # if the GPU did not take the whole model


@dataclass(frozen=True)
class Verdict:
    """Whether the GPU takes one slice: its reason if not, and else the slice's kernels."""

    slice: int
    refusal: str | None = None
    kernels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ProfilerReply:
    names: list[str]  # of the events, which are the same in each call
    times_us: list[list[float]]
    whole_ms: list[float]
    plain_ms: list[float]  # of the calls without the profiler, if those took turns with these


@dataclass(frozen=True)
class Deviation:
    rms: float | None
    most: float | None
    finite: bool


@dataclass(frozen=True)
class WholeModelTurn:
    """One turn of calls of the whole model."""

    samples: list[float]
    errors: list[Deviation]  # of the outputs, against JAX's
    outputs: list[str]  # some values of each, as float32 in base64
    memory_peak: int | None = None


@dataclass(frozen=True)
class RoundEvent:
    """A part of a round's results, or of the power readings."""

    whole: list[float] | None = None
    probes: list[list[float]] | None = None
    slice: int | None = None
    samples: list[float] | None = None
    ran_by: Literal["xnnpack", "builtin", "external", "gpu"] | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of a slice's outputs, by tensor
    errors: dict[str, Deviation] = field(default_factory=dict)
    against_whole: list[Deviation] = field(default_factory=list)
    is_finite: bool | None = None
    watts: float | None = None
    idle_w: float | None = None
    model_w: float | None = None
