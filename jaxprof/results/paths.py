"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """pathlib would raise for an unknown `~user`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: str | os.PathLike[str]) -> bool:
    """pathlib would raise for too long a name."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
