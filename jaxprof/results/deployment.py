"""What a case records when an agent loaded it from a file: that load, and the machine's state."""

from dataclasses import dataclass, field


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
