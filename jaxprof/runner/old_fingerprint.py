"""Checks a run that has no `ModelRecord`, only a fingerprint of its model's files."""

import hashlib
import os
from collections.abc import Iterator
from itertools import accumulate, islice, product
from pathlib import Path

from jaxprof.runner.model_record import refuse_to_resume
from jaxprof.sources.imports import project_of
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.sources.named_files import argument_paths, given_files, shortened

# Of a larger file, the fingerprint has only so much of each end.
_END_BYTES = 4 * 2**20
_MOST_GUESSES = 200


def files_proved_unchanged(
    model: ModelSpec, run_id: str, fingerprint: str, started: float
) -> list[Path]:
    """Those that the fingerprint covers whole. Raises RequestError if it does not match."""
    project = project_of(model)
    arguments = [x for x in argument_paths(model).values() if not x.name.startswith(".")]
    files = list(dict.fromkeys([*project.modules, *project.data, *given_files(model), *arguments]))
    ends = {file: _ends_of(file) for file in files}
    newer = [file for file in files if file.stat().st_mtime > started]
    # The model may have written to these. If it reads one, the caller finds it too new.
    logs = [x for x in newer if x in (*project.data, *arguments) and x not in project.modules]
    start = _digest_of_request(model)
    for guess in islice(product(*map(_earlier_contents, logs)), _MOST_GUESSES):
        earlier = ends | dict(zip(logs, guess, strict=True))
        digest = start.copy()
        for content in earlier.values():
            digest.update(content)
        if digest.hexdigest()[:32] == fingerprint:
            return [
                x for x in files if earlier[x] == ends[x] and x.stat().st_size <= 2 * _END_BYTES
            ]
    refuse_to_resume(run_id, list(map(shortened, newer)) or ["its name, its files or its inputs"])


def _digest_of_request(model: ModelSpec) -> "hashlib._Hash":
    digest = hashlib.sha256(repr([os.fspath(model.target), *model.input_texts]).encode())
    for array in model.inputs:
        digest.update(f"{getattr(array, 'shape', None)} {getattr(array, 'dtype', None)}".encode())
        if hasattr(array, "tobytes") and array.size <= _END_BYTES:
            digest.update(array.tobytes())
    return digest


def _ends_of(file: Path) -> bytes:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(size - _END_BYTES, stream.tell()))
        return f"{size}:".encode() + start + stream.read(_END_BYTES)


def _earlier_contents(log: Path) -> Iterator[bytes]:
    """As `_ends_of` gives them: unchanged, absent, empty, and with ever fewer lines."""
    yield from (_ends_of(log), b"", b"0:")
    if log.stat().st_size <= _END_BYTES // 16:
        content = log.read_bytes()
        sizes = list(accumulate(map(len, content.splitlines(keepends=True))))
        for size in sizes[-2:-_MOST_GUESSES:-1]:
            yield f"{size}:".encode() + content[:size]
