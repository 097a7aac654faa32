"""Reads a file that may be gzipped, or far too large."""

import gzip
import zlib
from pathlib import Path

from jaxprof.errors import RequestError

_CHUNK = 2**24


def bytes_of(file: Path, most: int, fix: str) -> bytes:
    """Unpacks a gzipped file, and stops once it has `most` bytes."""
    try:
        with file.open("rb") as stream:
            is_packed = stream.peek(2)[:2] == b"\x1f\x8b"
            source = gzip.GzipFile(fileobj=stream) if is_packed else stream
            return b"".join(source.read(min(_CHUNK, most - at)) for at in range(0, most, _CHUNK))
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "its compression is truncated or damaged"
        raise RequestError(f"Cannot read {file}: {reason}.", fix) from error
