"""Runs a request: plans its cases, has an executor measure them, and saves them as they come."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

from jaxprof.backends.summary import static_cases
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import Request
from jaxprof.results.profile import Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Collector, RunResult
from jaxprof.runner.executors.fresh_processes import FreshProcesses
from jaxprof.runner.executors.protocol import Executor
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.runner.new_run import model_facts, new_run, with_this_machine
from jaxprof.runner.plan import plan
from jaxprof.sources.models_of_run import Models


def run(request: Request, store: RunStore | None) -> RunResult:
    specs = plan(request)
    if store:
        store.check_writable()
    with progress_bar() as progress:
        executor: Executor = ThisProcess(request.sampling, progress)
        if request.repeat > 1:
            executor = FreshProcesses(request.sampling, request.repeat)
        with closing(executor.run(specs)) as outcomes:
            return Collector(request, specs, store).collect(outcomes)


def summarise(request: Request) -> Profile:
    """The cases as far as they are known without running them."""
    specs = plan(request)
    with closing(Models(request.model, (spec.variant for spec in specs))) as models:
        cases = list(map(with_this_machine, static_cases(specs, models)))
        return replace(
            new_run(request, model_facts(models), cases[0], datetime.now(UTC)), cases=cases
        )
