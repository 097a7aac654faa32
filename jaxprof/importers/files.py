"""Opens a file that may be gzipped, a pipe, or far too large."""

import errno
import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from typing import IO

from jaxprof.errors import RequestError

_CHUNK = 2**20


@contextmanager
def open_unpacked(file: Path, fix: str) -> Iterator[BufferedIOBase]:
    try:
        with file.open("rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "its compression is truncated or damaged"
        if getattr(error, "errno", None) == errno.ENOSPC:
            fix = "It is unpacked in the temporary folder. Free some space there, or set TMPDIR."
        raise RequestError(f"Cannot read {file}: {reason}.", fix) from error


def chunks_of(
    stream: BufferedIOBase | IO[bytes], most: int, too_large: RequestError
) -> Iterator[bytes]:
    """Reads a stream of unknown size, and raises `too_large` past `most` bytes."""
    while chunk := stream.read(_CHUNK):
        if (most := most - len(chunk)) < 0:
            raise too_large
        yield chunk


@contextmanager
def open_seekable(
    file: Path, most: int, too_large: RequestError, fix: str
) -> Iterator[BufferedIOBase | IO[bytes]]:
    with open_unpacked(file, fix) as stream, rewindable(stream, b"", most, too_large) as whole:
        yield whole


@contextmanager
def rewindable(
    stream: BufferedIOBase, start: bytes, most: int, too_large: RequestError
) -> Iterator[BufferedIOBase | IO[bytes]]:
    """The stream from where `start` was read. A gzipped or piped one is copied to a temporary
    file, so that it takes little memory.
    """
    if stream.seekable() and not isinstance(stream, gzip.GzipFile):
        stream.seek(-len(start), io.SEEK_CUR)
        yield stream
        return
    with tempfile.SpooledTemporaryFile(_CHUNK) as copy:
        for chunk in chain([start], chunks_of(stream, most - len(start), too_large)):
            copy.write(chunk)
        copy.seek(0)
        yield copy
