"""`profile.json`: a format version, and then a run's saved fields."""

import json
import os
from pathlib import Path

from jaxprof.errors import RequestError
from jaxprof.results.file_format.records import decode, saved_values
from jaxprof.results.file_format.upgrading import upgrade
from jaxprof.results.profile import Profile

FORMAT_VERSION = 1

_MOST_BYTES = 2**29
_WHAT_TO_GIVE = (
    "Give a run's ID or folder, or a file that --format json wrote. "
    "`jaxprof import` makes a run of other formats."
)


def to_json(profile: Profile) -> str:
    document = {"format_version": FORMAT_VERSION, **saved_values(profile)}
    return json.dumps(document, default=saved_values, allow_nan=False) + "\n"


def read_json(file: Path) -> Profile:
    return from_json(read_content(file), str(file))


def read_content(file: Path) -> bytes:
    try:
        # As bytes, so that a byte-order mark, or the UTF-16 of a PowerShell redirect, is detected.
        with file.open("rb") as stream:
            # A pipe states no size, so it is read until it has given too much.
            size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
            is_too_large = size > _MOST_BYTES
            content = b"" if is_too_large else stream.read(size or _MOST_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.", _WHAT_TO_GIVE) from error
    if is_too_large or len(content) > _MOST_BYTES:
        raise RequestError(
            f"{file} is over {_MOST_BYTES >> 20} MiB, the limit for a run.", _WHAT_TO_GIVE
        )
    return content


def from_json(content: str | bytes, file: str) -> Profile:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{file} is not valid JSON: {error}.", _WHAT_TO_GIVE) from error
    return from_document(document, file)


def from_document(document: object, file: str) -> Profile:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise RequestError(f"{file} is not a jaxprof run.", _WHAT_TO_GIVE)
    if version > FORMAT_VERSION:
        raise RequestError(
            f"{file} has format version {version}, and this jaxprof reads up to {FORMAT_VERSION}.",
            "Upgrade jaxprof to open it.",
        )
    try:
        return upgrade(decode(Profile, document))
    except ValueError as error:
        raise RequestError(f"{file} is damaged: {error}.", "Measure the model again.") from error
