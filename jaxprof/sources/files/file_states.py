"""The files that a model was built from, each with a digest that tells whether it has changed."""

import hashlib
import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from jaxprof.cache_folder import digest_of
from jaxprof.sources.files.option_paths import ON_HOST

# Hashing a larger file would hold up every run, and the model may have mapped only a part of it.
# Such a file's stamp stands for its contents: the kernel moves the time of change on every write.
_LARGEST_HASHED = 2**30
# A smaller file can be written twice within one tick of the file system's clock.
_SMALLEST_CACHED = 2**20
_CONTENTS_PREFIX = "sha256:"


@dataclass(frozen=True)
class FileState:
    digest: str
    modified: float  # in seconds since 1970
    # False for a file that the model may not depend on: one that its source only names, one that
    # was read before the build began, or a part of another installed package.
    is_certain: bool = True

    @property
    def is_of_contents(self) -> bool:
        """Whether a copy of the file, sent to a host, has the same digest."""
        return self.digest.startswith(_CONTENTS_PREFIX)


@dataclass(frozen=True)
class FilesUsed:
    """What one process read and wrote as it built a model. Each path is absolute."""

    read: dict[str, FileState]
    written: list[str]
    variants: list[str]  # the batches, sizes and dtypes that the process built
    # The digest of each file that the model read and then wrote, as the model read the file.
    overwritten: dict[str, str] = field(default_factory=dict)
    # The digest of each written file, as the model left the file.
    left: dict[str, str] = field(default_factory=dict)

    def as_sent_from(self, root: str, left_out: Collection[str]) -> "FilesUsed":
        """On a host: gives the files below `root` their sender's paths, and marks the others."""

        def original(path: str) -> str:
            return path.removeprefix(root) if path.startswith(f"{root}/") else ON_HOST + path

        read = {original(path): state for path, state in self.read.items() if path not in left_out}
        return replace(
            self,
            read=read,
            written=list(map(original, self.written)),
            overwritten={original(path): digest for path, digest in self.overwritten.items()},
            left={original(path): digest for path, digest in self.left.items()},
        )


def state_of(path: Path) -> FileState | None:
    """The state of a file's contents or a folder's names. None if neither can be read."""
    with suppress(OSError, ValueError):
        status = path.stat()
        modified = max(status.st_mtime, 0.0)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(x.name for x in path.iterdir() if not x.name.startswith((".", "__")))
            return FileState(f"names:{hashlib.sha256(repr(names).encode()).hexdigest()}", modified)
        if stat.S_ISREG(status.st_mode):
            return FileState(_file_digest(path, stamp_of(status)), modified)
    return None


def states_of(paths: Iterable[Path]) -> dict[str, FileState]:
    return {str(path): state for path in paths if (state := state_of(path))}


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    """A file's size, and its times of modification and of change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _file_digest(file: Path, stamp: tuple[int, int, int]) -> str:
    size, modified_ns, changed_ns = stamp
    if size > _LARGEST_HASHED:
        return f"stamp:{size}-{modified_ns}-{changed_ns}"
    if size < _SMALLEST_CACHED:
        return _CONTENTS_PREFIX + digest_of(file)
    return _CONTENTS_PREFIX + _cached_digest(file, stamp)


@lru_cache(maxsize=2**12)
def _cached_digest(file: Path, stamp: tuple[int, int, int]) -> str:
    return digest_of(file)
