"""Where a model's name and its weights lead on disk. Neither the model nor JAX is imported."""

import os
import re
from pathlib import Path

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.user_input import expand_user
from jaxprof.sources.catalog import BUILT_INS

FORMS = (
    "Name a built-in network (see `jaxprof models`), file.py:name, package.module:name "
    "or file.tflite."
)
WEIGHT_FORMATS = "Give an Orbax checkpoint's folder, or a .msgpack, .safetensors or .npz file."
WEIGHT_SUFFIXES = (".msgpack", ".npz", ".safetensors")


def import_folders(target: object) -> list[Path]:
    """Where a model finds its neighbours, as it would when run as a script."""
    if not isinstance(target, str) or target in BUILT_INS:
        return []
    location, _ = split_name(target)
    if not is_file(location):
        return [Path.cwd()]
    file = expand_user(location).resolve()
    return [place_in_package(file)[0], file.parent, Path.cwd()]


def split_name(target: str) -> tuple[str, str]:
    """Splits `location:name`. The name is empty for a file that is given without one."""
    location, colon, name = target.rpartition(":")
    if colon and location and not is_file(name):
        return location, name
    if is_file(target):
        return target, ""
    raise RequestError(f"Unknown model '{target}'.", did_you_mean(target, BUILT_INS) + FORMS)


def is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location or "\\" in location


def place_in_package(file: Path) -> tuple[Path, str]:
    """The folder to import a file from, and its dotted name, so that relative imports work."""
    parts = [] if file.stem == "__init__" else [file.stem]
    root = file.parent
    # A folder without __init__.py is a package too, if the file's relative imports reach it.
    is_readable = os.access(file, os.R_OK) and file.is_file()
    source = file.read_text(errors="replace") if is_readable else ""
    depth = max(map(len, re.findall(r"^\s*from\s+(\.+)", source, re.M)), default=0)
    while root.name.isidentifier() and (depth > 0 or (root / "__init__.py").is_file()):
        parts.insert(0, root.name)
        root, depth = root.parent, depth - 1
    return root, ".".join(parts)


def orbax_folder(folder: Path) -> Path:
    """Goes down from a `CheckpointManager`'s folder to the arrays of its latest step."""
    if (folder / "_METADATA").is_file():
        return folder
    inner = [child for child in folder.iterdir() if child.is_dir()]
    if steps := [child for child in inner if re.fullmatch(r"(\w+_)?\d+", child.name)]:
        return orbax_folder(max(steps, key=lambda step: int(step.name.rpartition("_")[2])))
    items = [child for child in inner if (child / "_METADATA").is_file()]
    if len(items) == 1:
        return items[0]
    choices = items or [file for file in folder.iterdir() if file.suffix in WEIGHT_SUFFIXES]
    if choices:
        raise RequestError(
            f"{folder} is not itself a checkpoint.",
            f"Give the one that you mean: {', '.join(map(str, sorted(choices)))}.",
        )
    raise RequestError(f"There is no Orbax checkpoint in {folder}.", WEIGHT_FORMATS)
