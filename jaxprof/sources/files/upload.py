"""Chooses the files that go to another machine with a named model, and those that are held back.

A file that the user names as the model, its weights, an input or with --send always goes. One that
jaxprof finds in the source, in an argument or inside a folder must pass a `PrivacyFilter`.
"""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from jaxprof.errors import RequestError
from jaxprof.results.user_input import exists, expand_user
from jaxprof.sources.files.import_graph import LARGEST_NAMED, Project, project_of
from jaxprof.sources.files.lookups import Lookup
from jaxprof.sources.files.option_paths import (
    ON_HOST,
    absolute,
    argument_paths,
    display_path,
    files_at,
    given_paths,
)
from jaxprof.sources.files.privacy import PrivacyFilter, Readers, Reason, readers_of
from jaxprof.sources.model_spec import ModelSpec

_MOST_FILES = 20_000


@dataclass
class ModelFiles:
    """Every path is absolute."""

    roots: list[Path]  # the folders that the model's imports start from
    modules: list[Path] = field(default_factory=list)  # none for an installed or a host's model
    data: dict[Path, list[Path]] = field(default_factory=dict)  # each file or folder's files
    held_back: dict[Path, Reason] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)  # in the folders of `data`, even if empty
    done_without: list[Path] = field(default_factory=list)  # named by --send host:PATH
    # For a file in a copy of the project: the path that the user knows it by.
    original: Callable[[Path], Path] = Path

    def display(self, path: Path) -> str:
        return display_path(self.original(path))

    @property
    def files(self) -> list[Path]:
        data = (file for files in self.data.values() for file in files)
        return list(dict.fromkeys([*self.modules, *data]))

    @cached_property
    def copied(self) -> set[Path]:
        """The files and folders that the host has a copy of."""
        own = (*self.files, *self.folders, Path.cwd())
        return {path for each in own for path in (each, *each.parents)}

    def missed_by(self, lookup: Lookup) -> Iterator[Path]:
        """What the model would have found on this machine, and did not find on the host."""
        project = [*self.roots, Path.cwd()]
        for text in glob.iglob(lookup.pattern, recursive=True):  # noqa: PTH207
            path = Path(text).absolute()
            if not path.exists() or _is_pythons_own(path) or _is_in_any(path, self.done_without):
                continue
            if lookup.is_in_copy:
                if path not in self.copied:
                    yield path
            elif _is_in_any(self.original(path), project):
                yield path


@dataclass(frozen=True)
class ProjectCopy:
    """Another version of the model's project, which goes to a place beside the model."""

    model: ModelSpec  # which holds only plain values
    folder: Path  # that its relative paths start from
    list_files: Callable[[], ModelFiles]  # called only for a place that cannot see them


