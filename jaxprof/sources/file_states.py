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
from jaxprof.sources.named_files import ON_HOST

# Hashing a larger file would hold up every run, and the model may have mapped only a part of it.
# Its size and its times stand for it: the kernel moves the time of change on every write.
_LARGEST_HASHED = 2**30
_OF_CONTENTS = "sha256:"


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
        return self.digest.startswith(_OF_CONTENTS)


@dataclass(frozen=True)
class FilesUsed:
    """What one process read and wrote as it built a model. Each path is absolute."""

    read: dict[str, FileState]
    written: list[str]
    variants: list[str]  # the batches, sizes and dtypes that it built
    # Digests of the written files: as the model had read some of them before, and as it left all.
    overwritten: dict[str, str] = field(default_factory=dict)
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
    """Of a file's contents, or of the names in a folder. None if it is neither, or unreadable."""
    with suppress(OSError, ValueError):
        facts = path.stat()
        modified = max(facts.st_mtime, 0.0)
        if stat.S_ISDIR(facts.st_mode):
            names = sorted(x.name for x in path.iterdir() if not x.name.startswith((".", "__")))
            return FileState(f"names:{hashlib.sha256(repr(names).encode()).hexdigest()}", modified)
        if stat.S_ISREG(facts.st_mode):
            return FileState(_file_digest(path, stamp_of(facts)), modified)
    return None


def states_of(paths: Iterable[Path]) -> dict[str, FileState]:
    return {str(path): state for path in paths if (state := state_of(path))}


def stamp_of(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _file_digest(file: Path, stamp: tuple[int, int, int]) -> str:
    if stamp[0] > _LARGEST_HASHED:
        return "stamp:{}-{}-{}".format(*stamp)
    # A small file can be written twice within one tick of the file system's clock.
    return _OF_CONTENTS + (digest_of(file) if stamp[0] < 2**20 else _hashed_once(file, stamp))


@lru_cache(maxsize=2**12)
def _hashed_once(file: Path, stamp: tuple[int, int, int]) -> str:
    return digest_of(file)
