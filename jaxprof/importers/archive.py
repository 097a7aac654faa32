"""Reads the members of a zip file, or of the folder that it was unpacked to, within limits."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from jaxprof.errors import RequestError, first_line

MOST_BYTES = 2**30  # of all that is read, once unpacked
_XZ_MEMORY = 2**28  # for the dictionary. The strongest setting of xz needs a quarter of this.
_PART_BYTES = 2**24
_DAMAGE = (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, RuntimeError, ValueError)


class Archive:
    """A zip file or a folder. Nothing is written to disk, so a member's name is only a key."""

    def __init__(self, path: Path, packed: zipfile.ZipFile | None) -> None:
        self.path, self._packed, self._left = path, packed, MOST_BYTES
        if packed:
            self._sizes = {x.filename: x.file_size for x in packed.infolist() if not x.is_dir()}
        else:
            files = (file for file in path.rglob("*") if file.is_file())
            self._sizes = {x.relative_to(path).as_posix(): x.stat().st_size for x in files}
        self.names = sorted(self._sizes)

    def read(self, name: str, is_xz: bool = False) -> bytes:
        self.spend(self._sizes[name])
        with self._packed.open(name) if self._packed else (self.path / name).open("rb") as member:
            content = member.read(self._sizes[name])
        if not is_xz:
            return content
        unpacker = lzma.LZMADecompressor(memlimit=_XZ_MEMORY)
        parts: list[bytes] = []
        while not (parts and (unpacker.eof or unpacker.needs_input)):
            parts.append(unpacker.decompress(b"" if parts else content, _PART_BYTES))
            self.spend(len(parts[-1]))
        if not unpacker.eof:
            raise EOFError(f"{name} is cut short")
        return b"".join(parts)

    def spend(self, size: int) -> None:
        """Counts what is about to be unpacked against the limit."""
        self._left -= size
        if self._left < 0:
            raise RequestError(
                f"{self.path} unpacks to over {MOST_BYTES >> 20:,} MiB of ranges and HLO.",
                "Profile fewer steps, or import one process's archive.",
            )


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Raises RequestError for damage, also for damage that is found inside the `with` block."""
    try:
        with nullcontext() if path.is_dir() else zipfile.ZipFile(path) as packed:
            yield Archive(path, packed)
    except (*_DAMAGE, NotImplementedError, OSError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        fix = "Check the path. If it is truncated or damaged, copy it again, in binary mode."
        raise RequestError(f"Cannot read the archive {path}: {reason.rstrip('.')}.", fix) from error
