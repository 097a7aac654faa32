"""Archives of NVIDIA's nsys-jax: XLA's NVTX ranges as they ran on the GPUs, and the HLO."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from jaxprof.attribution.events import KernelEvent, Trace
from jaxprof.errors import RequestError
from jaxprof.importers.archive import Archive, open_archive
from jaxprof.importers.nsys_folders import RANGES_FOLDER
from jaxprof.importers.nsys_jobs import Process, check_one_job
from jaxprof.importers.traced_job import run_of
from jaxprof.results.profile import PROCESS_PREFIX, Notice, Profile

RANGES = f"{RANGES_FOLDER}/trace.parquet"
_THREADS = "thread-metadata.parquet"
# In an archive of nsys-jax-combine, each of these is a folder with a file for each process.
_HLO = re.compile(r"dump/module_(\d{1,9})\.[^/]*_after_optimizations\.hlo\.pb\.xz(/[^/]+)?")
_MODULE = re.compile(r"(?:TSL:)?XlaModule:#(?:.*,)?hlo_module=([^,#]*),program_id=(\d{1,9})#", re.S)
_THUNK = re.compile(r"(?:TSL:)?Thunk:#(?:.*,)?hlo_op=([^,#]*)[^#]*#", re.S)
_LAUNCHER = re.compile(r"XlaLauncher:#global=(\d{1,9})(?:.*,process=(\d{1,9}))?")
# Nsight Systems has had two sets of names for the columns. The third is a length, or else an end.
_LAYOUTS = (
    ("Name", "Projected Start", "Projected Duration", "RangeId", "ParentId", "PID", "TID"),
    ("Text", "Start", "End", "Range ID", "Parent ID", "PID", "TID"),
)
_ROW_BYTES = 200  # about what a range takes in memory
_Thread = tuple[int, int]


class _Range(NamedTuple):
    name: str
    start_ns: int
    end_ns: int
    parent: int | None
    thread: _Thread


def import_nsys_jax(paths: Sequence[Path]) -> Profile:
    """Each path is an archive. Several must be of one job."""
    processes = [
        process for path in sorted(paths, key=_natural_order) for process in _read_processes(path)
    ]
    _share_hlo([each.trace for each in processes])
    is_numbered = len({each.number for each in processes} - {None}) == len(processes)
    processes.sort(key=lambda each: (each.number or 0) if is_numbered else 0)
    notes, doubts = [], []
    count = len({each.archive for each in processes})
    if len(paths) > 1 or count > 1:
        doubts = list(check_one_job(processes))
        notes.append(f"These are {count} archives, read as the processes of one job.")
    if not all(each.knows_gpus or len(each.trace.events) == 1 for each in processes):
        notes.append(
            "The archive does not say which GPU is which. They are in the order of their threads."
        )
    for position, each in enumerate(processes if len(processes) > 1 else ()):
        each.trace.host = f"{PROCESS_PREFIX}{each.number if is_numbered else position}"
    source = paths[0] if len(paths) == 1 else Path(os.path.commonpath(map(Path.absolute, paths)))
    run = run_of([each.trace for each in processes], source, source.stem, notes)
    if not doubts:
        return run
    message = f"It could not be confirmed that the archives are of one job: {' and '.join(doubts)}."
    warning = Notice("unconfirmed-job", message, "If they are not, import them one at a time.")
    return replace(run, cases=[replace(x, warnings=[*x.warnings, warning]) for x in run.cases])


def _read_processes(path: Path) -> list[Process]:
    with open_archive(path) as archive:
        tables = [name for name in archive.names if re.search(rf"(^|/){RANGES}($|/)", name)]
        if not tables:
            raise RequestError(
                f"{path} is not an archive of nsys-jax: it has no {RANGES}.",
                "If it holds a trace of jax.profiler, unpack it, and import the folder.",
            )
        found = [_read_process(archive, name) for name in sorted(tables, key=_natural_order)]
    if not (processes := [each for each in found if each.trace.events]):
        fix = "Check that the job ran jitted functions on a GPU while it was profiled."
        raise RequestError(f"{path} holds none of XLA's ranges.", fix)
    return processes


def _natural_order(name: object) -> list[str]:
    """A key by which `rank2` comes before `rank10`."""
    return [x.zfill(20) if x.isdecimal() else x for x in re.split(r"(\d+)", str(name))]


def _read_process(archive: Archive, table: str) -> Process:
    """nsys-jax-combine puts the process's name after each file that differs between processes."""
    root, _, suffix = table.partition(RANGES)
    names = [name.removeprefix(root) for name in archive.names if name.startswith(root)]
    # Containers give their threads the same IDs, so each process has only its own names for them.
    threads = next((name for name in (_THREADS + suffix, _THREADS) if name in names), None)
    launchers = dict(_launchers(archive, root + threads)) if threads else {}
    by_thread = _events(dict(_ranges(archive, table)))
    gpus = {thread: int(found[1]) for thread, found in launchers.items()}
    trace = Trace(_by_device(by_thread, gpus))
    ran = {event.program_id for own in by_thread.values() for event in own}
    dumps = sorted(filter(None, map(_HLO.fullmatch, names)), key=lambda x: x[2] == suffix)
    wanted = {int(found[1]): found[0] for found in dumps if int(found[1]) in ran}
    trace.hlo = {key: archive.read(root + name, is_xz=True) for key, name in wanted.items()}
    numbers = {int(found[2]) for found in launchers.values() if found[2]}
    number = numbers.pop() if len(numbers) == 1 else None
    return Process(archive.path / root, trace, number, knows_gpus=bool(gpus))


