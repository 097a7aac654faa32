"""What a run records beside its times: the model, the settings, the machine and the versions."""

import sys
from dataclasses import dataclass, field, replace
from datetime import datetime

from jaxprof.request import Request
from jaxprof.results.machine import machine_facts, versions_in_use
from jaxprof.results.profile import Case, Profile
from jaxprof.runner.programs import Program
from jaxprof.sources.file_states import FilesUsed
from jaxprof.sources.models_of_run import Models


@dataclass(frozen=True)
class ModelFacts:
    """What is known only in the process that loaded the model."""

    name: str
    settings: dict[str, str]
    files: FilesUsed | None = None  # if the model's spec asks for them
    programs: dict[str, Program] = field(default_factory=dict)  # of each variant, beside `files`


def model_facts(models: Models) -> ModelFacts:
    name, jax = models.name, sys.modules.get("jax")  # A model may set the precision as it loads.
    precision = jax and jax.config.values["jax_default_matmul_precision"]
    settings = {"matmul_precision": str(precision)} if precision else {}
    return ModelFacts(name, settings, files_used(models))


def files_used(models: Models) -> FilesUsed | None:
    return models.file_watch.files_used() if models.file_watch else None


def with_this_machine(case: Case) -> Case:
    """Unless its back end ran it on another."""
    return replace(case, machine=case.machine or machine_facts(), versions=versions_in_use())


def new_run(request: Request, model: ModelFacts, first: Case, started: datetime) -> Profile:
    return Profile(
        model.name,
        [],
        created=started.isoformat(timespec="seconds"),
        command=request.command,
        settings=request.settings() | model.settings,
        versions=first.versions,
        machine=(first.machine if request.remote.places else None) or machine_facts(),
    )
