"""Recognises a file's format, and makes a run of it."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from jaxprof.errors import RequestError, RunError
from jaxprof.importers import (
    benchmark_model,
    boda,
    caffe_time,
    collective_knowledge,
    deeppool,
    doubts,
    mlmodelscope,
    onnx_nodes,
    own_csv,
    trtexec,
)
from jaxprof.importers.files import chunks_of, open_unpacked
from jaxprof.importers.reading import Reading
from jaxprof.importers.text import TextLine, decode_text, is_binary, lines_of
from jaxprof.results import published
from jaxprof.results.file_format.json_file import from_json
from jaxprof.results.file_format.upgrading import with_method
from jaxprof.results.profile import Profile
from jaxprof.results.user_input import exists, expand_user
from jaxprof.version import __version__

# A reader returns None for a file that is not of its format.
READERS: dict[str, Callable[[Sequence[TextLine]], Reading | None]] = {
    "jaxprof's CSV": own_csv.read,
    "trtexec": trtexec.read,
    "benchmark_model": benchmark_model.read,
    "caffe time": caffe_time.read,
    "DeepPool": deeppool.read,
    "Boda": boda.read,
    "ONNX node timings": onnx_nodes.read,
    "MLModelScope": mlmodelscope.read,
    "Collective Knowledge": collective_knowledge.read,
}
# Each function raises RequestError for a file of its tool in which no reader found a profile.
_WITHOUT_PROFILE = (
    own_csv.explain_absence,
    trtexec.explain_absence,
    benchmark_model.explain_absence,
    caffe_time.explain_absence,
)
_KNOWN = (
    f"The known formats are {', '.join(READERS)}, jaxprof's JSON, the archives of nsys-jax, and "
    "the .xplane.pb files of jax.profiler. A table needs its header line."
)
MOST_TEXT_BYTES = 2**27
MOST_ROWS = 200_000


def import_run(source: str, layer_info: str | None = None) -> Profile:
    """`source` is a path, a published run's name, or `-` for standard input."""
    if source.startswith(published.PREFIX):
        return replace(published.load(source), id=None)
    name = "standard input" if source == "-" else str(expand_user(source))
    with suppress(MemoryError):  # The error is made outside, once the memory has been let go.
        return _with_layer_info(source, layer_info) if layer_info else _import_file(source, name)
    raise RunError(
        f"There is not enough memory to import {name}.",
        "Free some memory or raise this process's limit, or import fewer steps or rows.",
    )


def _with_layer_info(*sources: str) -> Profile:
    """Imports a profile of trtexec with its layer information. Either file may come first."""

    def text_of(source: str) -> str:
        if source == "-":
            return _text_of(cast(BufferedIOBase, sys.stdin.buffer), "standard input") or ""
        with open_unpacked(path := expand_user(source), _KNOWN) as stream:
            return _text_of(stream, str(path), path.stat().st_size) or ""

    texts = [(text_of(source), str(expand_user(source))) for source in sources]
    texts.sort(key=lambda pair: '"Layers"' in pair[0][:1000])  # The layer information goes last.
    (profile, name), (layers, _) = texts
    lines = lines_of(profile)
    if not ('"Layers"' in layers and trtexec.read(lines)):
        raise RequestError(
            "Two files must be a profile of trtexec and the JSON of its --exportLayerInfo.",
            "Import other files one at a time.",
        )
    return _profile(trtexec.read([*lines, *lines_of(layers)]) or Reading([]), "trtexec", name)


def _import_file(source: str, name: str) -> Profile:
    path = expand_user(source)
    if source == "-":
        text = _text_of(cast(BufferedIOBase, sys.stdin.buffer), name)
    elif _is_archive(path):
        from jaxprof.importers.nsys_jax import import_nsys_jax

        return import_nsys_jax(path)
    elif ".pb" in path.suffixes or (path.is_dir() if exists(path) else not path.suffix):
        return _import_xplane(path)
    else:
        with open_unpacked(path, _KNOWN) as stream:
            text = _text_of(stream, name, path.stat().st_size)
    if text is not None:
        return import_text(text, name)
    if source == "-":
        raise RequestError("A trace cannot come from standard input.", "Give its file or folder.")
    return _import_xplane(path)


def _is_archive(path: Path) -> bool:
    """A zip file, or the folder that nsys-jax's was unpacked to."""
    if path.suffix.lower() == ".zip" or exists(path / "nvtx_gpu_proj_trace"):
        return True
    with suppress(OSError):
        if path.is_file():  # Reading a pipe would take its start away.
            with path.open("rb") as stream:
                return stream.read(4) == b"PK\x03\x04"
    return False


def _text_of(stream: BufferedIOBase, name: str, known_size: int = 0) -> str | None:
    """The stream's text, or None if the stream begins as an xplane does."""
    start = stream.read(8000)
    if is_binary(decode_text(start)):
        if start.startswith(b"\n"):
            return None
        raise RequestError(f"{name} is neither text nor an xplane trace.", _KNOWN)
    too_large = RequestError(
        f"{name} is over {MOST_TEXT_BYTES >> 20} MiB of text.",
        "Cut the table out of it, and import that.",
    )
    if known_size > MOST_TEXT_BYTES:
        raise too_large
    return decode_text(
        b"".join([start, *chunks_of(stream, MOST_TEXT_BYTES - len(start), too_large)])
    )


def import_text(text: str, name: str) -> Profile:
    if '"format_version"' in text and (start := re.search(r"^\ufeff?(\{)", text, re.M)):
        return replace(from_json(text[start.start(1) : text.rfind("}") + 1], name), id=None)
    lines = lines_of(text)
    if not lines:
        raise RequestError(f"{name} is empty.", _KNOWN)
    for format, read in READERS.items():
        if reading := read(lines):
            return _profile(reading, format, name)
    for explain in _WITHOUT_PROFILE:
        explain(lines)
    raise RequestError(f"The format of {name} is not known.", _KNOWN)


def _profile(reading: Reading, format: str, name: str) -> Profile:
    unread = list(doubts.of_unread(reading.unread))
    cases = [
        replace(with_method(case), warnings=[*unread, *case.warnings, *doubts.of_case(case)])
        for case in reading.cases
        if case.rows
    ]
    if not cases:
        cause = f"{name} looks like {format}, but has no rows."
        if unread:
            cause += f" {unread[0].message}"
        fix = "Check that the whole table was copied, with its columns as they were."
        raise RequestError(cause, fix)
    if (count := sum(len(case.rows) for case in cases)) > MOST_ROWS:
        cause = f"{name} has {count:,} rows, and the limit is {MOST_ROWS:,}."
        raise RequestError(cause, "Import its sections from files of their own.")
    return Profile(
        reading.model or Path(name).stem,
        cases,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        partial=reading.is_partial or bool(unread) or len(cases) < len(reading.cases),
        settings={**reading.settings, "imported_from": name},
        versions={**reading.versions, "jaxprof": __version__},
        machine=reading.machine,
    )


def _import_xplane(path: Path) -> Profile:
    from jaxprof.importers.xplane import import_xplane

    return import_xplane(path)