def _share_hlo(traces: Sequence[Trace]) -> None:
    """A process that loaded a program from the compilation cache has no dump of it."""
    ran = [
        {(x.program_id, x.module) for own in trace.events.values() for x in own} for trace in traces
    ]
    known = {
        (key, module): trace.hlo[key]
        for trace, own in zip(traces, ran, strict=True)
        for key, module in own
        if key in trace.hlo
    }
    for trace, own in zip(traces, ran, strict=True):
        trace.hlo = {
            key: hlo for (key, name), hlo in known.items() if (key, name) in own
        } | trace.hlo


def _read_table(archive: Archive, name: str, layouts: Sequence[Sequence[str]]) -> tuple[int, Any]:
    """Reads a Parquet table: the index of the layout that it has, and its rows in that layout."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        fix = 'Install it with: pip install "jaxprof[nsys]"'
        raise RequestError("An archive of nsys-jax needs the package pyarrow.", fix) from None
    try:
        content = pyarrow.BufferReader(archive.read(name))
        facts = parquet.read_metadata(content)
        sizes = (facts.row_group(at).total_byte_size for at in range(facts.num_row_groups))
        archive.spend(sum(map(abs, sizes)) + _ROW_BYTES * abs(facts.num_rows))
        present = set(facts.schema.to_arrow_schema().names)
        at = next((at for at, names in enumerate(layouts) if present.issuperset(names)), None)
        if at is None:
            lacking = ", ".join(column for column in layouts[0] if column not in present)
            raise ValueError(f"{name} lacks the columns {lacking}")
        # As a dictionary, a long name that comes a million times is held once.
        file = parquet.ParquetFile(content, read_dictionary=layouts[at][:1])
        texts, *numbers = file.read(list(layouts[at])).columns
        words = [(x.dictionary.cast("string").to_pylist(), x.indices) for x in texts.chunks]
        names = ("" if i is None else own[i] for own, indices in words for i in indices.to_pylist())
        integers = [column.cast("int64").to_pylist() for column in numbers]
        return at, zip(names, *integers, strict=True)
    except (pyarrow.ArrowException, AttributeError) as error:
        raise ValueError(f"{name} is no table of the expected kind ({error})") from error


def _launchers(archive: Archive, name: str) -> Iterator[tuple[_Thread, re.Match[str]]]:
    for text, process, thread in _read_table(archive, name, [("Name", "PID", "TID")])[1]:
        if found := _LAUNCHER.match(text):
            yield (process, thread), found


def _ranges(archive: Archive, name: str) -> Iterator[tuple[tuple[int, int], _Range]]:
    """The NVTX ranges of a table, each keyed by its process and its ID."""
    layout, rows = _read_table(archive, name, _LAYOUTS)
    has_ends = "End" in _LAYOUTS[layout]
    for text, start, third, number, parent, process, thread in rows:
        if None not in (start, third, number, process, thread):
            end = max(third if has_ends else start + third, start)
            yield (process, number), _Range(text, start, end, parent, (process, thread))


def _events(ranges: Mapping[tuple[int, int], _Range]) -> dict[_Thread, list[KernelEvent]]:
    """An event for each thunk, which is what XLA runs for an instruction."""
    names = {each.name for each in ranges.values()}
    modules = {name: found for name in names if (found := _MODULE.fullmatch(name))}
    thunks = {name: found[1] for name in names if (found := _THUNK.fullmatch(name))}
    # A loop gives way to the thunks inside it, unless a thunk only repeats the loop's name.
    left_out = set()
    for key, each in ranges.items():
        around_key = key[0], each.parent or -1
        if each.name in thunks and (holder := ranges.get(around_key)):
            left_out.add(key if holder.name == each.name else around_key)
    events: dict[_Thread, list[KernelEvent]] = {}
    for key, each in ranges.items():
        if each.name not in thunks or key in left_out:
            continue
        around, number, depth = each, None, 0
        while around.name in thunks and around.parent is not None and depth < 100:
            number, depth = around.parent, depth + 1
            around = ranges.get((key[0], number), around._replace(name=""))
        # The autotuner's trials have no program, and neither has a call that began too early.
        if module := modules.get(around.name):
            name, start, end = thunks[each.name], 1000 * each.start_ns, 1000 * each.end_ns
            event = KernelEvent(
                name=name,
                start=start,
                end=end,
                launched=start,
                hlo_op=name,
                module=module[1],
                program_id=int(module[2]),
                run_id=number,
            )
            events.setdefault(each.thread, []).append(event)
    return events


def _by_device(
    by_thread: Mapping[_Thread, list[KernelEvent]], launchers: Mapping[_Thread, int]
) -> dict[str, list[KernelEvent]]:
    """Sorts the events by GPU. Each GPU has a thread that launches its work.

    A program for one GPU is launched by the thread that called it, and is given to the first GPU.
    """
    numbers = launchers
    if not numbers:
        others = sorted((process, own) for process, own in by_thread if own != process)
        numbers = {thread: number for number, thread in enumerate(others)}
    events: dict[str, list[KernelEvent]] = {}
    for thread, own in by_thread.items():
        device = f"gpu:{numbers.get(thread, min(numbers.values(), default=0))}"
        events.setdefault(device, []).extend(own)
    return {device: sorted(own, key=attrgetter("start")) for device, own in events.items()}
