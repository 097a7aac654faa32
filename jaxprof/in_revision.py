"""Keeps a process of `--against` inside its copy of the other revision.

Its imports come from that copy, wherever the project is installed from. What git does not track is
linked there from the working tree, and is copied before Python writes to it.
"""

import filecmp
import json
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxprof.code_owner import Owner, owner_of
from jaxprof.errors import RequestError

# Holds, as JSON, the working tree's folder, the copy's, and the names of the revision's packages.
VARIABLE = "JAXPROF_REVISION"
# For each audit event that changes a folder's entries, the positions of its paths,
_CHANGING = {
    **{"os.mkdir": [0], "os.remove": [0], "os.rmdir": [0], "os.rename": [0, 1]},
    **{"os.symlink": [1], "os.link": [1]},
}
# and the events that change, or give another name to, what their first path leads to.
_ALTERING = (
    *("os.truncate", "os.chmod", "os.chown", "os.chflags", "os.utime", "os.link"),
    *("os.setxattr", "os.removexattr"),
)
_WRITING = os.O_WRONLY | os.O_RDWR
_OWN = (Owner.JAXPROF, Owner.BUILT_IN_MODEL)


def enter() -> None:
    """Does nothing in a process that is not for another revision."""
    if text := os.environ.get(VARIABLE):
        tree, copy, *packages = json.loads(text)
        revision = InRevision(Path(tree), Path(copy), packages)
        sys.path[:] = [str(revision.counterpart(each) or each) for each in sys.path]
        sys.meta_path.insert(0, revision)
        sys.addaudithook(revision.on_event)


def check_imports(needs_own_code: bool) -> None:
    """Raises RequestError if the model would be compared with itself."""
    for finder in sys.meta_path:
        if isinstance(finder, InRevision):
            finder.check(needs_own_code)


def lacks(module: str) -> bool:
    """Whether a module that could not be imported belongs to the project, and not to a library."""
    return any(isinstance(each, InRevision) and module in each.lacked for each in sys.meta_path)


def packages_in(copy: Path, start: Path) -> list[str]:
    """The packages that the project would install. `start` is the copy's working folder."""
    homes = (copy, copy / "src", start, start / "src")
    files = (file for home in homes for file in home.glob("*/__init__.py"))
    return sorted({file.parent.name for file in files if file.resolve().is_relative_to(copy)})


