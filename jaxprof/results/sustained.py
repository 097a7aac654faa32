"""A sustained run: the whole model, called for a long time at a rate or flat out."""

from dataclasses import dataclass, field

from jaxprof.results.timing import Timing


@dataclass(frozen=True)
class Period:
    """One point of the curves. A sensor's figure is the mean of its readings, or None."""

    start_s: float
    end_s: float
    calls: int
    median_ms: float | None = None
    max_ms: float | None = None
    missed: int | None = None
    clock_mhz: float | None = None
    temperature_c: float | None = None
    watts: float | None = None
    memory_bytes: int | None = None
    is_throttled: bool | None = None


@dataclass(frozen=True)
class Throttling:
    began_s: float  # when a reading first showed it
    causes: list[str] = field(default_factory=list)
    temperature_c: float | None = None  # at that reading
    share: float | None = None  # of the run's time
    # The calls before it began, and those while it lasted.
    before: Timing = field(default_factory=Timing)
    during: Timing = field(default_factory=Timing)
    missed_before: int | None = None
    missed_during: int | None = None


@dataclass(frozen=True)
class SlowerLayer:
    """A layer's median before the run and straight after it, where that clearly rose."""

    layer: str  # its row's label
    before_ms: float
    after_ms: float
    is_estimate: bool = False


@dataclass(frozen=True)
class Aftermath:
    """The layers, timed again straight after the run in the way that the table was."""

    model_before_ms: float | None
    model_after_ms: float | None
    slower: list[SlowerLayer]  # by the time that they lost


@dataclass(frozen=True)
class Sustained:
    rate: float | None  # in calls a second; None is flat out
    duration_s: float  # how long it ran
    calls: Timing  # from bins, so a quantile is within 0.25%. The longest call is exact.
    planned_s: float | None = None
    # With a rate: from when each input was due until its result, or for a dropped one the next.
    responses: Timing = field(default_factory=Timing)
    missed: int | None = None  # with a rate: calls that ended late, and inputs that were dropped
    dropped: int | None = None
    first_tenth: Timing = field(default_factory=Timing)
    last_tenth: Timing = field(default_factory=Timing)
    periods: list[Period] = field(default_factory=list, repr=False)
    processor: str | None = None  # CPU or GPU: whose clock and temperature the periods have
    power_source: str | None = None
    no_sensors: str | None = None  # why nothing was read, if so
    is_throttled: bool | None = None  # None if the device has no way to tell
    throttling: Throttling | None = None
    aftermath: Aftermath | None = None

    @property
    def is_cut_short(self) -> bool:
        return self.planned_s is not None and self.duration_s < self.planned_s

    @property
    def latency(self) -> Timing:
        """What a caller waits for, and so what a budget holds."""
        return self.responses if self.rate else self.calls
