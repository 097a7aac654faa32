"""Sends each case to where --on says, and measures the others from here."""

from collections.abc import Sequence
from contextlib import ExitStack

from jaxprof.backends.protocol import CaseSpec
from jaxprof.errors import JaxprofError
from jaxprof.runner.executors.at_once import at_once
from jaxprof.runner.executors.in_workers import InWorkers
from jaxprof.runner.executors.outcomes import Outcome, Outcomes, Share
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.workers.places.local import HERE
from jaxprof.workers.protocol import Progress, Setup


def measure_cases(
    specs: Sequence[CaseSpec], setup: Setup, share: Share, progress: Progress
) -> Outcomes:
    """Yields each outcome as soon as it is there. A failure ends the cases of its device.

    Every place is reached before anything is measured. What ends the whole run, an interrupt
    included, is raised after what was measured.
    """
    remote_runs = []
    with ExitStack() as in_use:
        for address in dict.fromkeys(spec.on for spec in specs if spec.on != HERE):
            own = [spec for spec in specs if spec.on == address]
            try:
                remote_runs.append(InWorkers(address.open(setup), own, share))
                in_use.callback(remote_runs[-1].stop)
            except JaxprofError as failure:
                yield Outcome(own[0], failure=failure)
        local = [spec for spec in specs if spec.on == HERE]
        if local and local[0].measuring.repeat > 1:
            yield from InWorkers(HERE.open(setup), local, share).outcomes(progress)
        elif local:
            yield from ThisProcess(progress, share).run(local)
        yield from at_once(remote_runs, progress)
