"""`--on slurm`: a job for each case, and for each of its repeats."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.cache_folder import make_private_folder
from jaxprof.errors import RequestError, RunError, plural
from jaxprof.hosts.batch_jobs import BatchJobs, Lost, Task
from jaxprof.interrupts import was_hung_up
from jaxprof.reports.terminal.messages import say
from jaxprof.request import SLURM, Request
from jaxprof.runner import serving
from jaxprof.runner.executors.protocol import Outcome, Share
from jaxprof.runner.submission import submission_of
from jaxprof.runner.travelling import message_of, request_text, share_text, with_arrays_in_files

_BETWEEN_LINES_S = 10.0


def jobs_for(place: str, request: Request, folder: Path) -> BatchJobs:
    remote = request.remote
    jobs = BatchJobs(
        folder, place.partition(":")[2] or None, remote.sbatch, remote.python_on(SLURM)
    )
    jobs.check()
    return jobs


def job_of(request: Request, specs: Sequence[CaseSpec], folder: Path) -> dict[str, object]:
    """The nodes read the model's files where they are."""

    def made() -> Path:
        make_private_folder(folder)
        return folder.absolute()

    model = replace(with_arrays_in_files(request.model, made), records_files=True)
    return {"request": request_text(request, model, specs), "submission": submission_of(model)}


def task_for(name: str, work: Callable[[], bytes], spec: CaseSpec) -> Task:
    """Without --device, JAX takes a GPU if there is one, so the job asks for one if it can."""
    platform, _, number = spec.device.partition(":")
    is_cpu_forced = spec.model.cpu_devices or os.environ.get("JAX_PLATFORMS") == "cpu"
    if platform == "gpu" or (platform == "auto" and not is_cpu_forced):
        gpus = int(number or 0) + (spec.data_parallel or 1)
        return Task(name, work, gpus, gpus_are_optional=platform == "auto")
    return Task(name, work)


def shown(place: str, progress: Progress) -> Progress:
    """Where there is no progress bar, as in a log, it writes a line now and then."""
    last_stage, last_time = "", -_BETWEEN_LINES_S

    def show(stage: str, done: float) -> None:
        nonlocal last_stage, last_time
        progress(f"{place}: {stage}", done)
        is_due = done == 1 or time.monotonic() - last_time >= _BETWEEN_LINES_S
        if not sys.stderr.isatty() and stage != last_stage and is_due:
            say(place, stage)
            last_stage, last_time = stage, time.monotonic()

    return show


def _names(spec: CaseSpec, request: Request) -> list[str]:
    place = spec.on if request.remote.places[1:] else None
    digest = hashlib.sha256(f"{spec.key} {place}".encode()).hexdigest()[:16]
    return [f"{digest}-{number}" for number in range(request.repeat)]


def _outcome(spec: CaseSpec, result: bytes | Lost) -> Outcome:
    """A case that fails costs only itself. A request that cannot be met is raised."""
    if isinstance(result, Lost):
        return Outcome(spec, lost=result.reason)
    try:
        outcome = message_of(json.loads(result)).outcome({spec.key: spec}, None, "the nodes")
    except ValueError as error:
        return Outcome(spec, lost=f"its result is damaged: {error}")
    if isinstance(outcome.failure, RequestError):
        raise outcome.failure
    return outcome


def left_by_jobs(
    request: Request, specs: Sequence[CaseSpec], folder: Path, cancels: bool
) -> Iterator[Outcome]:
    """The cases whose jobs all finished well while no command was waiting for them."""
    jobs = BatchJobs(folder)
    if cancels:
        jobs.stop()
    for spec in specs:
        names, outcomes = _names(spec, request), []
        for name, result in zip(names, map(jobs.result_of, names), strict=True):
            with suppress(RequestError):
                if result and (outcome := _outcome(spec, result)).case and not outcome.failure:
                    outcomes.append(outcome)
                    continue
            if result:  # What failed is tried again.
                jobs.forget(name)
        yield from outcomes if len(outcomes) == len(names) else ()


class OnSlurm:
    def __init__(
        self, place: str, request: Request, specs: Sequence[CaseSpec], share: Share, folder: Path
    ) -> None:
        self._place, self._jobs = place, jobs_for(place, request, folder)
        job = job_of(request, specs, folder) | {"share": share_text(share.split(len(specs)))}
        self._specs = {name: spec for spec in specs for name in _names(spec, request)}
        self._tasks = [
            task_for(name, partial(serving.measure_in_job, job | {"keys": [spec.key]}), spec)
            for name, spec in self._specs.items()
        ]

    def stop(self) -> None:
        """When the terminal closes, the jobs go on, and --resume collects them."""
        self._jobs.stop(cancels=not was_hung_up())

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        over_limits: dict[str, dict[CaseSpec, Lost]] = {}  # by their fix
        try:
            for task, result in self._jobs.run(self._tasks, shown(self._place, progress)):
                spec = self._specs[task.name]
                if isinstance(result, Lost) and result.fix:
                    over_limits.setdefault(result.fix, {})[spec] = result
                else:
                    yield _outcome(spec, result)
            for fix, losses in over_limits.items():
                spec, lost = next(iter(losses.items()))
                cause = f"{plural(len(losses), 'case')} failed. For {spec.key}, {lost.reason}."
                yield Outcome(spec, failure=RunError(cause, fix))
        except RequestError as error:
            self._jobs.stop()
            yield Outcome(next(iter(self._specs.values())), failure=error)
