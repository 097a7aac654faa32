"""Recognises a file's format, and makes a run of it."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from io import BufferedIOBase, TextIOWrapper
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, cast

from jaxprof.errors import RequestError, RunError, first_few
from jaxprof.importers import (
    benchmark_model,
    boda,
    caffe_time,
    collective_knowledge,
    deeppool,
    doubts,
    mlmodelscope,
    onnx_nodes,
    onnx_runtime,
    own_csv,
    row_counts,
    trtexec,
    trtexec_layers,
)
from jaxprof.importers.files import chunks_of, open_unpacked, rewindable
from jaxprof.importers.nsys_folders import archives_below, is_archive
from jaxprof.importers.reading import Reading
from jaxprof.importers.text import TextLine, decode_text, encoding_of, is_binary, lines_of
from jaxprof.results import published
from jaxprof.results.file_format.json_file import from_json
from jaxprof.results.file_format.upgrading import with_method
from jaxprof.results.profile import Profile
from jaxprof.results.user_input import exists, expand_user
from jaxprof.version import __version__

# A reader returns None for a file that is not of its format.
READERS: dict[str, Callable[[Sequence[TextLine]], Reading | None]] = {
    "ONNX Runtime": onnx_runtime.read,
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
_TABLES = (
    *(*trtexec.MARKS, benchmark_model.MARKS, caffe_time.MARKS, boda.MARKS, onnx_nodes.MARKS),
    *(deeppool.MARKS, mlmodelscope.MARKS, collective_knowledge.MARKS),
)
_LINES_ABOVE_A_HEADER = 100


def import_run(source: str, *others: str) -> Profile:
    """`source` is a path, a published run's name, or `-` for standard input. Several are the
    archives of one job, or trtexec's two files.
    """
    if source.startswith(published.PREFIX) and not others:
        return replace(published.load(source), id=None)
    name = _name_of(source)
    with suppress(MemoryError):  # The error is made outside, once the memory has been let go.
        return _import_several([source, *others]) if others else _import_file(source, name)
    raise RunError(
        f"There is not enough memory to import {name}.",
        "Free some memory or raise this process's limit, or import fewer steps or rows.",
    )


def _name_of(source: str) -> str:
    return "standard input" if source == "-" else str(expand_user(source))


def _import_several(sources: Sequence[str]) -> Profile:
    archives = [_archives_at(expand_user(source)) for source in sources]
    if all(archives):
        return _import_archives([path for own in archives for path in own])
    if missing := [source for source in sources if source != "-" and not exists(source)]:
        raise RequestError(f"There is no file {missing[0]}.", "Check the path.")
    if len(sources) == 2 and not any(archives) and (profile := _with_layer_info(sources)):
        return profile
    raise RequestError(
        "Several files must be the archives of nsys-jax from one job, or a profile of trtexec and "
        "the JSON of its --exportLayerInfo.",
        "Import other files one at a time. For the xplanes of several hosts, give their folder.",
    )


def _with_layer_info(sources: Sequence[str]) -> Profile | None:
    """Imports a profile of trtexec with its layer information. Either file may come first."""
    if any(expand_user(source).is_dir() for source in sources):
        return None
    texts = [(_read_text(source) or "", _name_of(source)) for source in sources]
    for (profile, name), (layers, _) in (texts, texts[::-1]):
        lines = lines_of(profile)
        if trtexec_layers.START.search(layers) and trtexec.read(lines):
            reading = trtexec.read([*lines, *lines_of(layers)])
            return _profile(reading or Reading([]), "trtexec", name)
    return None


def _import_file(source: str, name: str) -> Profile:
    path = expand_user(source)
    if source != "-":
        if archives := _archives_at(path):
            return _import_archives(archives)
        if ".pb" in path.suffixes or (path.is_dir() if exists(path) else not path.suffix):
            return _import_xplane(path)
    if (text := _read_text(source)) is not None:
        return import_text(text, name)
    if source == "-":
        raise RequestError("A trace cannot come from standard input.", "Give its file or folder.")
    return _import_xplane(path)


def _archives_at(path: Path) -> list[Path]:
    """The archive that the path is, or those in a folder that holds no xplane."""
    if is_archive(path):
        return [path]
    with suppress(OSError):
        if path.is_dir() and not any(path.rglob("*.xplane.pb")):
            return archives_below(path)
    return []


def _read_text(source: str) -> str | None:
    """The file's text, or None if it begins as an xplane does."""
    if source == "-":
        return _text_of(cast(BufferedIOBase, sys.stdin.buffer), _name_of(source))
    with open_unpacked(path := expand_user(source), _KNOWN) as stream:
        return _text_of(stream, str(path), path.stat().st_size)


def _text_of(stream: BufferedIOBase, name: str, known_size: int = 0) -> str | None:
    start = stream.read(8000)
    if is_binary(decode_text(start)):
        if start.startswith(b"\n"):
            return None
        raise RequestError(f"{name} is neither text nor an xplane trace.", _KNOWN)
    too_large = RequestError(
        f"{name} is over {MOST_TEXT_BYTES >> 20} MiB of text.",
        "Cut the table out of it and import that, or profile fewer runs.",
    )
    if known_size > MOST_TEXT_BYTES:
        raise too_large
    with rewindable(stream, start, MOST_TEXT_BYTES, too_large) as whole:
        beginning = whole.tell()
        _check_length(whole, encoding_of(start), name)
        whole.seek(beginning)
        return decode_text(b"".join(chunks_of(whole, MOST_TEXT_BYTES, too_large)))


def _check_length(stream: BufferedIOBase | IO[bytes], encoding: str, name: str) -> None:
    text = TextIOWrapper(cast(IO[bytes], stream), encoding, "replace")
    try:
        lines = iter(lambda: text.readline(2**16), "")
        first = list(islice(lines, _LINES_ABOVE_A_HEADER))
        if found := own_csv.csv_header(lines_of("".join(first))):
            counts = row_counts.in_csv(chain(first[found[0].number :], lines), *found)
        else:
            counts = row_counts.in_tables(chain(first, lines), _TABLES)
        if any(total > MOST_ROWS for total in accumulate(counts)):
            raise _too_many_rows(name)
    finally:
        text.detach()


def _too_many_rows(name: str) -> RequestError:
    cause = f"{name} has over {MOST_ROWS:,} rows, which is the limit."
    return RequestError(cause, "Import its sections from files of their own.")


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
    if sum(len(case.rows) for case in cases) > MOST_ROWS:
        raise _too_many_rows(name)
    return Profile(
        reading.model or Path(name).stem,
        cases,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        partial=reading.is_partial or bool(unread) or len(cases) < len(reading.cases),
        settings={**reading.settings, "imported_from": name},
        versions={**reading.versions, "jaxprof": __version__},
        machine=reading.machine,
    )


def _import_archives(paths: Sequence[Path]) -> Profile:
    from jaxprof.importers.nsys_jax import import_nsys_jax

    return import_nsys_jax(paths)


def _import_xplane(path: Path) -> Profile:
    from jaxprof.importers.xplane import import_xplane

    run = import_xplane(path)
    if not (archives := [str(each) for each in sorted(archives_below(path))]):
        return run
    note = f"The folder's archives of nsys-jax are left out: {first_few(archives)}."
    return replace(run, cases=[replace(case, notes=[*case.notes, note]) for case in run.cases])
