"""What a search of `tune` found, apart from its runs. The last of those runs is saved with it."""

from dataclasses import dataclass, field, replace
from typing import Any

from jaxprof.results.quality import Quality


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
    compile_ms: float | None = None
    parts: list[str] = field(default_factory=list)  # in words, each change that it combines
    rules: list[str] = field(default_factory=list)  # the names of those that it applies
    module: str = ""  # the text of the file that --emit writes
    module_lines: str = ""  # what to paste in place of `lines`, with that file
    quality: Quality | None = None  # on the search's part of --data; the best's on the other
    file_bytes: int | None = None  # of a converted model

    @property
    def without_module(self) -> "Candidate":
        """A module is long, and so are lines that hold its rules. Only the best's are shown."""
        return replace(self, module="", lines="" if self.rules else self.lines)


@dataclass(frozen=True)
class SearchResult:
    candidates: list[Candidate]  # the fastest first, and then those that were not timed
    best: Candidate | None  # measured again; None if no change is recommended
    nearest: Candidate | None  # if nothing meets the limits
    meets_limits: bool
    original_ms: float | None  # as it was timed beside `best`, or else by itself
    original_error: float | None
    original_memory_bytes: int | None
    max_error: float | None  # None if only the agreement is limited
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
    original_compile_ms: float | None = None
    module_file: str | None = None  # where `best.module` was written: by --emit, or with the run
    is_emitted: bool = False  # --emit wrote that file
    emit_failure: str | None = None  # why --emit could not write its file
    is_from_host: bool = False  # The search ran over SSH or on Slurm.
    min_agreement: float | None = None
    original_quality: Quality | None = None
    original_file_bytes: int | None = None
    model_file: str | None = None  # where the chosen .tflite was written: by --emit, or with a run

    @property
    def quality(self) -> Quality | None:
        """Of the model to ship, which is the original if no change is recommended."""
        return self.best.quality if self.best else self.original_quality

    @property
    def inconclusive(self) -> bool:
        """Whether a change that would help may have been missed, for want of time or of a check."""
        is_cut_short = self.partial or self.suggested_time_s or self.lost_jobs
        is_untried = all(x.error is None and x.speedup is None for x in self.candidates)
        return bool(is_cut_short or self.unchecked or is_untried)
