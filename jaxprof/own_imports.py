"""Keeps a user's module, such as a `statistics.py` beside the script, out of jaxprof's imports.

This module is loaded before that protection begins, so it imports as little as it can.
"""

import _thread
import builtins
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType

_installed_modules: dict[str, ModuleType] = {}  # the modules that the user's files shadow


class OwnImports:
    """To this thread's imports, a name that the user's files shadow means the installed module.

    That module is in `sys.modules` only during the import, since other threads may need the user's.
    """

    def __init__(self, *coming_folders: str) -> None:
        """`coming_folders` are the folders that Python has yet to put on its path."""
        self._installed = [folder for folder in sys.path if _is_installed(folder)]
        users = [folder for folder in sys.path if not _is_installed(folder)]
        self._shadowed = {
            name
            for folder in (*coming_folders, *users)
            for name in _modules_in(folder)
            if PathFinder.find_spec(name, self._installed) and not _is_loaded_as_installed(name)
        }
        self._thread, self._usual_import = _thread.get_ident(), builtins.__import__

    def __enter__(self) -> None:
        if self._shadowed:
            builtins.__import__ = self._import

    def __exit__(self, *exception: object) -> None:
        if builtins.__import__ == self._import:
            builtins.__import__ = self._usual_import

    def _import(self, name, globals=None, locals=None, fromlist=(), level=0):  # type: ignore[no-untyped-def]
        package = name.partition(".")[0]
        if level or package not in self._shadowed or _thread.get_ident() != self._thread:
            return self._usual_import(name, globals, locals, fromlist, level)
        users = _take_package(package, sys.modules)
        sys.modules.update(_take_package(package, _installed_modules))
        self._shadowed.remove(package)  # The package's modules import each other as usual.
        try:
            if package not in sys.modules:
                spec = PathFinder.find_spec(package, self._installed)
                assert spec and spec.loader
                sys.modules[package] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules[package])
            return self._usual_import(name, globals, locals, fromlist, level)
        finally:
            self._shadowed.add(package)
            _installed_modules.update(_take_package(package, sys.modules))
            sys.modules.update(users)


def _take_package(package: str, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    names = [name for name in modules.copy() if name.partition(".")[0] == package]
    return {name: modules.pop(name) for name in names}


def _is_loaded_as_installed(name: str) -> bool:
    """If so, the user's file came too late to shadow the module, also without jaxprof."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name in sys.modules and (not file or _is_installed(file))


def put_standard_library_first() -> None:
    """For jaxprof's own process, where PYTHONPATH would come before the standard library."""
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
    return [x for x in (*files, *packages) if x.isidentifier() and not x.startswith("__")]
