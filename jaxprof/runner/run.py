"""Runs a request: plans its cases, has an executor measure them, and saves them as they come."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

from jaxprof.analysis.bounds import with_bounds
from jaxprof.backends.protocol import Progress
from jaxprof.backends.summary import static_cases
from jaxprof.errors import RunError
from jaxprof.interrupts import was_hung_up
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import SLURM, Request
from jaxprof.results.profile import Profile
from jaxprof.results.resources import Chip
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Collector, RunResult
from jaxprof.runner.executors.fresh_processes import FreshProcesses
from jaxprof.runner.executors.places import Places
from jaxprof.runner.executors.protocol import Executor, Outcomes, Share
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.runner.model_record import ModelRecord
from jaxprof.runner.new_run import model_facts, new_run, with_this_machine
from jaxprof.runner.plan import keys_of, plan
from jaxprof.runner.resuming import record_to_resume
from jaxprof.sources.models_of_run import Models


def run(
    request: Request, store: RunStore, saves: bool = True, resumed: Profile | None = None
) -> RunResult:
    may_be_built_twice = saves or resumed or request.repeat > 1 or request.remote.places
    if request.model.is_named and may_be_built_twice:
        request = replace(request, model=replace(request.model, records_files=True))
    specs = plan(request)
    if saves:
        store.check_writable()
    record = None
    if resumed:
        record = record_to_resume(resumed, request, list(keys_of(request, specs).values()), store)
    elif request.model.records_files:
        record = ModelRecord(request, store)
    collector = Collector(request, specs, store if saves else None, resumed, record)
    on_cluster = any((spec.on or "").startswith(SLURM) for spec in specs)
    folder = store.jobs_folder(collector.open() if on_cluster or resumed else "")

    def outcomes(progress: Progress) -> Outcomes:
        if resumed and folder.exists():
            from jaxprof.runner.executors.on_slurm import left_by_jobs

            yield from left_by_jobs(request, collector.lacking(), folder, cancels=not on_cluster)
        if lacking := collector.lacking():
            share = Share(len(lacking) < len(specs), collector.saved_variant())
            here: Executor = ThisProcess(request.sampling, progress, share)
            if request.repeat > 1:
                here = FreshProcesses(request.sampling, request.repeat, share)
            yield from Places(request, here, progress, share, folder).run(lacking)

    is_needed = False  # for a failed job's log, or for jobs that go on
    try:
        with progress_bar() as progress, closing(outcomes(progress)) as found:
            result = collector.collect(found)
        has_failed = isinstance(result.failure, RunError)
        is_needed = was_hung_up() or has_failed or bool(resumed and result.profile.partial)
        return result
    finally:
        if (on_cluster or resumed) and not is_needed:
            store.remove_jobs_folder(folder)


def summarise(request: Request, compiles: bool = False, chip: Chip | None = None) -> Profile:
    """The cases as far as they are known without running them."""
    specs = plan(request)
    with closing(Models(request.model, (spec.variant for spec in specs))) as models:
        cases = list(map(with_this_machine, static_cases(specs, models, compiles or bool(chip))))
        cases = [with_bounds(case, chip) for case in cases] if chip else cases
        return replace(
            new_run(request, model_facts(models), cases[0], datetime.now(UTC)), cases=cases
        )
