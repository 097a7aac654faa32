"""Where jaxprof keeps what it could make again."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """None where there is nowhere to write, which costs only time."""
    try:
        chosen = os.environ.get("JAXPROF_CACHE_DIR")
        base = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxprof")
        folder = Path(base, name).absolute()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def folder_for_this_process() -> Path:
    folder = tempfile.mkdtemp(prefix="jaxprof-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
