"""A trace that `jax.profiler` wrote, with a file for each host, as a run."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxprof.attribution.events import Trace
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.errors import RequestError, first_few
from jaxprof.importers.files import open_seekable
from jaxprof.importers.traced_job import run_of
from jaxprof.importers.xplane_reader import XplaneReader
from jaxprof.protos import DecodeError, HloProto
from jaxprof.results.profile import Profile
from jaxprof.results.store import RUN_FILE

_SUFFIX = ".xplane.pb"
_WHAT_TO_GIVE = f"Give a {_SUFFIX} file, or the log folder that jax.profiler.trace wrote to."
_MOST_BYTES = 2**31  # No protobuf message can be larger.


def import_xplane(path: Path) -> Profile:
    files, sessions = _find_session(path)
    traces = _read_files(files)
    if not any(trace.events for trace in traces.values()):
        raise _no_kernels(*next(iter(traces.items())))
    for trace in traces.values():
        _mend_program_ids(trace)
    hosts = [trace.host for trace in traces.values()]
    # Processes on one host give it one name, and are told apart by their files' names.
    named = [
        replace(trace, host=file.name.partition(".xplane")[0])
        if not trace.host or hosts.count(trace.host) > 1
        else trace
        for file, trace in traces.items()
    ]
    newest = f"This is the newest of {sessions} traces in {path}: {files[0].parent.name}."
    source = files[0] if len(files) == 1 else files[0].parent
    return run_of(named, source, path.name, [newest] if sessions > 1 else [])


def _no_kernels(file: Path, trace: Trace) -> RequestError:
    said = f" The profiler said: {trace.complaints[0]}" if trace.complaints else ""
    return RequestError(
        f"{file} holds no kernel events. Its planes are {first_few(trace.planes)}.{said}",
        "Run the model inside the trace, and call block_until_ready before it stops. On a GPU, "
        "check that CUPTI is installed and has permission to profile.",
    )


def _find_session(path: Path) -> tuple[list[Path], int]:
    """The files of the newest trace at a path, one for each host, and how many traces there are."""
    try:
        files = sorted(file for file in path.rglob(f"*{_SUFFIX}") if file.is_file())
        files = files if path.is_dir() else [path]
        foreign = [f for f in files if not (f.name.startswith("case") and _is_run(f.parent))]
        times = {file.parent: file.stat().st_mtime for file in foreign}
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.", _WHAT_TO_GIVE) from error
    if files and not foreign:
        raise RequestError(
            f"{path} holds only what jaxprof saved itself, which needs no importing.",
            f"Open it with: jaxprof show {files[-1].parent}",
        )
    if not foreign:
        cause = f"There is no {_SUFFIX} file in {path} or below it, and no archive of nsys-jax."
        raise RequestError(cause, f"{_WHAT_TO_GIVE} For any other format, name the file itself.")
    # The profiler names a folder by its date and time, which copying it does not change.
    is_dated = all(folder.name[:4].isdecimal() for folder in times)
    newest = max(times, key=lambda folder: (folder.name if is_dated else "", times[folder]))
    return [file for file in foreign if file.parent == newest], len(times)


def _is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).exists()


def _read_files(files: Sequence[Path]) -> dict[Path, Trace]:
    """Reads each file's trace. A file that is too large is refused before any file is read."""
    for file in files:
        if file.stat().st_size > _MOST_BYTES:
            raise _too_large(file)
    return {file: _read_file(file) for file in files}


def _read_file(file: Path) -> Trace:
    with open_seekable(file, _MOST_BYTES, _too_large(file), _WHAT_TO_GIVE) as stream:
        if not (first_byte := stream.read(1)):
            fix = "The profiler writes it in stop_trace(): let the job get that far."
            raise RequestError(f"{file} is empty.", fix)
        stream.seek(0)
        try:
            reader = XplaneReader(stream)
            trace = read_trace(reader.space, reader.events_of)
        except DecodeError as error:
            if first_byte != b"\n":  # An xplane begins with its first plane.
                raise _not_an_xplane(file) from error
            raise RequestError(
                f"{file} is truncated or damaged: it cannot be decoded as an xplane.",
                "Copy it again, in binary mode. "
                "If the job died or the disk filled up, trace again.",
            ) from error
    if not any(trace.planes):
        raise _not_an_xplane(file)
    return trace


def _too_large(file: Path) -> RequestError:
    return RequestError(f"{file} is over 2 GB, the limit for an xplane.", _WHAT_TO_GIVE)


def _not_an_xplane(file: Path) -> RequestError:
    return RequestError(f"{file} is not an xplane trace.", _WHAT_TO_GIVE)


def _mend_program_ids(trace: Trace) -> None:
    """Gives events the ID of the HLO that has their module's name, or of no HLO if that is unclear.

    A program from JAX's persistent cache runs under its old ID, and its HLO is under a new ID.
    """
    names: dict[int | None, str] = {}
    for key, hlo in trace.hlo.items():
        with suppress(DecodeError):  # A damaged program is reported later, if it ran.
            names[key] = HloProto.FromString(hlo).hlo_module.name
    keys: dict[str, list[int | None]] = defaultdict(list)
    for known, name in names.items():
        keys[name].append(known)

    events = trace.events.values()
    ran = {(event.program_id, event.module) for own in events for event in own}
    stale = sorted(
        (key, name)
        for key, name in ran
        if key is not None and name in keys and names.get(key) != name
    )
    mended: dict[tuple[int | None, str], int | None] = {}
    for number, (key, name) in enumerate(stale, start=1):
        is_only_one = len(keys[name]) == 1 and sum(name == other for _, other in ran) == 1
        mended[key, name] = keys[name][0] if is_only_one else -number
    if not mended:
        return
    for own in events:
        for event in own:
            event.program_id = mended.get((event.program_id, event.module), event.program_id)
