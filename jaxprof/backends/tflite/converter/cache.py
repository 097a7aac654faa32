"""Keeps conversions between runs, dropping the conversions that were used longest ago."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jaxprof.backends.tflite.converter.conversion import Conversion
from jaxprof.cache_folder import DRAFT, cache_folder, ensure_entry, folder_for_this_process
from jaxprof.errors import RunError

MOST_BYTES = 4 * 10**9
# Another run may still be making or measuring what it touched within this time.
_IN_USE_S = 3600


def get_or_convert(key: str, make: Callable[[Path], None]) -> tuple[Path, Conversion]:
    """Returns the entry's folder and its record. `make` fills the folder of a missing entry."""
    try:
        folder = (cache_folder("tflite") or folder_for_this_process()) / key
        ensure_entry(folder, make)
        os.utime(folder)
        trim(folder.parent, MOST_BYTES)
        return folder, Conversion.load(folder)
    except OSError as error:
        raise write_error(str(error.strerror)) from error


def trim(root: Path, most_bytes: int) -> None:
    with suppress(OSError):  # Another run may be trimming too.
        total = 0
        for used, folder in sorted(((f.stat().st_mtime, f) for f in root.iterdir()), reverse=True):
            total += sum(file.stat().st_size for file in folder.rglob("*"))
            is_spare = total > most_bytes or folder.name.startswith(DRAFT)
            if is_spare and time.time() - used > _IN_USE_S:
                shutil.rmtree(folder)


def write_error(reason: str) -> RunError:
    return RunError(
        f"Cannot write the converted model: {reason}.",
        "Free some space, or set JAXPROF_CACHE_DIR to a folder on another disk.",
    )