def _is_in_any(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _is_pythons_own(path: Path) -> bool:
    """Whether the path is, or is inside, a cache of bytecode or a virtual environment."""
    return "__pycache__" in path.parts or any(
        exists(folder / "pyvenv.cfg")
        for folder in (path, *path.parents)
        if not Path.cwd().is_relative_to(folder)
    )


def files_of(
    model: ModelSpec, extra: Sequence[str] = (), original: Callable[[Path], Path] = Path
) -> ModelFiles:
    """`extra` has the files and folders of --send. `original` is for a copy of the project."""
    project = project_of(model)
    found = ModelFiles(project.roots, original=original)
    try:
        for text in extra:
            if text.startswith(ON_HOST):
                found.done_without.append(absolute(expand_user(text.removeprefix(ON_HOST))))
                continue
            if not exists(text):
                raise RequestError(
                    f"There is no {text} to send.", "Give --send a file or a folder."
                )
            _add_named(found, absolute(expand_user(text)), is_checkpoint=False)
        for path in given_paths(model):
            _add_named(found, path, is_checkpoint=True)
        _add_discovered(found, project, model)
    except OSError as error:
        cause = f"Cannot read {error.filename} to send it: {error.strerror}."
        raise RequestError(cause, "Check its permissions.") from error
    for file in found.files:
        found.held_back.pop(file, None)
    return found


def files_with_copy(model: ModelSpec, extra: Sequence[str], copy: ProjectCopy) -> ModelFiles:
    """The model's files and the copy's. --send may name a file that only the copy has."""
    theirs = copy.list_files()
    in_copy = set(map(theirs.original, theirs.data))
    own = files_of(
        model, [x for x in extra if exists(x) or absolute(expand_user(x)) not in in_copy]
    )
    return ModelFiles(
        # Imports start from the originals, and a process in the copy is led from there to its own.
        list(dict.fromkeys([*own.roots, *map(theirs.original, theirs.roots)])),
        [*own.modules, *theirs.modules],
        own.data | theirs.data,
        own.held_back | theirs.held_back,
        [*own.folders, *theirs.folders, copy.folder],
        [*own.done_without, *theirs.done_without],
        theirs.original,
    )


def _with_originals(found: ModelFiles, *folders: Path) -> list[Path]:
    """A link from a copy of the project to the original does not lead out of the project."""
    return [*folders, *map(found.original, folders)]


def _add_named(found: ModelFiles, path: Path, is_checkpoint: bool) -> None:
    if not path.is_dir():
        found.data[path] = [path]
        return
    if Path.home().resolve().is_relative_to(path.resolve()):
        cause = f"{path} holds your whole home folder, so it is not sent."
        raise RequestError(cause, "Name the files or folders in it that the model needs.")
    roots = _with_originals(found, *found.roots, Path.cwd(), path)
    if is_checkpoint:
        # In Hugging Face's cache, each file of a checkpoint is a link into one folder of blobs.
        metadata = (path / "_METADATA").resolve()
        privacy = PrivacyFilter([*roots, metadata.parent], min(readers_of(metadata), Readers.GROUP))
    else:
        # If only their owner can read any of a folder's files, the mode singles out none of them.
        inside = _files_inside(path, PrivacyFilter(roots, Readers.OWNER), ModelFiles([]))
        privacy = PrivacyFilter(roots, max(map(readers_of, inside), default=Readers.GROUP))
    found.data[path] = _files_inside(path, privacy, found)


def _files_inside(folder: Path, privacy: PrivacyFilter, found: ModelFiles) -> list[Path]:
    """Notes in `found` the folders that go, and what is held back."""

    def is_wanted(path: Path) -> bool:
        if path.name == "__pycache__" or exists(path / "pyvenv.cfg"):
            return False
        if reason := privacy.reason_to_hold_back(path):
            found.held_back[path] = reason
        elif path.is_dir():
            found.folders.append(path)
        return not reason

    found.folders.append(folder)
    files = list(islice(files_at(folder, is_wanted), _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        cause = f"{folder} holds over {_MOST_FILES:,} files, which is too many to send."
        raise RequestError(cause, f"Copy it to the host, and name it there as {ON_HOST}PATH.")
    return files


def _add_discovered(found: ModelFiles, project: Project, model: ModelSpec) -> None:
    """Adds the modules that the source imports, and the files that it or an argument names."""
    allowed = {file.resolve() for file in found.files}
    if project.model_file:
        allowed.add(project.model_file.resolve())
    roots = _with_originals(found, *project.roots, Path.cwd())
    # Under a umask of 077 the model's own file is private, and then a mode singles out no file.
    readers = readers_of(project.model_file) if project.model_file else Readers.GROUP
    for_code = PrivacyFilter(roots, readers)
    for_data = PrivacyFilter(roots, readers, expects_code=False)

    def may_go(file: Path, reason: Reason | None) -> bool:
        if reason and file.resolve() not in allowed:
            found.held_back[file] = reason
            return False
        return True

    found.modules = [x for x in project.modules if may_go(x, for_code.reason_to_hold_back(x))]
    for file in project.data:
        if file not in project.modules and may_go(file, for_data.reason_to_hold_back(file)):
            found.data[file] = [file]
    for file in project.other_data:
        is_large = file.stat().st_size > LARGEST_NAMED
        usual_reason = Reason.LARGE if is_large else Reason.OUTSIDE
        if may_go(file, for_data.reason_to_hold_back(file) or usual_reason):
            found.data[file] = [file]
    for as_written, file in argument_paths(model).items():
        if may_go(as_written, for_data.reason_to_hold_back(as_written)):
            found.data[file] = [file]
