"""Combines the changes that help, leaves out what adds nothing, and measures the winner afresh."""

import math
from dataclasses import replace
from typing import Any

from jaxprof.results import tuning
from jaxprof.tuning.bench import Effort, Rejected, Trial
from jaxprof.tuning.change import ORIGINAL, combination
from jaxprof.tuning.search import (
    COMBINING_ENDS,
    MARGIN,
    PRUNING_ENDS,
    WORTH_THE_TROUBLE,
    OutOfTime,
    Search,
    Tried,
)

_CONFIRMING = Effort(pairs=14, seconds=5.0)
# A short screening can miss a gain of this size, so it gets its chance in a combination.
_PROMISING = 1.05


def combine(search: Search[Any]) -> Tried | None:
    """Starts from the best change so far, and keeps each further one that improves on it."""
    pool = sorted((each for each in search.tried if _may_help(search, each)), key=_rank)
    if not pool:
        return None
    best = next(each for each in pool if _is_first_choice(search, each, pool))
    try:
        for other in pool:
            is_rival = (
                other.candidate.experiment == best.candidate.experiment and other.change.edits
            )
            change = None if is_rival else best.change.plus(other.change)
            if change and not change.does_the_same(best.change):
                both = search.attempt(change, rival=best)
                best = both if search.improves(both, best) else best
    except OutOfTime:
        search.ran_out_of_time("combining the changes that helped")
    return best


def _is_first_choice(search: Search[Any], tried: Tried, pool: list[Tried]) -> bool:
    """A change that is not handy gives way to a handy one that is nearly as fast."""

    def is_as_good(each: Tried) -> bool:
        if each.miss > tried.miss:
            return False
        enough = (tried.candidate.low or 1) / WORTH_THE_TROUBLE
        return (each.candidate.speedup or 1) >= enough

    handy = [each for each in pool if search.is_handy(each.change)]
    return search.is_handy(tried.change) or not any(map(is_as_good, handy))


def prune(search: Search[Any], winner: Tried) -> Tried:
    """Times the winner against itself without each part, and drops the parts that add nothing."""
    try:
        for part in reversed(winner.change.parts):
            others = [each for each in winner.change.parts if each is not part]
            if others and not (change := combination(others)).does_the_same(winner.change):
                without = search.attempt(change, rival=winner)
                if without.trial and not search.improves(winner, without):
                    winner = without
    except OutOfTime:
        search.ran_out_of_time("checking that each part of the best change adds to it")
    return winner


def _rank(tried: Tried) -> tuple[float, float]:
    return max(tried.miss, 1), -(tried.candidate.speedup or 1)


def _may_help(search: Search[Any], tried: Tried) -> bool:
    """A change may be over a limit that the original is over too: another can mend that."""
    trial, original, candidate = tried.trial, search.outline.original, tried.candidate
    if not trial or trial.error is None:
        return False
    if not (search.is_accurate(trial) or trial.error <= (1 + MARGIN) * (original.error or 0)):
        return False
    if tried.rival and not search.improves(tried, tried.rival):
        return False
    original_miss = search.miss_of(original)
    is_nearer = (1 + MARGIN) * tried.miss < original_miss or (original_miss and not tried.miss)
    is_faster = (candidate.low or 0) > 1 or (candidate.speedup or 0) >= _PROMISING
    return bool(is_nearer or is_faster or candidate.verdict == tuning.SMALLER)


def choose(search: Search[Any], processes: int) -> Tried | None:
    """The confirmed winner. One that fails on held-out examples gives way to the next best."""
    while True:
        search.experiment, search.ends_at = "combination", COMBINING_ENDS
        winner = combine(search)
        if not winner or winner.miss:
            return None
        search.ends_at = PRUNING_ENDS
        winner = prune(search, winner)
        search.ends_at = math.inf
        final = confirm(search, winner, processes)
        search.tried[search.tried.index(winner)] = final
        if not (final.trial and final.trial.quality) or search.is_accurate(final.trial):
            return final
        _reject_its_file(search, final.trial)


def _reject_its_file(search: Search[Any], failed: Trial) -> None:
    """The same file with other threads would fail the same way."""
    for at, each in enumerate(search.tried):
        if each.trial and each.trial.file == failed.file:
            search.experiment = each.candidate.experiment
            trial = replace(each.trial, quality=failed.quality, error=failed.error)
            search.tried[at] = search.judge(each.change, trial)


def confirm_original(search: Search[Any]) -> Trial | None:
    """The original on the held-out examples, for when it is the file to ship. None if it fails."""
    search.ends_at = math.inf
    try:
        return search.run_trial(ORIGINAL, Effort(0, 0, wants_layers=False, is_final=True))
    except Rejected:
        return None


def confirm(search: Search[Any], winner: Tried, processes: int) -> Tried:
    """The best of many owes a part of its lead to luck, so its figures are taken again."""
    trials: list[Trial] = []
    search.experiment = winner.candidate.experiment
    try:
        for number in range(processes):
            if number > 0 or search.needs_fresh_process:
                search.start_afresh()
            trials.append(search.run_trial(winner.change, replace(_CONFIRMING, is_final=True)))
    except Rejected as failure:
        return search.reject(winner.change, failure)
    pairs = [pair for trial in trials for pair in trial.pairs_ms]
    worst = max(trials, key=lambda trial: math.inf if trial.error is None else trial.error)
    return search.judge(winner.change, replace(worst, pairs_ms=pairs))
