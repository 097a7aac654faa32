"""Holds every case of a run to one model: across processes, machines and `--resume`.

The record is saved beside the run, for its owner alone. It has paths and digests of files and of
arguments, any of which may be private, so it is in no output.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NoReturn

from jaxprof.errors import RequestError, first_few
from jaxprof.request import Request
from jaxprof.results.file_format.records import decode
from jaxprof.results.store import RunStore
from jaxprof.results.user_input import expand_user
from jaxprof.runner.option_digests import option_digests
from jaxprof.runner.program_digests import ProgramDigest
from jaxprof.sources.files.file_states import FileState, FilesUsed, state_of, states_of
from jaxprof.sources.files.import_graph import project_of
from jaxprof.sources.files.option_paths import ON_HOST, display_path, given_files, local_path

START_AGAIN = "Drop --resume to start a new run."
_FILE_NAME = "model-record.json"


@dataclass
class SavedRecord:
    """Each file is known by its path from the model's folder, so that a project can be moved."""

    salt: str
    options: dict[str, str] | None  # a digest of each; None if some option can have none
    digests: dict[str, str] = field(default_factory=dict)  # of each file
    elsewhere: set[str] = field(default_factory=set)  # the files that only a host or a node has
    written: set[str] = field(default_factory=set)  # by the model, so they may change
    built: set[str] = field(default_factory=set)  # the variants whose files are all known
    # For each written file, the digests with which the model has found it or left it.
    written_digests: dict[str, set[str]] = field(default_factory=dict)
    programs: dict[str, list[ProgramDigest]] = field(
        default_factory=dict
    )  # by variant and environment


