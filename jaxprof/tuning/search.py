"""What an experiment works with: it tries changes within the time, and keeps what each gave."""

import bisect
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, Protocol, TypeVar, cast

from jaxprof.backends.protocol import Progress
from jaxprof.errors import RequestError, plural
from jaxprof.reports import units
from jaxprof.results import stats, tuning
from jaxprof.results.profile import Case
from jaxprof.results.quality import examples_to_support
from jaxprof.results.search import Candidate
from jaxprof.tuning.bench import Bench, Effort, Outline, Rejected, Trial, Unavailable, shares_of
from jaxprof.tuning.change import Change
from jaxprof.tuning.options import Limits
from jaxprof.workers.worker import Worker, WorkerLost, WorkerOverdue

# An interval is widened by this, since two compiles of one program can differ by as much.
MARGIN = 0.02
_SCREENING = Effort(pairs=6, seconds=1.5)
# By default the search gets this long, or so many times as long as profiling the model took.
_LEAST_S, _TIMES_THE_PROFILE = 75.0, 6
_FOR_AGREEMENT = 4  # times as long, since it judges dozens of models on the data
# A candidate counts as hung after this long, or so many times as long as that.
_HUNG_S, _HUNG_TIMES = 30.0, 10
# A saving counts from this part of the model's memory, and this many bytes.
_NOTABLE_SAVING, _LEAST_SAVING = 0.05, 2**20
_NOTABLE_GAIN = 0.01  # of the model's time, in one layer
# The parts of --time by which the last experiment, combination and pruned winner may begin.
EXPERIMENTS_END, COMBINING_ENDS, PRUNING_ENDS = 0.7, 0.85, 0.95
# A part of a combination counts from the first gain if its interval is above 1, and from the
# second if its interval reaches no more than `_DOUBT` below 1.
_CERTAIN_GAIN, _LIKELY_GAIN, _DOUBT = 1 + MARGIN, 1.08, 0.05
# The share of the time at stake for an experiment that the profile says nothing about.
USUAL_STAKE = 0.15
# A change that is not handy for the user must be so many times as fast as one that is.
WORTH_THE_TROUBLE = 1.1
_MANY_PAGE_FAULTS = 2000  # in one call, which then loses milliseconds to them
_CANDIDATES_OF_A_STAGE = 5  # about as many as an experiment tries

_Outline = TypeVar("_Outline", bound=Outline)
_Given = TypeVar("_Given")
_Answer = TypeVar("_Answer")


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Tried:
    change: Change
    candidate: Candidate
    trial: Trial | None = None  # None if it failed
    miss: float = math.inf  # the factor by which it is over its worst limit; 0 if it meets all
    rival: "Tried | None" = None  # the other change that it was timed against
    was_attempted: bool = True  # False if it was only assessed

    def has_pairs_with(self, other: "Tried") -> bool:
        return self.rival is other and bool(self.trial and self.trial.rival_pairs_ms)


class Experiment(Protocol):
    """A module in a back end's folder. docs/architecture.md says how to add one.

    It may also have `share_at_stake(search)`: the part of the model's time that it could save.
    """

    NAME: str

    def run(self, search: "Search[Any]") -> None: ...


