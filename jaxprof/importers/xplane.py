"""A trace that `jax.profiler` wrote, with a file for each host, as a run."""

from dataclasses import replace
from pathlib import Path

from jaxprof.attribution.events import Trace
from jaxprof.errors import RequestError, first_few
from jaxprof.importers.program_ids import mend_program_ids
from jaxprof.importers.trace_files import find_session, read_files
from jaxprof.importers.traced_job import run_of
from jaxprof.results.profile import Profile


def import_xplane(path: Path) -> Profile:
    files, sessions = find_session(path)
    traces = read_files(files)
    if not any(trace.events for trace in traces.values()):
        raise _no_kernels(*next(iter(traces.items())))
    for trace in traces.values():
        mend_program_ids(trace)
    hosts = [trace.host for trace in traces.values()]
    # Processes on one host give it one name, and are told apart by their files'.
    named = [
        replace(trace, host=file.name.partition(".xplane")[0])
        if not trace.host or hosts.count(trace.host) > 1
        else trace
        for file, trace in traces.items()
    ]
    newest = f"This is the newest of {sessions} traces in {path}: {files[0].parent.name}."
    source = files[0] if len(files) == 1 else files[0].parent
    return run_of(named, source, path.name, [newest] * (sessions > 1))


def _no_kernels(file: Path, trace: Trace) -> RequestError:
    said = f" The profiler said: {trace.complaints[0]}" if trace.complaints else ""
    return RequestError(
        f"{file} holds no kernel events. Its planes are {first_few(trace.planes)}.{said}",
        "Run the model inside the trace, and call block_until_ready before it stops. On a GPU, "
        "check that CUPTI is installed and has permission to profile.",
    )
