"""A case's device: what the case takes of it, what it can give, and the state that it was in."""

from dataclasses import dataclass, field
from enum import StrEnum

# The source of a power that the user gave, and no sensor read.
ASSUMED = "assumed"
# The part of a GPU's memory that JAX takes, unless its environment says otherwise.
DEFAULT_GPU_FRACTION = 0.75


@dataclass(frozen=True)
class Power:
    """The whole device's draw."""

    source: str  # the sensor that was read
    idle_w: float | None = None
    model_w: float | None = None
    is_assumed: bool = False


@dataclass(frozen=True)
class Memory:
    """XLA's own figures for the compiled model, in bytes."""

    arguments: int
    outputs: int
    temporaries: int
    device_peak: int | None = None  # the allocator's peak, if this case raised it
    donated: int = 0  # of the arguments, which hold outputs that are not counted again
    # In a summary, which has no device of its own: the kind and number of devices compiled for.
    compiled_for: str | None = None
    devices: int = 1

    @property
    def total(self) -> int:
        return self.arguments + self.outputs + self.temporaries


class Held(StrEnum):
    """What a buffer at the memory peak holds."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer state"
    CACHES = "caches"
    INPUTS = "inputs"
    SAVED = "saved activations"
    GRADIENTS = "gradients"
    TEMPORARIES = "temporaries"
    OUTPUTS = "outputs"

    @property
    def column(self) -> str:
        return f"at_peak_{self.name.lower()}_bytes"


@dataclass(frozen=True)
class Bandwidth:
    size: int  # the bytes that the kernel moved; a small one stays in the caches
    bytes_per_s: float


@dataclass(frozen=True)
class Peaks:
    """The highest rates that small kernels reached on the device."""

    flops_per_s: dict[str, float] = field(default_factory=dict)  # by dtype
    bandwidths: list[Bandwidth] = field(default_factory=list)  # smallest first
    is_stated: bool = False  # by a TPU's trace, and not measured

    def compute(self, dtype: str | None) -> float | None:
        """A TPU states one peak, which is that of its matrix units for any type of float."""
        is_float = self.is_stated and "float" in (dtype or "float")
        return self.flops_per_s.get("bfloat16" if is_float else dtype or "")

    def shared_by(self, devices: int) -> "Peaks":
        return Peaks(
            {dtype: rate / devices for dtype, rate in self.flops_per_s.items()},
            [Bandwidth(each.size, each.bytes_per_s / devices) for each in self.bandwidths],
        )

    def bandwidth(self, size: int) -> float | None:
        """The best rate of the last kernel that moved at most `size` bytes, and of larger ones."""
        start = max((each.size for each in self.bandwidths if each.size <= size), default=0)
        rates = [each.bytes_per_s for each in self.bandwidths if each.size >= start]
        return max(rates, default=None)


@dataclass(frozen=True)
class DeviceMemory:
    """What a device had for a model, in bytes."""

    usable: int  # what was free before the run, or on an accelerator what JAX may take
    total: int | None = None


@dataclass(frozen=True)
class Chip:
    """A device that need not be at hand."""

    name: str
    source: str  # of its figures, as a sentence names it
    peaks: Peaks
    memory_bytes: int | None = None
    memory_fraction: float | None = None  # the part of a GPU's memory that JAX takes
    memory_variable: str | None = None  # the environment variable that set that part, if one did
    recorded_usable: int | None = None  # what a run found that it could use of the memory

    @property
    def usable(self) -> int | None:
        """The bytes that a JAX program can have, against which a fit is judged."""
        if self.recorded_usable or self.memory_bytes is None:
            return self.recorded_usable
        return int(self.memory_bytes * (self.memory_fraction or 1))


@dataclass(frozen=True)
class Deployment:
    """How an agent loaded a model from a file."""

    runtime: str  # with its version
    model_bytes: int | None = None
    signature: str | None = None  # only for a file that has several
    delegate: str | None = None  # the path of an external delegate
    load_ms: float | None = None
    # The process's peak once it has run the model, and what it held before loading it.
    memory_peak_bytes: int | None = None
    memory_before_bytes: int | None = None
    # The output's largest difference from JAX's on the host, as a fraction of its range.
    conversion_error: float | None = None
    measuring_ms: float | None = None  # from loading the model to the last reading
    adapter: str | None = None  # the GPU that ran the model
    adapter_is_software: bool | None = None
    shaders_ms: float | None = None  # loading the model on the GPU, and the first call's extra time
    quantization: str | None = None  # of a file that was given, in words


@dataclass(frozen=True)
class Board:
    """The machine that the agent ran on, which may be this one."""

    machine: str
    python: str
    model: str | None = None
    os: str | None = None
    cpu: str | None = None
    cores: int | None = None
    power_mode: str | None = None
    governor: str | None = None
    # For each cluster of cores: its clock after each round's work, at the lowest, and its limit.
    clocks_mhz: list[float | None] = field(default_factory=list)
    most_clocks_mhz: list[float | None] = field(default_factory=list)
    temperature_before_c: float | None = None
    temperature_after_c: float | None = None
    throttled: bool | None = None

    @property
    def is_arm(self) -> bool:
        return self.machine.startswith(("aarch", "arm"))