class Search(Generic[_Outline]):
    def __init__(
        self,
        bench: Worker[Bench],
        case: Case,
        limits: Limits,
        profiling_s: float,
        progress: Progress,
    ) -> None:
        """`case` is the original's profile."""
        self._bench, self._progress, self.case, self.limits = bench, progress, case, limits
        usual_s = max(_LEAST_S, round(_TIMES_THE_PROFILE * profiling_s))
        self.seconds = limits.seconds or usual_s * (_FOR_AGREEMENT if limits.min_agreement else 1)
        self._hung_s = max(_HUNG_S, _HUNG_TIMES * profiling_s)
        # Whether large buffers fault in each call depends on what the process has freed before. So
        # that it is as in the user's script, the search and the confirming each get a new process.
        self.needs_fresh_process = any(
            (burst.page_faults or 0) >= _MANY_PAGE_FAULTS * len(burst.samples_ms)
            for burst in case.whole_model.bursts
        )
        if self.needs_fresh_process:
            bench.close()
        self._start = time.monotonic()
        # The experiments of a back end know which kind of outline its bench gives.
        self.outline = cast(_Outline, bench.call(Bench.prepare, not case.out_of_memory))
        self._is_prepared = True
        self._preparing_s = time.monotonic() - self._start
        self._asked_s: list[float] = []  # how long each request to the bench took
        self._unfinished_stages = 0
        self.max_error = self.outline.rounding if limits.max_error is None else limits.max_error
        if limits.min_agreement:
            _check_support(self.outline.original, limits.min_agreement)
            self.max_error = math.inf if limits.max_error is None else limits.max_error
        self.tried: list[Tried] = []
        self.not_tried: list[str] = []
        self.experiment = ""
        self.on_trial: Callable[[], None] = lambda: None
        self.ends_at = math.inf  # the part of the time by which this stage must end

    def attempt(self, change: Change, rival: Tried | None = None) -> Tried:
        """Times a change against the original, and lists it. Raises OutOfTime.

        Two changes that both gain much are hard to tell apart by their speed-ups, so a change that
        builds on `rival`, or is a part of it, is timed against that too. The pairs that
        chose `rival` over this change may have been lucky, so they are not used a second time.
        """
        known = next((each for each in self.tried if each.change.does_the_same(change)), None)
        if known and known.was_attempted and not (rival and rival.has_pairs_with(known)):
            return known
        try:
            trial = self.run_trial(
                change, replace(_SCREENING, rival=rival.change if rival else None)
            )
            tried = replace(self.judge(change, trial), rival=rival)
        except Rejected as failure:
            tried = self.reject(change, failure)
        others = (each for each in self.tried if not each.change.does_the_same(change))
        self.tried = [*others, tried]
        self.on_trial()
        return tried

    def improves(self, more: Tried, less: Tried) -> bool:
        """Whether what `more` adds to `less` is worth making."""
        if not (more.trial and less.trial):
            return False
        if more.miss or less.miss:
            return more.miss < less.miss
        gain, low, high = _gain_over(more, less)
        added = [part for part in more.change.parts if part not in less.change.parts]
        if any(part.is_for_memory for part in added) and self.saves_memory(more.trial, less.trial):
            return (1 + MARGIN) * high >= 1
        if self.is_handy(less.change) and not self.is_handy(more.change):
            return gain >= WORTH_THE_TROUBLE
        is_likely = gain >= _LIKELY_GAIN and low > 1 - _DOUBT
        return is_likely or (gain > _CERTAIN_GAIN and low > 1)

    def is_handy(self, change: Change) -> bool:
        """With --emit, a change that the module can hold. Without, one that needs no module."""
        return not (change.edits if self.limits.wants_module else change.rules)

    def ask(self, words: str, question: Callable[[Any, _Given], _Answer], given: _Given) -> _Answer:
        """Calls a method that only one back end's bench has. Raises Rejected or OutOfTime."""
        with self._turn_of(Change(words)) as within_s:
            return self._bench.call_within(within_s, question, given)

    def assess(self, change: Change) -> Trial | None:
        """Compiles or converts a change, without timing it. A failure is listed as rejected."""
        try:
            with self._turn_of(change) as within_s:
                return self._bench.call_within(within_s, Bench.assess, change)
        except Rejected as failure:
            self.tried.append(self.reject(change, failure))
            return None

    def list_if_rejected(self, change: Change, trial: Trial) -> None:
        """Shows a change that was only assessed, if that showed it to be too inaccurate."""
        is_listed = any(each.change.does_the_same(change) for each in self.tried)
        if not (is_listed or self.is_accurate(trial)):
            tried, misses = self.judge(change, trial), self._inaccuracies(trial)
            candidate = replace(tried.candidate, reason=", and ".join(misses))
            self.tried.append(Tried(change, candidate, was_attempted=False))

    def leave_out(self, reason: str) -> None:
        self.not_tried.append(f"{self.experiment}: {reason}")

    def ran_out_of_time(self, what: str) -> None:
        self._unfinished_stages += 1
        self.leave_out(f"--time {self.seconds:g}s was too short for {what}")

    def seconds_needed(self) -> float | None:
        """An estimate of the --time that would finish the search. None if it did finish."""
        if not self._unfinished_stages:
            return None
        # A candidate is compiled and checked as the original was, and then timed.
        each_s = max([self._preparing_s + _SCREENING.seconds, *self._asked_s])
        rest_s = self._unfinished_stages * _CANDIDATES_OF_A_STAGE * each_s
        needed_s = (self._preparing_s + sum(self._asked_s) + rest_s) / EXPERIMENTS_END
        return 60.0 * math.ceil(max(needed_s, 2 * self.seconds, _LEAST_S) / 60)

    def run_trial(self, change: Change, effort: Effort) -> Trial:
        """Raises Rejected or OutOfTime."""
        with self._turn_of(change) as within_s:
            return self._bench.call_within(within_s, Bench.trial, change, effort)

    @contextmanager
    def _turn_of(self, change: Change) -> Iterator[float]:
        """Gets the bench ready for one call about a change, and gives that call's time limit."""
        if self.left_s() <= 0:
            raise OutOfTime
        self._progress(f"Trying {change.words:.60}", 1 - self.left_s(1) / self.seconds)
        if not self._is_prepared:
            try:
                self._bench.call(Bench.prepare, not self.case.out_of_memory)
            except WorkerLost as loss:
                raise Rejected(str(loss)) from None
            self._is_prepared = True
        # A candidate that has begun may use the later stages' time too.
        within_s = min(self._hung_s, max(self.left_s(max(self.ends_at, 1)), 0.1))
        start = time.monotonic()
        try:
            yield within_s
        except WorkerLost as loss:
            self._is_prepared = False
            if isinstance(loss, WorkerOverdue) and within_s < self._hung_s:
                unfinished = Unavailable("it had not finished when --time ran out")
                self.tried.append(self.reject(change, unfinished))
                raise OutOfTime from None
            raise Rejected(str(loss)) from None
        finally:
            self._asked_s.append(time.monotonic() - start)

    def start_afresh(self) -> None:
        self._bench.close()
        self._is_prepared = False

    def left_s(self, part: float | None = None) -> float:
        return self._start + (part or self.ends_at) * self.seconds - time.monotonic()

    def miss_of(self, trial: Trial) -> float:
        return max(self._misses(trial).values(), default=0.0)

    def is_accurate(self, trial: Trial) -> bool:
        return not self._inaccuracies(trial)

    def _inaccuracies(self, trial: Trial) -> dict[str, float]:
        misses, least = {}, self.limits.min_agreement
        if trial.error is None or math.isnan(trial.error):
            reason = self.outline.comparability.for_any_change or "no output could be compared"
            misses[f"it could not be checked, since {reason}"] = math.inf
        elif trial.error > self.max_error or math.isinf(trial.error):
            limit = "rounding explains" if self.limits.max_error is None else "--max-error"
            words = f"its error is more than {limit}, {units.error(self.max_error)}"
            if math.isinf(trial.error):
                words = "its outputs differ from the original's in where they are finite or zero"
            is_comparable = self.max_error and math.isfinite(trial.error)
            misses[words] = trial.error / self.max_error if is_comparable else math.inf
        elif least and not (trial.quality and trial.quality.agreement):
            misses["its agreement is unknown"] = math.inf
        quality = trial.quality
        if least and quality and quality.agreement and quality.agreement.value < least:
            where = " on the held-out examples" if quality.is_held_out else ""
            words = f"its agreement{where} is less than --min-agreement, {100 * least:g}%"
            misses[words] = (1 - quality.agreement.value) / (1 - least)
        return misses

    def _misses(self, trial: Trial) -> dict[str, float]:
        """Each limit that a trial is over, in words, and by what factor."""
        misses, most = self._inaccuracies(trial), self.limits.max_memory
        if most is not None and trial.memory_bytes is None:
            misses["its memory is unknown"] = math.inf
        elif most is not None and trial.memory_bytes and trial.memory_bytes > most:
            words = f"it needs more than --max-memory, {units.byte_count(most)}"
            misses[words] = trial.memory_bytes / most if most else math.inf
        return misses

    def saves_memory(self, trial: Trial, against: Trial) -> bool:
        before, after = against.memory_bytes, trial.memory_bytes
        least = max(_NOTABLE_SAVING * (before or 0), _LEAST_SAVING)
        return bool(before and after and before - after >= least)

    def judge(self, change: Change, trial: Trial) -> Tried:
        misses, candidate = self._misses(trial), self._candidate(change, tuning.NO_GAIN)
        error = trial.error if math.isfinite(trial.error or 0) else None
        candidate = replace(
            candidate, error=error, memory_bytes=trial.memory_bytes, compile_ms=trial.compile_ms
        )
        candidate = replace(candidate, quality=trial.quality, file_bytes=trial.file_bytes)
        if trial.pairs_ms:
            speedup, low, high = stats.paired_ratio(trial.pairs_ms, MARGIN)
            original_ms = statistics.median(before for before, _ in trial.pairs_ms)
            candidate = replace(
                candidate,
                verdict=_verdict(low, high),
                speedup=speedup,
                low=low,
                high=high,
                time_ms=original_ms / speedup,
                gains_ms=self._gains(trial.shares, original_ms, speedup),
            )
        is_smaller = change.is_for_memory and self.saves_memory(trial, self.outline.original)
        if misses:
            candidate = replace(candidate, verdict=tuning.REJECTED, reason=", and ".join(misses))
        elif candidate.verdict == tuning.NO_GAIN and is_smaller:
            candidate = replace(candidate, verdict=tuning.SMALLER)
        return Tried(change, candidate, trial, self.miss_of(trial))

    def reject(self, change: Change, failure: Rejected) -> Tried:
        verdict = tuning.SKIPPED if isinstance(failure, Unavailable) else tuning.REJECTED
        return Tried(change, replace(self._candidate(change, verdict), reason=str(failure)))

    def _candidate(self, change: Change, verdict: str) -> Candidate:
        advice = self.outline.advice(change)
        return Candidate(
            change.words,
            self.experiment,
            verdict,
            why=change.why,
            compiler_options=dict(change.compiler_options),
            keep_float=list(change.settings.get("keep_float", ())),
            patch=advice.patch,
            patch_folder=advice.patch_folder,
            lines=advice.lines,
            parts=[part.words for part in change.parts],
            rules=list(change.rules),
            module=advice.module,
            module_lines=advice.module_lines,
        )

    def _gains(
        self, shares: Mapping[str, float], original_ms: float, speedup: float
    ) -> dict[str, float]:
        before = shares_of(self.case) if shares else {}
        gains = {label: share - shares.get(label, 0) / speedup for label, share in before.items()}
        notable = [label for label, gain in gains.items() if gain >= _NOTABLE_GAIN]
        return {
            x: round(gains[x] * original_ms, 6) for x in sorted(notable, key=lambda x: -gains[x])
        }


