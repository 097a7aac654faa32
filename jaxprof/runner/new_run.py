"""What a run records beside its times: the model, the settings, the machine and the versions."""

import sys
from dataclasses import dataclass, field, replace
from datetime import datetime

from jaxprof.analysis.fixes import with_fixes
from jaxprof.analysis.trust import assess
from jaxprof.analysis.usage import assume_watts
from jaxprof.request import Request
from jaxprof.results.drift import without_drift
from jaxprof.results.machine import machine_facts, versions_in_use
from jaxprof.results.profile import Case, Notice, Profile
from jaxprof.runner.program_digests import ProgramDigest
from jaxprof.sources.files.file_states import FilesUsed
from jaxprof.sources.models_of_run import Models


@dataclass(frozen=True)
class ModelFacts:
    """What is known only in the process that loaded the model."""

    name: str
    settings: dict[str, str]
    files: FilesUsed | None = None  # if the model's spec asks for them
    programs: dict[str, ProgramDigest] = field(
        default_factory=dict
    )  # of each variant, beside `files`


def model_facts(models: Models) -> ModelFacts:
    name, jax = models.name, sys.modules.get("jax")  # A model may set the precision as it loads.
    precision = jax and jax.config.values["jax_default_matmul_precision"]
    settings = {"matmul_precision": str(precision)} if precision else {}
    return ModelFacts(name, settings, files_used(models))


def files_used(models: Models) -> FilesUsed | None:
    return models.file_watch.files_used() if models.file_watch else None


def with_this_machine(case: Case) -> Case:
    """Records the versions in use, and this machine unless the case ran on another."""
    return replace(case, machine=case.machine or machine_facts(), versions=versions_in_use())


def finish_case(case: Case, assumed_watts: float | None) -> Case:
    """Adds the marks and warnings that every back end's cases get."""
    case = assume_watts(case, assumed_watts)
    if not case.out_of_memory:
        return with_fixes(assess(without_drift(case)))
    message = f"Out of memory, so it was left out: {case.out_of_memory}"
    advice = "Try a smaller type, or a device with more memory."
    return replace(case, warnings=[*case.warnings, Notice("out-of-memory", message, advice)])


def new_run(model: ModelFacts, first: Case, started: datetime) -> Profile:
    """A run without cases, as the machine that measures it knows it."""
    return Profile(
        model.name,
        [],
        created=started.isoformat(timespec="seconds"),
        settings=model.settings,
        versions=first.versions,
        machine=machine_facts(),
    )


def as_requested(run: Profile, request: Request) -> Profile:
    """Adds the command and the options, which only the machine that the user is at knows."""
    return replace(run, command=request.command, settings=request.settings() | run.settings)