class InRevision:
    def __init__(self, tree: Path, copy: Path, packages: Sequence[str]) -> None:
        self._tree, self._copy, self._packages = tree, copy, packages
        self.lacked: set[str] = set()
        self._files_run: set[str] = set()
        self._files_read: set[str] = set()

    def counterpart(self, path: str) -> Path | None:
        """The revision's path for one of the working tree, unless both sides share that."""
        real = Path(path).resolve()
        if not real.is_relative_to(self._tree) or real.is_relative_to(self._copy):
            return None
        own = self._copy / real.relative_to(self._tree)
        return own if own.resolve().is_relative_to(self._copy) else None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """An editable install may find the working tree through a finder of its own."""
        if name.partition(".")[0] == "jaxprof":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if not spec and self._is_the_projects(name, path):
            self.lacked.add(name)
        if spec and spec.has_location and (hidden := self._hidden_by(spec, path)):
            return spec_from_file_location(name, hidden)
        if not (spec and spec.has_location and (own := self.counterpart(str(spec.origin)))):
            return spec
        is_package = spec.submodule_search_locations is not None
        folder = own.parent.parent if is_package else own.parent
        if found := PathFinder.find_spec(name, [str(folder)]):
            return found
        self.lacked.add(name)
        raise ModuleNotFoundError(f"No module named '{name}' in this revision", name=name)

    def _hidden_by(self, spec: ModuleSpec, path: Sequence[str] | None) -> Path | None:
        """The revision's own module, if an untracked one of that name would be found first."""
        found = Path(str(spec.origin))
        real = found.resolve()
        if real.is_relative_to(self._copy) or not real.is_relative_to(self._tree):
            return None
        if owner_of(str(found)) != Owner.USER:  # A virtual environment may lie in the tree.
            return None
        last = spec.name.rpartition(".")[2]
        folders = (Path(each).resolve() for each in path or sys.path)
        files = (x / name for x in folders for name in (f"{last}/__init__.py", f"{last}.py"))
        return next(
            (x for x in files if x.is_file() and x.resolve().is_relative_to(self._copy)), None
        )

    def _is_the_projects(self, name: str, path: Sequence[str] | None) -> bool:
        """Whether a missing module is in a package of the revision, or in the working tree."""
        folders = [Path(each).resolve() for each in path or sys.path]
        own = [each.relative_to(self._copy) for each in folders if each.is_relative_to(self._copy)]
        if path:
            return bool(own)
        return PathFinder.find_spec(name, [str(self._tree / each) for each in own]) is not None

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            self._files_run.add(getattr(arguments[0], "co_filename", "<string>"))
        elif event == "open" and arguments[2] & _WRITING:
            self._unshare(arguments[0], with_itself=True)
        elif event == "open" and not isinstance(arguments[0], int):
            self._files_read.add(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100
        elif event == "sqlite3.connect":
            database = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
            for suffix in ("", "-wal", "-shm", "-journal") if database else ():
                self._unshare(database + suffix, with_itself=True)
        elif event == "shutil.rmtree":
            self._unshare_all(arguments[0])
        elif event in _ALTERING:
            self._unshare(arguments[0], with_itself=True)
        for position in _CHANGING.get(event, ()):
            self._unshare(arguments[position], with_itself=False)

    def _unshare(self, path: Any, with_itself: bool) -> None:
        """Replaces each link into the working tree along a path: a folder's by one of links."""
        if isinstance(path, int):
            return
        whole = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
        if not whole.is_relative_to(self._copy) or "__pycache__" in whole.parts:
            return
        for link in [*reversed(whole.parents), *([whole] if with_itself else [])]:
            if not (link.is_relative_to(self._copy) and link.is_symlink()):
                continue
            if (source := link.resolve()).is_relative_to(self._copy) or not source.exists():
                continue
            link.unlink()
            if source.is_dir():
                link.mkdir()
                for each in source.iterdir():
                    (link / each.name).symlink_to(each)
            else:
                shutil.copy2(source, link)
                self._files_read.discard(str(source))

    def _unshare_all(self, path: Any) -> None:
        """`rmtree` refuses a link to a folder, and removes the links inside one."""
        if not isinstance(path, int) and Path(os.fsdecode(path)).is_dir():
            self._unshare(path, with_itself=True)

    def check(self, needs_own_code: bool) -> None:
        files = [x for x in self._files_run.copy() if owner_of(x) not in (Owner.PYTHON, *_OWN)]
        for file in sorted(filter(os.path.isfile, files)):
            if self.counterpart(file):
                raise RequestError(
                    f"It ran {file} of the working tree, so it would be compared with itself.",
                    "Import that file by its module's name, or by a relative path.",
                )
            if package := self._installed_copy(file):
                raise RequestError(
                    f"It imported an installed copy of {package}, and not the revision's.",
                    "Install the project with `pip install --editable .`, or uninstall it.",
                )
        for file in sorted(filter(os.path.isfile, self._files_read.copy())):
            own = None if owner_of(file) in _OWN else self.counterpart(file)
            if own and own.is_file() and not filecmp.cmp(own, file, shallow=False):
                raise RequestError(
                    f"It read {Path(file).resolve()} of the working tree, and not the revision's "
                    "own version of that file.",
                    "Name the file by a relative path, and make any link to it relative.",
                )
        if needs_own_code and not any(Path(x).resolve().is_relative_to(self._copy) for x in files):
            raise RequestError(
                "None of the model's code is in this repository, so it would be compared with "
                "itself.",
                "Run the command in the model's repository.",
            )

    def _installed_copy(self, file: str) -> str | None:
        package = file.rpartition(f"-packages{os.sep}")[2].partition(os.sep)[0]
        return package if package in self._packages else None