def _check_support(original: Trial, least: float) -> None:
    """Refuses a --min-agreement that the data could not confirm, even with no disagreement."""
    if not original.quality:
        return
    if not original.quality.agreement:
        raise RequestError(
            "--min-agreement compares top-1 classes, and the model's first output has no classes.",
            "Have it return scores on its last axis, or give --max-error.",
        )
    needed, held_out = examples_to_support(least), original.held_out_examples
    if held_out < needed:
        cause = (
            f"Too few examples for --min-agreement {100 * least:g}%: confirming it takes "
            f"{needed:,} that the search does not see, and {original.quality.data} leaves "
            f"{held_out:,}."
        )
        fix = f"Give --data at least {plural(2 * needed, 'different example')}, or a lower limit."
        if held_out < original.quality.examples - 1:
            fix += " Those that are in --calibration too cannot be held out."
        raise RequestError(cause, fix)


def _gain_over(more: Tried, less: Tried) -> stats.RatioInterval:
    """How many times as fast `more` is as `less`: from their own pairs, if they have any."""
    if more.trial and more.has_pairs_with(less):
        return stats.paired_ratio(more.trial.rival_pairs_ms, 0)
    if less.trial and less.has_pairs_with(more):
        return stats.paired_ratio((pair[::-1] for pair in less.trial.rival_pairs_ms), 0)
    own, other = more.candidate, less.candidate.speedup or 1
    return stats.RatioInterval(*((x or 1) / other for x in (own.speedup, own.low, own.high)))


def _verdict(lowest_speedup: float, highest_speedup: float) -> str:
    if lowest_speedup > 1:
        return tuning.FASTER
    return tuning.SLOWER if highest_speedup < 1 else tuning.NO_GAIN


def fewest(most: int, is_enough: Callable[[int], bool], guess: int = 1) -> int | None:
    """The least count from 1 to `most` that is enough, supposing that any larger one is too."""
    is_enough, below, count = cache(is_enough), 0, min(max(guess, 1), most)
    while not is_enough(count):
        if count == most:
            return None
        below, count = count, min(2 * count, most)
    return bisect.bisect_left(range(count), True, lo=below + 1, key=is_enough)
