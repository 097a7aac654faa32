"""Keeps a user's module, such as a `statistics.py` beside the script, out of jaxprof's imports.

This module is loaded before that protection begins, so it imports as little as it can.
"""

import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType


class OwnImports:
    """Inside the block, a name that the user's files shadow means the installed module.

    Afterwards it means the user's again. Where nothing is shadowed, nothing is changed.
    """

    def __init__(self, *coming_folders: str) -> None:
        """`coming_folders` are those that Python has yet to put on its path."""
        self._installed = [folder for folder in sys.path if _is_installed(folder)]
        self._users = [folder for folder in sys.path if not _is_installed(folder)]
        self._shadowed = {
            name
            for folder in (*coming_folders, *self._users)
            for name in _modules_in(folder)
            if PathFinder.find_spec(name, self._installed)
            and not self._is_loaded_as_installed(name)
        }
        self._path = sys.path
        self._hidden: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        if self._shadowed:
            self._hidden = self._take_shadowed_modules()
            sys.path = [*self._installed, *self._users]

    def __exit__(self, *exception: object) -> None:
        if self._shadowed:
            self._take_shadowed_modules()
            sys.modules.update(self._hidden)
            sys.path = self._path

    def _is_loaded_as_installed(self, name: str) -> bool:
        """Then the user's file came too late to shadow it, also without jaxprof."""
        return name in sys.modules and _is_installed(
            getattr(sys.modules[name], "__file__", None) or os.__file__
        )

    def _take_shadowed_modules(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules.copy() if name.partition(".")[0] in self._shadowed]
        return {name: sys.modules.pop(name) for name in names}


def put_standard_library_first() -> None:
    """For jaxprof's own process, where PYTHONPATH would come before it."""
    library = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda folder: not folder.startswith(library) or "-packages" in folder)


def _is_installed(folder: str) -> bool:
    return folder.startswith(os.path.dirname(os.__file__)) or "-packages" in folder


def _modules_in(folder: str) -> list[str]:
    """A package that is not named like one of Python's is taken for a copy that the user chose."""
    try:
        names = os.listdir(folder or os.curdir)
    except OSError:
        return []
    packages = [
        name
        for name in sys.stdlib_module_names.intersection(names)
        if os.path.isfile(os.path.join(folder, name, "__init__.py"))
    ]
    files = [name.removesuffix(".py") for name in names if name.endswith(".py")]
    return [name for name in (*files, *packages) if name.isidentifier() and name[:2] != "__"]
