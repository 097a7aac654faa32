"""Finds the archives of nsys-jax at a path, among whatever else a job's folder holds."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path

from jaxprof.results.user_input import exists

RANGES_FOLDER = "nvtx_gpu_proj_trace"


def is_archive(path: Path) -> bool:
    """A zip file, or the folder that nsys-jax's was unpacked to."""
    if path.suffix.lower() == ".zip" or exists(path / RANGES_FOLDER):
        return True
    with suppress(OSError):
        if path.is_file():  # Reading a pipe would take its start away.
            with path.open("rb") as stream:
                return stream.read(4) == b"PK\x03\x04"
    return False


def archives_below(top: Path) -> list[Path]:
    found = []
    for folder, folders, files in os.walk(top):
        here = Path(folder)
        # Further down, opening every file to see whether it is a zip file would take too long.
        files = [name for name in files if here == top or name.lower().endswith(".zip")]
        found += [here / x for x in files if x[0] != "." and _may_have_ranges(here / x)]
        folders[:] = [name for name in folders if name[0] != "." and name != "__MACOSX"]
        unpacked = [name for name in folders if exists(here / name / RANGES_FOLDER)]
        found += [here / name for name in unpacked]
        folders[:] = [name for name in folders if name not in unpacked]
    return found


def _may_have_ranges(file: Path) -> bool:
    """A damaged zip file may be a process's, so it is kept for the import to refuse."""
    if not is_archive(file):
        return False
    try:
        with zipfile.ZipFile(file) as packed:
            return any(RANGES_FOLDER in name for name in packed.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return True
