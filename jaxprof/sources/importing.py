"""Finds the object that `squeezenet`, `file.py:name` or `package.module:name` stands for."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.user_input import expand_user
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.locations import FORMS, import_folders, is_file, place_in_package, split_name
from jaxprof.sources.model_errors import reporting_model_errors
from jaxprof.sources.scripts import refuse_script


def import_target(target: str) -> Any:
    if target in BUILT_INS:
        return getattr(
            importlib.import_module(f"jaxprof.models.{target}"), BUILT_INS[target].class_name
        )

    location, name = split_name(target)
    if is_file(location):
        refuse_script(expand_user(location), name, location, is_module=False)
        module = _import_file(expand_user(location))
    else:
        module = _import_module(location)
        refuse_script(Path(getattr(module, "__file__", None) or ""), name, location, is_module=True)
    if not name:
        defined = _defined_in(module)
        example = f"{location}:{defined[-1] if defined else 'Model'}"
        raise RequestError(
            f"'{target}' does not say which object is the model.",
            f"Add its name, as in {example}. {_describe_definitions(defined)}",
        )
    found: Any = module
    for attribute in name.split("."):
        with reporting_model_errors(f"Reading '{name}' from {location}"):
            missing = not hasattr(found, attribute)
        if missing:
            defined = _defined_in(module) if found is module else dir(found)
            raise RequestError(
                f"{location} has no '{name}'.",
                did_you_mean(attribute, defined) + _describe_definitions(_defined_in(module)),
            )
        found = getattr(found, attribute)
    return found


@contextmanager
def import_path(target: object) -> Iterator[None]:
    """Lets a model import its neighbours, at any time, as it could when run as a script."""
    folders = list(map(str, import_folders(target)))
    arguments = sys.argv
    if folders:
        sys.argv = arguments[:1]  # The model's file must not parse jaxprof's own arguments.
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.argv = arguments
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        siblings = [str(path) for path in file.parent.glob("*.py")]
        raise RequestError(f"There is no file {file}.", did_you_mean(str(file), siblings) + FORMS)
    if file.suffix != ".py":
        raise RequestError(f"{file} is not a Python file.", FORMS)

    shown, file = file, file.resolve()
    _, name = place_in_package(file)
    if package := name.rpartition(".")[0]:  # The package may import the file itself.
        with reporting_model_errors(f"Importing {shown}"):
            importlib.import_module(package)
    loaded = sys.modules.get(name)
    if loaded and getattr(loaded, "__file__", None) == str(file):
        return loaded
    if loaded:  # A file called random.py must not replace the module of that name.
        name = f"{name}_{abs(hash(file))}"
    module_spec = importlib.util.spec_from_file_location(name, file)
    assert module_spec and module_spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    try:
        with reporting_model_errors(f"Importing {shown}"):
            module_spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def _import_module(name: str) -> ModuleType:
    with reporting_model_errors(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise RequestError(
        f"There is no module '{name}' to import.",
        "Install it beside jaxprof, or give the file's path, as in path/to/file.py:name.",
    )


def _defined_in(module: ModuleType) -> list[str]:
    def is_own(value: object) -> bool:
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        return not is_definition or str(value.__module__).startswith(module.__name__)

    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and callable(value) and is_own(value)
    ]


def _describe_definitions(names: list[str]) -> str:
    if not names:
        return "It defines no class or function."
    return f"It defines: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
