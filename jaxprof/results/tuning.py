"""What `tune` found: each change that it tried, and the one that it recommends."""

from dataclasses import dataclass, field
from typing import Any

from jaxprof.results import rendering
from jaxprof.results.profile import Profile

FASTER, SLOWER, NO_GAIN = "faster", "slower", "no clear gain"
SMALLER = "less memory"
REJECTED, SKIPPED = "rejected", "skipped"


@dataclass(frozen=True)
class Candidate:
    """One change, against the original. None is unknown."""

    change: str  # in words
    experiment: str
    verdict: str
    reason: str | None = None  # why it was rejected or skipped
    why: str | None = None  # why the change was worth trying
    # The original's time over the candidate's, and the 95% interval of that ratio.
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    time_ms: float | None = None
    error: float | None = None  # the RMS difference of its outputs, over their RMS
    memory_bytes: int | None = None
    gains_ms: dict[str, float] = field(default_factory=dict)  # estimates by layer, largest first
    compiler_options: dict[str, Any] = field(default_factory=dict)
    keep_float: list[str] = field(default_factory=list)
    patch: str = ""  # a unified diff of the model's source
    patch_folder: str = "."  # where to apply the patch, from the working folder
    lines: str = ""  # what to put where the model is called, or a command


@dataclass(frozen=True, repr=False)
class Tuning(rendering.Renderable):
    """The result of `tune`. It prints as its table, and renders as one in a notebook."""

    original: Profile
    candidates: list[Candidate]  # the fastest first, and then those that were not timed
    best: Candidate | None  # measured afresh; None if no change is recommended
    tuned: Profile | None  # the run of `best`
    nearest: Candidate | None  # if nothing meets the limits
    meets_limits: bool
    original_ms: float | None  # as it was timed beside `best`, or else by itself
    original_error: float | None
    original_memory_bytes: int | None
    max_error: float
    max_memory_bytes: int | None
    error_is_rounding: bool  # no --max-error was given
    random: list[str]  # `weights` and `inputs`, if the errors come from random ones
    not_tried: list[str]
    partial: bool
    failure: str | None = None  # why the search is partial, unless it was interrupted
    suggested_time_s: float | None = None  # the --time to give, if the search ran out of time
    unchecked: str | None = None  # why no change could be checked against the original
    checked_batch: int | None = None  # if the original does not fit, the batch of the errors
    lost_jobs: list[str] = field(default_factory=list)  # the experiments whose Slurm jobs failed
    lost_jobs_fix: str | None = None  # what to change, if the same jobs would only fail again

    @property
    def inconclusive(self) -> bool:
        """Whether a change that would help may have been missed, for want of time or of a check."""
        is_cut_short = self.partial or self.suggested_time_s or self.lost_jobs
        is_untried = all(x.error is None and x.speedup is None for x in self.candidates)
        return bool(is_cut_short or self.unchecked or is_untried)

    def render(self, format: str = "table", *, top: int | None = None) -> str:
        """The search as `table`, `csv`, `json`, `md` or `html` text."""
        return rendering.tuning_text(self, format, top)
