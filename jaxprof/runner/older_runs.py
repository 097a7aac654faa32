"""Resumes a run that was cut short under a release that saved less.

Such a run has sentences for its cases' keys, and a fingerprint in place of a `ModelRecord`.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, islice, product
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec
from jaxprof.results.profile import Profile
from jaxprof.runner.model_record import refuse_to_resume
from jaxprof.runner.plan import CaseName
from jaxprof.sources.files.import_graph import project_of
from jaxprof.sources.files.option_paths import argument_paths, display_path, given_files
from jaxprof.sources.model_spec import ModelSpec

# Of a larger file, the fingerprint has only so much of each end.
_END_BYTES = 4 * 2**20
_MOST_GUESSES = 200


def with_current_keys(
    run: Profile, names: Mapping[CaseSpec, CaseName], has_places: bool
) -> Profile:
    """Gives a plan that has no titles the keys of the cases that its sentences stood for."""
    if not (plan := run.plan) or plan.titles:
        return run
    current = {_sentence_key(spec, has_places): name.key for spec, name in names.items()}

    def translate(keys: list[str]) -> list[str]:
        return [current.get(key, key) for key in keys]

    return replace(
        run,
        plan=replace(
            plan,
            keys=translate(plan.keys),
            done=translate(plan.done),
            of_cases=translate(plan.of_cases),
            failed={current.get(key, key): reason for key, reason in plan.failed.items()},
            titles={key: sentence for sentence, key in current.items()},
        ),
    )


def _sentence_key(spec: CaseSpec, has_places: bool) -> str:
    """Exactly as those releases wrote it."""
    settings = {
        "batch": spec.variant.batch,
        "size": spec.variant.size,
        "dtype": spec.variant.dtype,
        "signature": spec.signature,
        "quantize": spec.quantize,
        "threads": spec.threads,
        "data_parallel": spec.data_parallel,
        "accelerator": spec.accelerator and spec.accelerator.label,
        "on": spec.on.label if has_places else None,
    }
    return ", ".join([spec.device, *(f"{name} {x}" for name, x in settings.items() if x)])


def files_proved_unchanged(
    model: ModelSpec, run_id: str, fingerprint: str, started: float
) -> list[Path]:
    """The files that the fingerprint covers whole. Raises RequestError if it does not match."""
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
    refuse_to_resume(
        run_id, list(map(display_path, newer)) or ["its name, its files or its inputs"]
    )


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
    """What `_ends_of` may have given for a log: as now, absent, empty, or with fewer lines."""
    yield from (_ends_of(log), b"", b"0:")
    if log.stat().st_size <= _END_BYTES // 16:
        content = log.read_bytes()
        sizes = list(accumulate(map(len, content.splitlines(keepends=True))))
        for size in sizes[-2:-_MOST_GUESSES:-1]:
            yield f"{size}:".encode() + content[:size]
