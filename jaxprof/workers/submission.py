"""Holds a queued job to the model that was submitted: the user may edit it while the job waits."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxprof.errors import RequestError, first_few
from jaxprof.sources.files.file_states import FileState, FilesUsed, states_of
from jaxprof.sources.files.import_graph import project_of
from jaxprof.sources.files.option_paths import argument_paths, display_path, given_files
from jaxprof.sources.model_spec import ModelSpec


@dataclass(frozen=True)
class Submission:
    """The digests of a model's files, by their paths, when a cluster's job was submitted."""

    required: Mapping[str, str]  # its source, inputs and weights
    named: Mapping[str, str]  # other files that its source or its arguments name
    time: float


def submission_of(model: ModelSpec) -> Submission:
    project = project_of(model)
    required = _digests([*project.modules, *given_files(model)])
    named = _digests([*project.data, *argument_paths(model).values()])
    return Submission(required, named, time.time())


def check_before_building(submission: Submission, model: ModelSpec) -> None:
    """Data must wait until the model is built: only then is it known which files are its logs."""
    before = submission.required
    now = _digests([*map(Path, before), *given_files(model)])
    _refuse_any(path for path in {*before, *now} if before.get(path) != now.get(path))


def check_files_used(submission: Submission, used: FilesUsed) -> None:
    digests = {**submission.named, **submission.required}

    def has_changed(path: str, state: FileState) -> bool:
        if path in digests:
            return state.digest != digests[path]
        # A data file that is newer than the job may be a cache that another job has written.
        return path.endswith(".py") and submission.time < state.modified <= time.time()

    _refuse_any(path for path, x in used.read.items() if x.is_certain and has_changed(path, x))


def _digests(paths: Iterable[Path]) -> dict[str, str]:
    return {path: state.digest for path, state in states_of(paths).items()}


def _refuse_any(paths: Iterable[str]) -> None:
    if changed := sorted(display_path(Path(path)) for path in paths):
        raise RequestError(
            f"The model has changed since the job was submitted: {first_few(changed)}.",
            "Do not edit its files until the run ends, and keep them where the nodes can see them.",
        )
