"""Notes the files that a model reads and writes while it is imported, built and traced.

Reading the source cannot find a computed name or a changed `sys.path`, so the files are watched.
"""

import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from jaxprof.code_owner import FRAMEWORKS, Owner, is_installed, owner_of
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.files.audit_events import (
    GLOBS,
    LISTINGS,
    OPENS_TO_WRITE,
    add_listener,
    auditing_native_opens,
    is_for_the_model,
    is_the_importer,
    module_attribute,
    remove_listener,
    stack_of,
)
from jaxprof.sources.files.file_states import FileState, FilesUsed, stamp_of, state_of, states_of
from jaxprof.sources.files.import_graph import project_of
from jaxprof.sources.files.option_paths import absolute, argument_paths, files_at, given_files
from jaxprof.sources.locations import is_file, split_name
from jaxprof.sources.model_spec import ModelSpec, Variant

# A module opens its files only when it is first imported, so each build of a model hands on what it
# read and wrote. The keys are the working folder and the model's name.
_last_builds: dict[tuple[Path, str], FilesUsed] = {}


class FileWatch:
    """Reads count within `building`, and writes until `close`, since a callback may keep a log."""

    def __init__(self, model: ModelSpec) -> None:
        self._model, self._variants = model, list[str]()
        self._target, self._start_folder = os.fspath(model.target), Path.cwd()
        self._is_building = False
        self._opened: dict[Path, tuple[int, int, int]] = {}  # each file's stamp when it was opened
        self._certain: set[Path] = set()
        self._listed: set[Path] = set()
        self._written: dict[Path, FileState | None] = {}  # what the model had read there before
        self._states: dict[str, FileState] = {}
        self._package: str | None = None  # if the model is named as a module

    @contextmanager
    def building(self, variants: Iterable[Variant]) -> Iterator[None]:
        self._variants = [*self._variants, *map(repr, variants)]
        given, named = given_files(self._model), self._named_in_source()
        if self._target in BUILT_INS:  # A built-in network reads no file of its own.
            yield
            self._states = _uncertain(_framework_versions()) | states_of(given)
            return
        location, _ = split_name(self._target)
        self._package = None if is_file(location) else location.partition(".")[0]
        possible = states_of([*named, *self._imported_earlier()])
        with self._listening():
            yield
        key = self._start_folder, self._target
        earlier = _last_builds.get(key, FilesUsed(read={}, written=[], variants=[]))
        logs = [x for x in map(Path, earlier.written) if x.is_file() and x not in self._opened]
        self._written = dict.fromkeys(logs) | self._written
        self._states = _uncertain(earlier.read) | self._hash_what_was_read()
        _last_builds[key] = self.files_used()
        self._states = (
            _uncertain(possible | _framework_versions()) | self._states | states_of(given)
        )

    def close(self) -> None:
        remove_listener(self)

    def files_used(self) -> FilesUsed:
        """A file that the model read and then left unchanged does not count as written."""
        written = [
            path
            for path, before in list(self._written.items())
            if not (before and (now := state_of(path)) and now.digest == before.digest)
        ]
        # Compiled code may have filled a folder that the model made, as Orbax does.
        written += [file for path in written if path.is_dir() for file in files_at(path)]
        real = {path.resolve() for path in written}
        changed = {*real, *(folder for path in real for folder in path.parents)}
        dropped = [name for name in self._states if changed and Path(name).resolve() in changed]
        read = {name: self._states[name] for name in sorted(self._states.keys() - dropped)}
        remaining = {str(path) for path in written if os.path.lexists(path)}
        overwritten = {
            str(path): before.digest
            for path in written
            if (before := self._written.get(path)) and path in self._certain
        }
        left = {name: x.digest for name, x in states_of(filter(Path.is_file, written)).items()}
        return FilesUsed(
            read=read,
            written=sorted(remaining.union(dropped)),
            variants=self._variants,
            overwritten=overwritten,
            left=left,
        )

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event in GLOBS:  # The folders that a glob lists have events of their own.
            return
        name = arguments[1] if event in ("import", "os.rename") else arguments[0]
        if not isinstance(name, (str, bytes, os.PathLike)):  # a descriptor, or the working folder
            return
        path = absolute(Path(os.fsdecode(name)))
        if event == "os.mkdir":
            if not path.exists():
                self._note_write(path)
        elif event == "os.rename":
            self._note_write(path)
        elif event in LISTINGS:
            self._note_listing(path, frame)
        elif event == "open" and arguments[2] & OPENS_TO_WRITE:
            self._note_write(path)
        else:
            self._note_read(path, frame)
            if event == "sqlite3.connect" or (event == "open" and arguments[2] & os.O_RDWR):
                self._note_write(path)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        add_listener(self)
        self._is_building = True
        try:
            with auditing_native_opens():
                yield
        finally:
            self._is_building = False

    def _named_in_source(self) -> list[Path]:
        """The files that the source or an argument names, which compiled code could open unseen."""
        project = project_of(self._model)
        named = [*project.data, *project.other_data, *argument_paths(self._model).values()]
        # A log grows from run to run, which is no change to the model.
        return [file for file in named if file.suffix != ".log" and not _is_unwatched(file)]

    def _note_write(self, path: Path) -> None:
        """Once the model is built, most writes are jaxprof's own, and only some can matter."""
        matters = self._is_building or str(path) in self._states or path.parent in self._listed
        if matters and path not in self._written and "__pycache__" not in path.parts:
            self._written[path] = state_of(path) if path in self._opened else None

    def _note_listing(self, folder: Path, frame: FrameType) -> None:
        """Skips the folders that hold the model or the user's work, where files come and go."""
        if not self._is_building or _is_unwatched(folder) or is_the_importer(frame):
            return
        homes = (self._start_folder, *map(Path, filter(None, sys.path)))
        if not any(home.is_relative_to(folder) for home in homes) and is_for_the_model(frame):
            self._listed.add(folder)

    def _note_read(self, path: Path, frame: FrameType) -> None:
        if not self._is_building:
            return
        is_module = is_the_importer(frame)
        if is_module and path.suffix == ".pyc":
            with suppress(ValueError):  # The bytecode has no source.
                path = Path(importlib.util.source_from_cache(str(path)))
        if path in self._certain or _is_unwatched(path) or not is_for_the_model(frame, is_module):
            return
        if path.is_file():
            self._opened[path] = stamp_of(path.stat())
            if self._is_own(path) and not self._is_importing_a_package(frame):
                self._certain.add(path)

    def _is_own(self, path: Path) -> bool:
        """Whether the path is the user's, or is in the installed package that holds the model."""
        is_in_package = self._package in path.parts or f"{self._package}.py" in path.parts
        return is_in_package or not is_installed(path)

    def _is_importing_a_package(self, frame: FrameType) -> bool:
        """What an installed package reads as it loads, such as its settings, differs by machine."""
        loading = (each.f_code for each in stack_of(frame) if each.f_code.co_name == "<module>")
        innermost = next(loading, None)
        return innermost is not None and not self._is_own(Path(innermost.co_filename))

    def _hash_what_was_read(self) -> dict[str, FileState]:
        # Orbax reads this file in Python, and the arrays beside it in C++.
        checkpoints = [path.parent for path in self._opened if path.name == "_METADATA"]
        arrays = [file for folder in checkpoints for file in files_at(folder)]
        certain = {*self._certain, *arrays, *filter(self._is_own, self._listed)}
        others = {*self._opened, *self._listed} - certain
        states = _uncertain(states_of(others)) | states_of(certain)
        for path, stamp in self._opened.items():
            with suppress(OSError, KeyError):  # The model has removed the file.
                if stamp != stamp_of(path.stat()) and path not in self._written:
                    # The file was edited after the model read it, so no later state may match.
                    states[str(path)] = replace(states[str(path)], digest=f"edited:{stamp}")
        return states

    def _imported_earlier(self) -> Iterator[Path]:
        """A Python program may have imported parts of the model before it called jaxprof."""
        for name, module in list(sys.modules.items()):
            file = module_attribute(module, "__file__")
            if not isinstance(file, str) or name.startswith("__") or self._is_other_packages(file):
                continue
            if not _is_unwatched(file) and self._is_own(path := absolute(Path(file))):
                yield path

    def _is_other_packages(self, file: str) -> bool:
        """Rules out most of a process's modules by their text, without making a path of each."""
        may_be_own = ".." in file or bool(self._package and self._package in file)
        return not may_be_own and is_installed(file)


def _framework_versions() -> dict[str, FileState]:
    """The version of JAX or of a framework stands for its thousands of files."""
    modules = (vars(sys.modules[name]) for name in FRAMEWORKS if sys.modules.get(name))
    return {
        str(Path(names["__file__"]).parent): FileState(f"version:{names.get('__version__')}", 0.0)
        for names in modules
        if names.get("__file__")
    }


def _uncertain(states: dict[str, FileState]) -> dict[str, FileState]:
    return {path: replace(state, is_certain=False) for path, state in states.items()}


def _is_unwatched(path: Path | str) -> bool:
    """Whether the path belongs to Python, JAX, a framework, jaxprof or the kernel."""
    is_kernels = f"{path}{os.sep}".startswith(("/proc/", "/sys/"))
    return is_kernels or owner_of(path) not in (Owner.USER, Owner.INSTALLED)
