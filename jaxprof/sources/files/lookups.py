"""On a host: notes the paths that a model looks for while it is imported, built and traced.

A model may fall back on a default when it does not find a file, and is then another model. Only
the sender can tell whether a path that the host lacks exists on the sending machine.
"""

import functools
import glob
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from jaxprof.code_owner import is_installed
from jaxprof.sources.files.audit_events import (
    GLOBS,
    LISTINGS,
    OPENS_TO_WRITE,
    is_for_the_model,
    is_the_importer,
    listening,
    module_of,
    rebind,
    stack_of,
)

# The folder below which the host has the sender's files. An environment variable also
# reaches a process that builds the model apart, as `tune` has.
ROOT_VARIABLE = "JAXPROF_SENT_ROOT"
_JOURNAL = ".jaxprof-lookups"
# Python raises no audit event for these. `os.path.exists`, `Path.is_file` and the like call them.
_PROBES = ("stat", "lstat", "access")
# These functions of the standard library look at paths that their caller has not asked about.
_INCIDENTAL = ("realpath", "resolve", "makedirs", "mkdir", "glob", "rglob")
_GLOBBING = ("glob", "pathlib")
_IMPORTING = ("importlib", "_frozen_importlib", "jaxprof")


@dataclass(frozen=True)
class Lookup:
    pattern: str  # for `glob`, as the sender would write it
    is_in_copy: bool  # If not, the model looked in the host's own folders, where nothing is sent.


def journal_in(root: str) -> Path:
    """The file to which each build adds its lookups, as one line of JSON."""
    return Path(root, _JOURNAL)


@contextmanager
def noting_lookups(target: object) -> Iterator[None]:
    """Does nothing unless this process is on a host. A build that fails is noted too."""
    if not (root := os.environ.get(ROOT_VARIABLE)):
        yield
        return
    watch = _LookupWatch(root, package=str(target).partition(":")[0].partition(".")[0])
    try:
        with listening(watch), _reporting_probes(watch.note), _finding_last(watch):
            yield
    finally:
        with journal_in(root).open("a") as journal:
            print(json.dumps(list(map(asdict, watch.lookups()))), file=journal)


class _LookupWatch:
    def __init__(self, root: str, package: str) -> None:
        self._root, self._package = root, package
        self._patterns: dict[str, Lookup] = {}  # by the pattern on this machine
        self._read: set[str] = set()
        self._written: set[str] = set()

    def lookups(self) -> list[Lookup]:
        """Leaves out a log or a folder that the model looked for, made, and never read."""
        outputs = {
            glob.escape(path)
            for path in self._written
            if not any(f"{read}/".startswith(f"{path}/") for read in self._read)
        }
        return [lookup for pattern, lookup in self._patterns.items() if pattern not in outputs]

    def on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        name = arguments[1] if event == "os.rename" else arguments[0]
        if event in LISTINGS:
            self.note(name or os.curdir, frame, "*")
        elif event == "glob.glob/2":
            pattern = os.fsdecode(name) if arguments[1] else os.fsdecode(name).replace("**", "*")
            self.note(arguments[2] or os.curdir, _caller(frame, _GLOBBING), pattern)
        elif event in GLOBS:
            below = "**/" if event.endswith("rglob") else ""
            self.note(name, _caller(frame, _GLOBBING), f"{below}{arguments[1]}")
        elif event == "import" or isinstance(name, int) or name is None:
            return
        elif event in ("os.mkdir", "os.rename") or (
            event == "open" and arguments[2] & (OPENS_TO_WRITE | os.O_APPEND)
        ):
            self._written.add(_normalized(name))
        else:
            self._read.add(_normalized(name))
            self.note(name, frame)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        """As the last finder of `sys.meta_path`, this watch is asked for each missing module."""
        caller, module = _caller(sys._getframe(1), _IMPORTING), name.rpartition(".")[2]
        if not (caller and self._is_the_models(caller)):
            return
        for folder in map(_normalized, path or sys.path):
            if Path(folder).is_relative_to(self._root):
                self.note(folder, caller, f"{module}.py")
                self.note(folder, caller, f"{module}/*.py")

    def note(self, name: Any, frame: FrameType | None, pattern: str = "") -> None:
        """Takes a path, or a folder and a pattern inside it."""
        if isinstance(name, int) or not frame or not self._is_asked_by_the_model(frame):
            return
        if os.path.isabs(pattern):  # noqa: PTH117
            name = os.sep
        path = _normalized(name)
        if path in self._written and not pattern:  # The model finds its own work there.
            return
        here = os.path.normpath(Path(glob.escape(path), pattern))
        if here.startswith(glob.escape(self._root) + os.sep):
            self._patterns[here] = Lookup(here.removeprefix(glob.escape(self._root)), True)
        elif here not in self._patterns and not next(glob.iglob(here, recursive=True), None):  # noqa: PTH207
            as_written = os.path.normpath(Path(glob.escape(os.fsdecode(name)), pattern))
            self._patterns[here] = Lookup(as_written, False)

    def _is_asked_by_the_model(self, frame: FrameType) -> bool:
        """Whether the model asked, directly or through a library, and not a loading package."""
        if is_the_importer(frame) or not is_for_the_model(frame):
            return False
        for each in stack_of(frame):
            if self._is_the_models(each):
                return True
            module, function = module_of(each).partition(".")[0], each.f_code.co_name
            is_incidental = module in sys.stdlib_module_names and function in _INCIDENTAL
            is_a_watch = module == "jaxprof" and function in ("on_event", "note")
            if is_incidental or is_a_watch or module == "glob" or function == "<module>":
                return False
        return False

    def _is_the_models(self, frame: FrameType) -> bool:
        file = Path(frame.f_code.co_filename)
        if is_installed(file) and module_of(frame).partition(".")[0] == self._package:
            return True
        return file.is_relative_to(self._root) or _is_relative_source(file)


def _caller(frame: FrameType, packages: Sequence[str]) -> FrameType | None:
    """The innermost frame that is in none of these packages."""
    frames = stack_of(frame)
    return next((x for x in frames if module_of(x).partition(".")[0] not in packages), None)


def _is_relative_source(file: Path) -> bool:
    """Whether the file was run with `runpy`, or imported from a relative `sys.path`."""
    return file.suffix == ".py" and not file.is_absolute()


def _normalized(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name))  # noqa: PTH100


@contextmanager
def _finding_last(finder: _LookupWatch) -> Iterator[None]:
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


@contextmanager
def _reporting_probes(report: Callable[[Any, FrameType], None]) -> Iterator[None]:
    with ExitStack() as undo:
        for name in _PROBES:
            original = getattr(os, name)
            wrapped = _wrap_probe(original, report)
            # `shutil` tells by these sets what a function can do.
            for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if original in supporting:
                    supporting.add(wrapped)
            setattr(os, name, wrapped)
            undo.callback(rebind, name, wrapped, original)
        yield


def _wrap_probe(
    probe: Callable[..., Any], report: Callable[[Any, FrameType], None]
) -> Callable[..., Any]:
    @functools.wraps(probe)
    def wrapped(path: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(OSError, TypeError, ValueError):  # The probe itself reports the error.
            report(path, sys._getframe(1))
        return probe(path, *args, **kwargs)

    # A class that keeps `os.stat` as an attribute must not get a method.
    return staticmethod(wrapped)