class ModelRecord:
    def __init__(self, request: Request, store: RunStore) -> None:
        """Starts with the files that are known without running the model."""
        project, salt = project_of(request.model), os.urandom(16).hex()
        self._request, self._store = request, store
        self._anchor = project.model_file.resolve().parent if project.model_file else Path.cwd()
        self._record = SavedRecord(salt, option_digests(request, salt))
        self._own_folders = [x.absolute() for x in (store.folder(""), store.jobs_folder(""))]
        self._at_start = self._by_name([*project.modules, *_given_files(request)])
        self._record.digests = _digests_of(self._at_start)
        self._resumed: tuple[str, float] | None = None  # the run's ID, and when it began
        self._is_saved = False
        self._last_added: tuple[FilesUsed, str | None] | None = None

    @property
    def fingerprint(self) -> str | None:
        """A digest of the model's source, inputs and weights. None if it cannot be resumed."""
        if self._record.options is None:
            return None
        digests = sorted(state.digest for state in self._at_start.values())
        return hashlib.sha256(repr(digests).encode()).hexdigest()[:32]

    def save(self, run_id: str) -> None:
        if self._is_saved or self._record.options is None:
            return
        with suppress(OSError):  # Writing reports it, and keeps this mode.
            (self._store.folder(run_id) / _FILE_NAME).touch(0o600)
        content = json.dumps(asdict(self._record), default=sorted)
        self._store.write(run_id, _FILE_NAME, content.encode())
        self._is_saved = True

    def load(self, run_id: str, started: float) -> list[str]:
        """Takes over the record of a run that is resumed. Returns the options that differ."""
        file = self._store.folder(run_id) / _FILE_NAME
        try:
            self._record = decode(SavedRecord, json.loads(file.read_bytes()))
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is damaged"
            cause = f"Run {run_id} cannot be resumed without {file}: {why}."
            raise RequestError(cause, START_AGAIN) from None
        self._resumed = run_id, started
        theirs = self._record.options or {}
        ours = option_digests(self._request, self._record.salt) or {}
        return sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))

    def adopt(self, run_id: str, started: float, unchanged: Iterable[Path]) -> None:
        """For a run without a record. Its other files must be older than the run."""
        self._resumed = run_id, started
        self._record.digests = _digests_of(self._by_name(unchanged))
        self._record.built = {"the saved cases"}
        self._refuse_any(self._new_among(self._at_start, is_all_known=False))
        self._record.digests |= _digests_of(self._at_start)

    def check_files_here(self) -> None:
        """Raises RequestError before anything is built, for the changes that this machine sees."""
        record = self._record
        now = {
            name: state_of(self._path(name)) for name in record.digests.keys() - record.elsewhere
        }
        changed = [name for name, x in now.items() if not x or x.digest != record.digests[name]]
        self._refuse_any([*changed, *self._new_among(self._at_start, is_all_known=True)])

    def check(
        self, used: FilesUsed, programs: Mapping[str, ProgramDigest], place: str | None
    ) -> None:
        """Raises RequestError if a process built another model than those before it.

        `place` is given if the run compares machines, each of which may have files of its own.
        """
        if self._last_added == (used, place) or not self._record.built:
            return  # The first process to build the model says what it is.
        read = self._read_only(used, place)
        new = self._new_among(read, is_all_known=_builds(used, place) <= self._record.built)
        found = {path: state.digest for path, state in used.read.items() if state.is_certain}
        self._refuse_any([*self._changed_among(read), *new, *self._edited_among(found, place)])

        # A build that was cut short leaves a counter as no saved one did. So a file that the model
        # reads and then changes again counts only if the program has changed too, in any number.
        suspects = self._edited_among(used.overwritten, place)
        for variant, program in programs.items():
            for earlier in self._record.programs.get(variant, ()):
                difference = program.difference_from(earlier, compares_machines=bool(place))
                is_comparable = program.environment == earlier.environment
                if difference or (is_comparable and program.scalars != earlier.scalars):
                    self._refuse_any(suspects)
                if difference and place and not self._resumed:
                    refuse_unlike_places(place, difference)
                if difference:
                    self._refuse([difference])

    def add(
        self, used: FilesUsed, programs: Mapping[str, ProgramDigest], place: str | None
    ) -> None:
        """Takes in a build that has passed `check`."""
        if self._last_added == (used, place):
            return
        record, read = self._record, self._read_only(used, place)
        written = record.written | {self._name(path, place) for path in used.written}
        for variant, program in programs.items():
            known = record.programs.setdefault(variant, [])
            if all(each.environment != program.environment for each in known):
                known.append(program)
        for path, digest in (*used.overwritten.items(), *used.left.items()):
            name = self._name(path, place)
            record.written_digests.setdefault(name, set()).add(digest)
        for name, state in read.items():
            is_known = record.digests.get(name) == state.digest
            if not is_known and (name not in record.digests or not record.built):
                record.digests[name] = state.digest
                if not self._is_here(name, state):
                    record.elsewhere.add(name)
        record.digests = {name: x for name, x in record.digests.items() if name not in written}
        record.written, record.built = written, record.built | _builds(used, place)
        self._last_added, self._is_saved = (used, place), False

    def _read_only(self, used: FilesUsed, place: str | None) -> dict[str, FileState]:
        """By name, the files that a build read and that no build has written."""
        written = self._record.written | {self._name(path, place) for path in used.written}
        return {
            name: state
            for path, state in used.read.items()
            if (name := self._name(path, place)) not in written and not self._is_jaxprofs(path)
        }

    def _edited_among(self, found: Mapping[str, str], place: str | None) -> list[str]:
        """The files that a resumed model finds with other contents than it ever gave them.

        Within one command, jobs that run side by side may each write such a file.
        """
        if not self._resumed:
            return []
        known = self._record.written_digests
        digests = {self._name(path, place): digest for path, digest in found.items()}
        return [name for name, x in digests.items() if name in known and x not in known[name]]

    def _changed_among(self, files: Mapping[str, FileState]) -> list[str]:
        """Within one command, a file that the model may not depend on does not end the run."""
        return [
            name
            for name, state in files.items()
            if self._record.digests.get(name, state.digest) != state.digest
            and (state.is_certain or self._resumed)
        ]

    def _new_among(self, files: Mapping[str, FileState], is_all_known: bool) -> list[str]:
        """The files that a resumed model reads and did not read before, other than copies of those.

        Unless `is_all_known`, an old file may be one that only another batch or size needs.
        """
        if not self._resumed:
            return []
        record, (_, started) = self._record, self._resumed
        names, digests = {*record.digests, *record.written}, set(record.digests.values())
        return [
            name
            for name, state in files.items()
            if state.is_certain and name not in names and state.digest not in digests
            if is_all_known or state.modified > started
        ]

    def _by_name(self, paths: Iterable[Path]) -> dict[str, FileState]:
        return {self._name(path): state for path, state in states_of(paths).items()}

    def _is_here(self, name: str, state: FileState) -> bool:
        found = None if name.startswith(ON_HOST) else state_of(self._path(name))
        return found is not None and found.digest == state.digest

    def _is_jaxprofs(self, path: str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self._own_folders)

    def _refuse_any(self, names: Iterable[str]) -> None:
        if changed := sorted(map(self._describe, names)):
            self._refuse(changed)

    def _refuse(self, changed: Sequence[str]) -> NoReturn:
        if self._resumed:
            refuse_to_resume(self._resumed[0], changed)
        raise RequestError(
            f"The model changed while it was being measured: {first_few(changed)}.",
            "Undo that and use --resume, or start a new run.",
        )

    def _describe(self, name: str) -> str:
        if name.startswith(ON_HOST):
            return f"{name.removeprefix(ON_HOST)} on the host"
        path = self._path(name)
        is_gone = name not in self._record.elsewhere and not os.path.lexists(path)
        return f"{display_path(path)} is gone" if is_gone else display_path(path)

    def _name(self, path: str, place: str | None = None) -> str:
        """A file that shares no more than the home folder with the model does not move with it."""
        if path.startswith(ON_HOST):
            return f"{path} ({place})" if place else path
        with suppress(ValueError):  # It is on another drive.
            if not expand_user("~").is_relative_to(os.path.commonpath([path, self._anchor])):
                return os.path.join(os.curdir, os.path.relpath(path, self._anchor))  # noqa: PTH118
        return path

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._anchor / name))


def refuse_to_resume(run_id: str, changed: Sequence[str]) -> NoReturn:
    raise RequestError(
        f"The model has changed since run {run_id}: {first_few(changed)}.",
        f"Undo that, or run this from the same folder as before. {START_AGAIN}",
    )


def refuse_unlike_places(place: str, difference: str) -> NoReturn:
    raise RequestError(
        f"The model on {place} is not the one that was measured elsewhere: {difference}.",
        "Give it the same files and environment variables on each machine, or make a run for each.",
    )


def _builds(used: FilesUsed, place: str | None) -> set[str]:
    return {f"{variant} {place}" for variant in used.variants}


def _digests_of(files: Mapping[str, FileState]) -> dict[str, str]:
    return {name: state.digest for name, state in files.items()}


def _given_files(request: Request) -> list[Path]:
    edge = request.edge
    given = [*edge.calibration, *edge.data]
    if isinstance(edge.preprocess, str):
        given.append(edge.preprocess.rpartition(":")[0])
    texts = [os.fspath(x) for x in given if isinstance(x, (str, os.PathLike))]
    return [*given_files(request.model), *filter(None, map(local_path, texts))]
