"""One search, on this machine: it profiles the original, runs the experiments, and chooses."""

import importlib
import math
import os
import pickle
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.errors import OutOfMemory, RequestError, RunError
from jaxprof.request import Request
from jaxprof.results import tuning
from jaxprof.results.profile import Profile
from jaxprof.results.sampling import Sampling
from jaxprof.results.tuning import Candidate, Tuning
from jaxprof.runner.collecting import Collector
from jaxprof.runner.executors.protocol import Outcome
from jaxprof.runner.plan import plan
from jaxprof.tuning import choosing
from jaxprof.tuning.bench import Bench, Rejected
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.isolation import Caller, InAnotherProcess, InThisProcess, MakeBench
from jaxprof.tuning.options import Limits
from jaxprof.tuning.search import (
    COMBINING_ENDS,
    EXPERIMENTS_END,
    Experiment,
    OutOfTime,
    Search,
    Tried,
)

# By runtime, the modules in its folder. The cheap and the promising come first.
EXPERIMENTS = {
    "xla": ("donation", "remat", "compiler_options", "fusion", "scans", "precision"),
    "tflite": ("quantization", "threads", "accelerator"),
}


@dataclass(frozen=True)
class Part:
    """What one search does. On a cluster, several share out the experiments, and a last chooses."""

    experiments: Sequence[str] | None = None  # None for all
    chooses: bool = True
    tried: Sequence[Tried] = ()  # by the others
    not_tried: Sequence[str] = ()


def searched(
    request: Request,
    limits: Limits,
    part: Part,
    progress: Progress,
    on_news: Callable[[Tuning], None] = lambda _: None,
) -> tuple[Tuning, list[Tried]]:
    """Its runs are not saved. After Ctrl-C it returns what it has, unless that is nothing."""
    spec = only_case(request)
    make = partial(_bench_for, spec, request.sampling)
    with closing(_caller(make, request, progress)) as bench:
        runs, start = _Runs(bench, request, spec), time.monotonic()
        try:
            original = runs.of(ORIGINAL, may_be_too_large=limits.max_memory is not None)
            profiling_s = time.monotonic() - start
            search: Search[Any] = Search(bench, original.cases[0], limits, profiling_s, progress)
        except Rejected as failure:
            fix = "Check that `jaxprof layers` can measure it."
            raise RunError(f"The original model failed: {failure}.", fix) from None
        search.tried, search.not_tried = list(part.tried), list(part.not_tried)
        search.on_trial = lambda: on_news(_result(search, original, None, None, True))
        final, tuned, is_partial = None, None, False
        try:
            names = EXPERIMENTS[spec.runtime] if part.experiments is None else part.experiments
            _run_each(search, [_module(spec, name) for name in names])
            search.experiment, search.ends_at = "combination", COMBINING_ENDS
            if part.chooses and (winner := choosing.combined(search)) and not winner.miss:
                search.ends_at = math.inf
                final = choosing.confirmed(search, winner, request.repeat)
                search.tried[search.tried.index(winner)] = final
            if final and _is_worth_making(search, final):
                with suppress(Rejected):
                    tuned = runs.of(final.change, may_be_too_large=True)
        except KeyboardInterrupt:
            is_partial = True
    return _result(search, original, final, tuned, is_partial), search.tried


def only_case(request: Request) -> CaseSpec:
    # Calibration data is for the int8 that will be tried, whatever the original is.
    is_calibrated = len(request.edge.calibration_data) and "int8" not in request.quantizations
    edge = replace(request.edge, calibration_data=()) if is_calibrated else request.edge
    spec, *others = plan(replace(request, edge=edge))
    if others:
        fix = "Give one device, and one value for each option. For a .tflite file, give --method."
        raise RequestError(f"tune takes one case, and these options make {len(others) + 1}.", fix)
    if is_calibrated:
        plan(replace(request, quantizations=["int8"]))
    return replace(spec, edge=request.edge)


def _module(spec: CaseSpec, name: str) -> Any:
    return importlib.import_module(f"jaxprof.tuning.{spec.runtime}.{name}")


def _bench_for(spec: CaseSpec, sampling: Sampling, progress: Progress) -> Bench:
    bench: Bench = _module(spec, "bench").open_bench(spec, sampling, progress)
    return bench


def _caller(make: MakeBench, request: Request, progress: Progress) -> Caller:
    if request.model.is_named and os.name == "posix":
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            return InAnotherProcess(make, progress)
    return InThisProcess(make, progress)


@dataclass(frozen=True)
class _Runs:
    bench: Caller
    request: Request
    spec: CaseSpec

    def of(self, change: Change, may_be_too_large: bool) -> Profile:
        case, facts = self.bench.call("profile", change)
        if case.out_of_memory and not may_be_too_large:
            fix = "Give --max-memory, to find what would make it fit. Or lower --batch."
            raise OutOfMemory(f"The model does not fit: {case.out_of_memory}", fix)
        if change is not ORIGINAL:
            facts = replace(facts, settings=facts.settings | {"tuned": change.words})
        collector = Collector(replace(self.request, repeat=1), [self.spec], None)
        result = collector.collect([Outcome(self.spec, case, model=facts)])
        if result.failure and not case.out_of_memory:
            raise result.failure
        return replace(result.profile, plan=None)


def _run_each(search: Search[Any], experiments: Sequence[Experiment]) -> None:
    search.ends_at = EXPERIMENTS_END
    for experiment in experiments:
        search.experiment, count = experiment.NAME, len(search.tried)
        try:
            experiment.run(search)
        except OutOfTime:
            which = "the rest of its candidates" if search.tried[count:] else "it"
            search.ran_out_of_time(which)


def _is_worth_making(search: Search[Any], final: Tried) -> bool:
    helps = final.candidate.verdict in (tuning.FASTER, tuning.SMALLER)
    return not final.miss and (helps or search.miss_of(search.outline.original) > 0)


def _result(
    search: Search[Any],
    original: Profile,
    final: Tried | None,
    tuned: Profile | None,
    partial: bool,
) -> Tuning:
    best = final if final and _is_worth_making(search, final) else None
    baseline = search.outline.original
    is_met = bool(best) or not search.miss_of(baseline)
    nearer = [each for each in search.tried if 0 < each.miss < search.miss_of(baseline)]
    nearest = None if is_met else min(nearer, key=lambda each: each.miss, default=None)
    pairs = best.trial.pairs_ms if best and best.trial else ()

    return Tuning(
        original=original,
        candidates=ranked(search.tried, best),
        best=best.candidate if best else None,
        tuned=tuned,
        nearest=nearest.candidate if nearest else None,
        meets_limits=is_met,
        original_ms=statistics.median(ms for ms, _ in pairs) if pairs else search.case.model_ms,
        original_error=baseline.error if math.isfinite(baseline.error or 0) else None,
        original_memory_bytes=baseline.memory_bytes,
        max_error=search.max_error,
        max_memory_bytes=search.limits.max_memory,
        error_is_rounding=search.limits.max_error is None,
        random=search.outline.random,
        not_tried=search.not_tried,
        partial=partial,
        suggested_time_s=search.seconds_needed(),
        unchecked=search.outline.comparability.for_any_change,
        checked_batch=search.outline.checked_batch,
    )


def ranked(tried: Sequence[Tried], best: Tried | None = None) -> list[Candidate]:
    def rank(each: Tried) -> tuple[bool, bool, bool, float]:
        own = each.candidate
        return (
            each is not best,
            own.verdict == tuning.SKIPPED,
            bool(own.reason),
            -(own.speedup or 0),
        )

    return [each.candidate for each in sorted(tried, key=rank)]
