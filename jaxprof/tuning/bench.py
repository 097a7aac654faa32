"""What a back end must do for `tune`. All that goes in and out of a bench can be pickled."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jaxprof.results.profile import Case
from jaxprof.results.quality import Quality
from jaxprof.runner.new_run import ModelFacts
from jaxprof.tuning.change import Change
from jaxprof.tuning.comparability import Comparability

_MOST_PAIRS = 60
# After this many pairs that all show it to be this much slower, more would change nothing.
_FEWEST_PAIRS, _HOPELESS = 3, 1.2
# A CPU's speed drifts within a second, so turns are short.
TURN_S = 0.03


class Rejected(Exception):
    """A candidate failed. The message is a clause that says how."""


class Unavailable(Rejected):
    """The device or this version of its runtime lacks what a candidate needs."""


def failure_clause(cause: str) -> str:
    """The message of a `Rejected`, from the first line of an error."""
    return f"it failed: {cause:.300}".rstrip(".")


@dataclass(frozen=True)
class Effort:
    pairs: int  # of turns, at least
    seconds: float  # it goes on for this long
    wants_layers: bool = True
    rival: Change | None = None  # another change to time it against, if the bench can
    is_final: bool = False  # Then it is judged on the examples that were held out.


@dataclass(frozen=True)
class Trial:
    """What is known of a change. None is unknown."""

    memory_bytes: int | None = None
    error: float | None = None
    pairs_ms: Sequence[tuple[float, float]] = ()  # the original's time and its own, in each pair
    shares: Mapping[str, float] = field(default_factory=dict)  # of its time, by row
    own_errors: Mapping[str, float] = field(default_factory=dict)  # by layer, if it is quantised
    rival_pairs_ms: Sequence[tuple[float, float]] = ()  # the rival's time and its own
    compile_ms: float | None = None
    quality: Quality | None = None  # on a part of --data
    held_out_examples: int = 0  # of --data
    file: str | None = None  # the path of a converted model
    file_bytes: int | None = None


class Advice(NamedTuple):
    lines: str  # to paste, or to run in a shell
    patch: str = ""
    patch_folder: str = "."
    module: str = ""  # the text of the file for --emit
    module_lines: str = ""  # to paste, for the user of that file


class Outline(Protocol):
    """What a back end's experiments need to know of the model."""

    @property
    def rounding(self) -> float:
        """The largest error that is allowed without --max-error."""

    @property
    def original(self) -> Trial: ...

    @property
    def random(self) -> list[str]:
        """Which of `weights` and `inputs` are random."""

    @property
    def comparability(self) -> Comparability: ...

    @property
    def checked_batch(self) -> int | None:
        """The smaller batch at which errors are measured, if the original does not fit."""

    def advice(self, change: Change) -> Advice: ...


class Bench(Protocol):
    """Holds one case's model. For a change that fails, its methods raise `Rejected`."""

    def profile(self, change: Change) -> tuple[Case, ModelFacts]:
        """Measures as `layers` does. A case that is too large comes back as out of memory."""

    def prepare(self, can_run: bool) -> Outline:
        """Gets the original ready to be timed, unless it is too large."""

    def assess(self, change: Change) -> Trial:
        """All that compiling or converting shows."""

    def trial(self, change: Change, effort: Effort) -> Trial: ...

    def close(self) -> None: ...


Turn = Callable[[], Sequence[float]]


def in_alternation(original: Turn, changed: Turn, effort: Effort) -> list[tuple[float, float]]:
    """Times pairs of turns. Each side goes first in every other pair,
    so that a steady drift favours neither.
    """
    pairs: list[tuple[float, float]] = []
    end = time.perf_counter() + effort.seconds
    while len(pairs) < effort.pairs or (time.perf_counter() < end and len(pairs) < _MOST_PAIRS):
        if len(pairs) % 2 == 0:
            before = statistics.median(original())
            after = statistics.median(changed())
        else:
            after = statistics.median(changed())
            before = statistics.median(original())
        pairs.append((before, after))
        if len(pairs) >= _FEWEST_PAIRS and all(new > _HOPELESS * old for old, new in pairs):
            break
    return pairs


def shares_of(case: Case) -> dict[str, float]:
    whole_ms = case.rows_ms
    return {row.label: (case.time_of(row) or 0) / whole_ms for row in case.rows if whole_ms}
