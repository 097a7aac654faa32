"""One search, on this machine: it profiles the original, runs the experiments, and chooses."""

import math
import os
import pickle
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.errors import OutOfMemory, RunError
from jaxprof.results import tuning
from jaxprof.results.pooling import pool_cases
from jaxprof.results.profile import Profile
from jaxprof.results.search import Candidate
from jaxprof.results.tuning import Tuning
from jaxprof.runner.executors.tasks import at_site, facts_for_sender
from jaxprof.runner.new_run import finish_case, new_run
from jaxprof.tuning import choosing
from jaxprof.tuning.bench import Bench, Rejected, Trial
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.options import Limits
from jaxprof.tuning.registry import TUNERS
from jaxprof.tuning.search import (
    EXPERIMENTS_END,
    USUAL_STAKE,
    Experiment,
    OutOfTime,
    Search,
    Tried,
)
from jaxprof.workers.gpu_memory import holds_gpu_memory
from jaxprof.workers.protocol import Site
from jaxprof.workers.worker import InChildProcess, InThisProcess, Worker, WorkerLost


@dataclass(frozen=True)
class Part:
    """What one search does. On a cluster, several share out the experiments, and a last chooses."""

    experiments: Sequence[str] | None = None  # None for all
    chooses: bool = True
    tried: Sequence[Tried] = ()  # by the others
    not_tried: Sequence[str] = ()


WHOLE_SEARCH = Part()


def run_search(
    spec: CaseSpec,
    limits: Limits,
    progress: Progress,
    *,
    part: Part = WHOLE_SEARCH,
    site: Site | None = None,
    on_news: Callable[[Tuning], None] = lambda _: None,
) -> tuple[Tuning, list[Tried]]:
    """The result's runs are not saved. After Ctrl-C it is partial, unless nothing was measured.

    `site` is given in a worker. `on_news` is given the result so far after each trial.
    """
    tuner = TUNERS[spec.runtime]
    with closing(_open_worker(partial(tuner.open_bench, spec), spec, progress)) as bench:
        profile = partial(_profile, bench, spec, site or Site(spec.model))
        start = time.monotonic()
        try:
            original = profile(ORIGINAL, may_be_too_large=limits.max_memory is not None)
            profiling_s = time.monotonic() - start
            search: Search[Any] = Search(bench, original.cases[0], limits, profiling_s, progress)
        except (Rejected, WorkerLost) as failure:
            fix = "Check that `jaxprof layers` can measure it."
            raise RunError(f"The original model failed: {failure}.", fix) from None
        search.tried, search.not_tried = list(part.tried), list(part.not_tried)
        search.on_trial = lambda: on_news(_result(search, original, is_partial=True))
        final, tuned, baseline, is_partial = None, None, None, False
        try:
            names = tuner.experiments if part.experiments is None else part.experiments
            _run_each(search, [tuner.experiment(name) for name in names])
            if part.chooses:
                final = choosing.choose(search, spec.measuring.repeat)
            if final and _is_worth_making(search, final):
                with suppress(Rejected, WorkerLost):
                    tuned = profile(final.change, may_be_too_large=True)
            elif limits.min_agreement and not search.miss_of(search.outline.original):
                baseline = choosing.confirm_original(search) or Trial()
        except KeyboardInterrupt:
            is_partial = True
    return _result(search, original, final, tuned, baseline, is_partial=is_partial), search.tried


def _open_worker(
    open_bench: Callable[[Progress], Bench], spec: CaseSpec, progress: Progress
) -> Worker[Bench]:
    """In a child process where it can be, so that a candidate's crash is only a rejection."""
    # A child would get only what this process has left of a GPU. `repeat` asks for children.
    needs_own_gpu = spec.device.startswith(("gpu", "auto")) and holds_gpu_memory()
    if needs_own_gpu and spec.measuring.repeat == 1:
        return InThisProcess(open_bench, progress)
    if spec.model.is_named and os.name == "posix":
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            return InChildProcess(open_bench, progress, plain_errors=(Rejected,))
    return InThisProcess(open_bench, progress)


