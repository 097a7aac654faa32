"""Cases as a task for a worker: what is sent, what runs there, and what comes back."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.sustained import Interim
from jaxprof.results.profile import Case
from jaxprof.runner.executors.outcomes import Outcome, Share
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.runner.new_run import ModelFacts
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.workers.places.local import HERE
from jaxprof.workers.protocol import Failure, Place, Progress, Reply, Site, Task


def task_for(
    specs: Sequence[CaseSpec],
    work: Callable[[Sequence[CaseSpec], Site, Callable[[Reply], None], Progress], None],
    reply: type[Reply],
    *,
    name: str,
    title: str = "",
) -> Task[Reply]:
    """A task that calls `work` with these specs, each holding the model as its place has it."""
    # The place sends the model itself, with the paths that its files have there.
    sent = [replace(spec, model=ModelSpec(None), on=HERE) for spec in specs]
    return Task(
        name=name,
        title=title,
        work=partial(_with_model_of_site, work, sent),
        reply=reply,
        gpus=max(map(_gpus_of, specs)),
        gpus_are_optional=all(spec.device == "auto" for spec in specs),
    )


def _with_model_of_site(
    work: Callable[..., None], specs: Sequence[CaseSpec], site: Site, *arguments: Any
) -> None:
    work([replace(spec, model=site.model) for spec in specs], site, *arguments)


def _gpus_of(spec: CaseSpec) -> int:
    """Without --device, JAX takes a GPU if there is one, so the task asks for one."""
    platform, _, number = spec.device.partition(":")
    is_cpu_forced = spec.model.cpu_devices or os.environ.get("JAX_PLATFORMS") == "cpu"
    if platform == "gpu" or (platform == "auto" and not is_cpu_forced):
        return int(number or 0) + (spec.data_parallel or 1)
    return 0


@dataclass(frozen=True)
class CaseReply:
    """An `Outcome`, as it comes back from a worker."""

    key: str  # of its spec
    case: Case | None = None
    model: ModelFacts | None = None
    failure: Failure | None = None
    interim: Interim | None = None  # if the case is still being measured

    def __post_init__(self) -> None:
        if self.case and not self.model:
            raise ValueError("its case has no model")

    def as_outcome(self, spec: CaseSpec, place: Place | None) -> Outcome:
        """`place` is where it came from, and None for a result that an earlier command left."""
        model, failure = self.model, None
        if model and spec.on != HERE:  # There, the model's name may have had another path.
            model = replace(model, name=str(spec.model.target))
        if model and model.files and place:
            model = replace(model, files=place.files_as_here(model.files))
        if self.failure:
            failure = place.explain(self.failure) if place else self.failure.as_error()
        return Outcome(spec, self.case, failure, model)


def measuring_task(
    specs: Sequence[CaseSpec],
    share: Share,
    *,
    name: str,
    title: str = "",
    sends_interim: bool = False,
) -> Task[CaseReply]:
    work = partial(_measure, share, sends_interim)
    return task_for(specs, work, CaseReply, name=name, title=title)


def job_name(spec: CaseSpec, process: int) -> str:
    """Names the task of one case in one process alike in every command, for --resume."""
    return f"{hashlib.sha256(spec.key.encode()).hexdigest()[:16]}-{process}"


def _measure(
    share: Share,
    sends_interim: bool,
    specs: Sequence[CaseSpec],
    site: Site,
    send: Callable[[CaseReply], None],
    progress: Progress,
) -> None:
    def reply(outcome: Outcome, interim: Interim | None = None) -> None:
        case, model = outcome.case, outcome.model
        send(
            CaseReply(
                key=outcome.spec.key,
                case=case and at_site(case, site),
                model=model and facts_for_sender(model, site),
                failure=Failure.of(outcome.failure) if outcome.failure else None,
                interim=interim,
            )
        )

    for outcome in ThisProcess(progress, share, reply if sends_interim else None).run(specs):
        reply(outcome)


def at_site(case: Case, site: Site) -> Case:
    return replace(case, location=site.location or case.location)


def facts_for_sender(model: ModelFacts, site: Site) -> ModelFacts:
    """Raises RequestError if the site finds that the model was built from other files."""
    return replace(model, files=model.files and site.files_for_sender(model.files))
