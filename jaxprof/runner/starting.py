"""Runs a request, here or in fresh processes, with its progress on standard error."""

from jaxprof.interrupts import reliable_ctrl_c
from jaxprof.reports.terminal.messages import progress_bar
from jaxprof.request import Request
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Outcome
from jaxprof.runner.executors.fresh_processes import run_repeated
from jaxprof.runner.run import run


def start(request: Request, store: RunStore | None) -> Outcome:
    if request.repeat > 1:
        return run_repeated(request, store)
    with reliable_ctrl_c(), progress_bar() as progress:
        return run(request, store, progress)