def _profile(
    bench: Worker[Bench], spec: CaseSpec, site: Site, change: Change, may_be_too_large: bool
) -> Profile:
    """A run of the model with this change, as `layers` would make it."""
    case, facts = bench.call(Bench.profile, change)
    if case.out_of_memory and not may_be_too_large:
        fix = "Give --max-memory, to find what would make it fit. Or lower --batch."
        raise OutOfMemory(f"The model does not fit: {case.out_of_memory}", fix)
    facts = facts_for_sender(facts, site)
    if change is not ORIGINAL:
        facts = replace(facts, settings=facts.settings | {"tuned": change.words})
    case = finish_case(pool_cases([at_site(case, site)]), spec.measuring.power)
    return replace(new_run(facts, case, datetime.now(UTC)), cases=[case])


def _run_each(search: Search[Any], experiments: Sequence[Experiment]) -> None:
    search.ends_at = EXPERIMENTS_END
    if not search.miss_of(search.outline.original):  # Or else the limits come before the time.
        experiments = sorted(experiments, key=lambda each: -_share_at_stake(each, search))
    for experiment in experiments:
        search.experiment, count = experiment.NAME, len(search.tried)
        try:
            experiment.run(search)
        except OutOfTime:
            which = "the rest of its candidates" if len(search.tried) > count else "it"
            search.ran_out_of_time(which)


def _share_at_stake(experiment: Experiment, search: Search[Any]) -> float:
    own = getattr(experiment, "share_at_stake", None)
    return own(search) if own else USUAL_STAKE


def _is_worth_making(search: Search[Any], final: Tried) -> bool:
    helps = final.candidate.verdict in (tuning.FASTER, tuning.SMALLER)
    return not final.miss and (helps or search.miss_of(search.outline.original) > 0)


def _result(
    search: Search[Any],
    original: Profile,
    final: Tried | None = None,
    tuned: Profile | None = None,
    baseline: Trial | None = None,
    *,
    is_partial: bool,
) -> Tuning:
    """`baseline` is the original on held-out examples, if it was judged on those."""
    best = final if final and _is_worth_making(search, final) else None
    baseline = baseline or search.outline.original
    is_met = bool(best) or not search.miss_of(baseline)
    nearer = [each for each in search.tried if 0 < each.miss < search.miss_of(baseline)]
    nearest = None if is_met else min(nearer, key=lambda each: each.miss, default=None)
    pairs = best.trial.pairs_ms if best and best.trial else ()
    chosen = best.trial if best else baseline

    return Tuning(
        original=original,
        candidates=in_rank_order(
            (each.candidate for each in search.tried), best.candidate if best else None
        ),
        best=best.candidate if best else None,
        tuned=tuned,
        nearest=nearest.candidate if nearest else None,
        meets_limits=is_met,
        original_ms=statistics.median(ms for ms, _ in pairs) if pairs else search.case.model_ms,
        original_error=baseline.error if math.isfinite(baseline.error or 0) else None,
        original_memory_bytes=baseline.memory_bytes,
        max_error=search.max_error if math.isfinite(search.max_error) else None,
        max_memory_bytes=search.limits.max_memory,
        error_is_rounding=search.limits.max_error is None and not search.limits.min_agreement,
        random=search.outline.random,
        not_tried=search.not_tried,
        partial=is_partial,
        suggested_time_s=search.seconds_needed(),
        unchecked=search.outline.comparability.for_any_change,
        checked_batch=search.outline.checked_batch,
        original_compile_ms=baseline.compile_ms,
        min_agreement=search.limits.min_agreement,
        original_quality=baseline.quality,
        original_file_bytes=baseline.file_bytes,
        model_file=chosen.file if chosen and is_met and not is_partial else None,
    )


def in_rank_order(
    candidates: Iterable[Candidate], best: Candidate | None = None
) -> list[Candidate]:
    """The best, then the others by their speed, then the rejected, and last the skipped."""

    def rank(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        return (
            candidate is not best,
            candidate.verdict == tuning.SKIPPED,
            bool(candidate.reason),
            -(candidate.speedup or 0),
        )

    return sorted(candidates, key=rank)
