"""What jaxprof keeps on a host, for its user alone: files named by their SHA-256, and runtimes."""

import errno
import os
import shutil
import stat
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Set

from .wire import Fault, FaultKind, Message, crc_of

MOST_BYTES = 2 * 10**9
# Left free, so that the board's own programs can still write.
_SPARE_BYTES = 20 * 10**6
_CHUNK = 2**20
# Copying a larger file for each run would take too much time and room.
_LARGEST_COPIED = 2**26
_GROUP_AND_OTHERS = 0o077
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Store:
    """The agent's folder. It is changed only while the machine's lock is held."""

    def __init__(self) -> None:
        # /tmp may be small, or refuse to run libraries.
        self.folder = Path(os.path.expanduser("~"), ".cache", "jaxprof-agent")
        self._files = self.folder / "files"
        self._checked: Set[str] = set()

    def _own_path(self, name: str) -> Path:
        """A path for this server alone: servers can share a home folder, but not a lock."""
        return self.folder / f"{name}-{os.uname().nodename}"

    def path(self, digest: str) -> str:
        return str(self._files / digest)

    def drop_damaged(self, crcs: Dict[str, int]) -> None:
        """Removes files whose CRC is wrong. An SD card can change a file and leave its size."""
        for digest in set(crcs) - self._checked:
            crc = 0
            with suppress(OSError):
                crc = crc_of(self.path(digest))
            if crc != crcs[digest]:
                with self._writing(), suppress(FileNotFoundError):
                    os.unlink(self.path(digest))
        self._checked.update(crcs)

    def make_room(self, sizes: Dict[str, int]) -> List[str]:
        """Returns the files that are missing, having dropped the longest unused of the others."""
        with self._writing():
            shutil.rmtree(
                str(self._own_path("work")), ignore_errors=True
            )  # It may link to the files.
            self._files.mkdir(parents=True, exist_ok=True)
            self._make_private()
            held = {file.name: file.stat() for file in self._files.iterdir()}
            missing = [d for d in sizes if d not in held or held[d].st_size != sizes[d]]
            for digest in set(sizes) - set(missing):
                os.utime(self.path(digest))
            needed = sum(sizes[digest] for digest in missing)
            others = sorted(set(held) - set(sizes), key=lambda digest: -held[digest].st_mtime)
            total = sum(sizes.values()) + sum(held[digest].st_size for digest in others)
            while others and (total > MOST_BYTES or not self._has_room(needed)):
                total -= held[others[-1]].st_size
                os.unlink(self.path(others.pop()))
            if not self._has_room(needed):
                sizes_mb = (needed + _SPARE_BYTES) / 1e6, self._free_bytes() / 1e6
                raise Fault(
                    FaultKind.DISK_FULL,
                    "{}: {:.0f} MB needed, {:.0f} MB free".format(self.folder, *sizes_mb),
                )
        return missing

    def receive(self, digest: str, size: int, read: Callable[[int], bytes]) -> None:
        import hashlib  # hashlib loads OpenSSL, which most runs have no use for.

        draft, found = self._own_path("incoming"), hashlib.sha256()
        try:
            with self._writing(), draft.open("wb") as file:
                for start in range(0, size, _CHUNK):
                    chunk = read(min(_CHUNK, size - start))
                    found.update(chunk)
                    file.write(chunk)
                    if len(chunk) < _CHUNK:
                        break
                file.flush()
                os.fsync(file.fileno())  # Or writing it back would run into the measuring.
            if found.hexdigest() != digest:
                raise Fault(FaultKind.DAMAGED_FILE, digest)
            draft.replace(self.path(digest))
        finally:
            with suppress(OSError):
                draft.unlink()

    def runtime_folder(self, name: str) -> Optional[str]:
        folder = self.folder / "runtimes" / name
        return str(folder) if folder.is_dir() else None

    def unpack_runtime(self, name: str, wheels: List[str]) -> None:
        import zipfile

        draft = self._own_path("unpacking")
        shutil.rmtree(str(draft), ignore_errors=True)
        try:
            with self._writing():
                for digest in wheels:
                    with zipfile.ZipFile(self.path(digest)) as wheel:
                        wheel.extractall(str(draft))
                (self.folder / "runtimes").mkdir(exist_ok=True)
                draft.rename(self.folder / "runtimes" / name)
                for digest in wheels:
                    os.unlink(self.path(digest))
        except Fault:
            if not self.runtime_folder(name):  # Another server may have set it up meanwhile.
                raise
        finally:
            shutil.rmtree(str(draft), ignore_errors=True)

    def lay_out(self, files: Dict[str, str], folder: str, others: Sequence[str] = ()) -> str:
        """Puts each file at its own path below a new root, with that working folder and others."""
        root = self._own_path("work")
        with self._writing():
            Path(f"{root}{folder}").mkdir(parents=True)
            for other in others:
                Path(f"{root}{other}").mkdir(parents=True, exist_ok=True)
            for path, digest in files.items():
                Path(f"{root}{path}").parent.mkdir(parents=True, exist_ok=True)
                self._place(digest, f"{root}{path}")
        return os.path.realpath(str(root))

    def _place(self, digest: str, path: str) -> None:
        """The model may write to any of its files, so no two of them may be one file.

        Only a large file is linked, and only once. If the model writes to it, `drop_damaged` finds
        that before the next run.
        """
        facts = os.stat(self.path(digest))
        if facts.st_size > _LARGEST_COPIED and facts.st_nlink == 1:
            with suppress(OSError):  # Some file systems have no links.
                return os.link(self.path(digest), path)
        shutil.copyfile(self.path(digest), path)

    def _make_private(self) -> None:
        """Closes a store that others can read, and all that is in it."""
        if self.folder.stat().st_mode & _GROUP_AND_OTHERS:
            for path in chain([self.folder.resolve()], self.folder.rglob("*")):
                with suppress(FileNotFoundError):  # Another server has removed the path.
                    if not path.is_symlink():
                        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_GROUP_AND_OTHERS)

    def describe(self) -> Message:
        files = [file.stat() for file in self.folder.rglob("*") if file.is_file()]
        return {
            "folder": str(self.folder),
            "bytes": sum({file.st_ino: file.st_size for file in files}.values()),
            "free_bytes": self._free_bytes(),
            "writable": os.access(str(self._nearest_folder()), os.W_OK),
        }

    def remove(self) -> None:
        with self._writing(), suppress(FileNotFoundError):
            shutil.rmtree(str(self.folder))

    def _has_room(self, needed: int) -> bool:
        return not needed or self._free_bytes() >= needed + _SPARE_BYTES

    def _free_bytes(self) -> int:
        return shutil.disk_usage(str(self._nearest_folder())).free

    def _nearest_folder(self) -> Path:
        return next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Makes whatever is created meanwhile private, and turns an OSError into a fault."""
        umask = os.umask(_GROUP_AND_OTHERS)
        try:
            yield
        except OSError as error:
            kind = FaultKind.DISK_FULL if error.errno in _NO_ROOM else FaultKind.UNWRITABLE
            raise Fault(kind, f"{self.folder}: {error.strerror}") from error
        finally:
            os.umask(umask)
