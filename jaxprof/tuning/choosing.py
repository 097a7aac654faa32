"""Combines the changes that help, and measures the winner afresh."""

import math
from dataclasses import replace
from typing import Any

from jaxprof.results import tuning
from jaxprof.tuning.bench import Effort, Rejected, Trial
from jaxprof.tuning.search import MARGIN, OutOfTime, Search, Tried

_CONFIRMING = Effort(pairs=14, seconds=5.0)
# A short screening can miss a gain of this size, so it gets its chance in a combination.
_PROMISING = 1.05


def combine(search: Search[Any]) -> Tried | None:
    """Starts from the best single change, and keeps each further one that improves on it."""
    pool = sorted((each for each in search.tried if _may_help(search, each)), key=_rank)
    if not pool:
        return None
    best, *others = pool
    try:
        for other in others:
            is_rival = (
                other.candidate.experiment == best.candidate.experiment and other.change.edits
            )
            change = None if is_rival else best.change.plus(other.change)
            if change and not change.does_the_same(best.change):
                both = search.attempt(change)
                best = both if _improves(search, both, best, other) else best
    except OutOfTime:
        search.ran_out_of_time("combining the changes that helped")
    return best


def _rank(tried: Tried) -> tuple[float, float]:
    return max(tried.miss, 1), -(tried.candidate.speedup or 1)


def _may_help(search: Search[Any], tried: Tried) -> bool:
    """A change may be over a limit that the original is over too: another can mend that."""
    trial, original, candidate = tried.trial, search.outline.original, tried.candidate
    if not trial or trial.error is None:
        return False
    if not (search.is_accurate(trial) or trial.error <= (1 + MARGIN) * (original.error or 0)):
        return False
    original_miss = search.miss_of(original)
    is_nearer = (1 + MARGIN) * tried.miss < original_miss or (original_miss and not tried.miss)
    is_faster = (candidate.low or 0) > 1 or (candidate.speedup or 0) >= _PROMISING
    return bool(is_nearer or is_faster or candidate.verdict == tuning.SMALLER)


def _improves(search: Search[Any], both: Tried, best: Tried, added: Tried) -> bool:
    if not (both.trial and best.trial):
        return False
    if both.miss or best.miss:
        return both.miss < best.miss
    # A change that was not clearly faster by itself must clearly add to the rest.
    is_proven = (added.candidate.low or 0) > 1
    together = both.candidate.speedup if is_proven else both.candidate.low
    gain = (together or 1) / (best.candidate.speedup or 1)
    is_smaller = added.change.is_for_memory and search.saves_memory(both.trial, best.trial)
    return gain > 1 + MARGIN or (is_smaller and both.candidate.verdict != tuning.SLOWER)


def confirm(search: Search[Any], winner: Tried, processes: int) -> Tried:
    """The best of many owes a part of its lead to luck, so its figures are taken again."""
    trials: list[Trial] = []
    search.experiment = winner.candidate.experiment
    try:
        for number in range(processes):
            if number > 0:
                search.start_afresh()
            trials.append(search.run_trial(winner.change, _CONFIRMING))
    except Rejected as failure:
        return search.reject(winner.change, failure)
    pairs = [pair for trial in trials for pair in trial.pairs_ms]
    worst = max(trials, key=lambda trial: math.inf if trial.error is None else trial.error)
    return search.judge(winner.change, replace(worst, pairs_ms=pairs))
