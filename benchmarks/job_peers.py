"""`jaxprof run` beside `jax.profiler` with XProf and py-spy, on one script with three faults."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.by_peers import op_stats_ms
from benchmarks.figure import folders
from benchmarks.jobs import FAULTS, SCRIPT, own_times, profiled
from benchmarks.processes import Finished, python

_TRIALS = 5
_EXECUTE = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


@dataclass(frozen=True)
class Trial:
    wall: float  # against the unprofiled script's, as is the step
    step: float
    megabytes: float
    text: str  # all the names in its output


@dataclass(frozen=True)
class JobPeer:
    tool: str
    trials: list[Trial]

    heading = (
        "| Tool | Wall time | Step | Output | Loader | Recompile | Wider layer |\n"
        "|:---|---:|---:|---:|:---|:---|:---|"
    )

    def cells(self) -> list[str]:
        def median(field: str) -> float:
            return float(statistics.median(getattr(each, field) for each in self.trials))

        def has(*words: str) -> bool:
            return all(any(word in each.text for word in words) for each in self.trials)

        has_cause = has("100x320", "100,320", "100, 320")
        return [
            self.tool,
            *(f"{median(field):.2f}" for field in ("wall", "step")),
            f"{median('megabytes'):.2g} MB"
            if median("megabytes") < 10
            else f"{median('megabytes'):.0f} MB",
            "named" if has("load_batch") else "-",
            "with its cause"
            if has_cause
            else "as time in compiling"
            if has("backend_compile")
            else "-",
            "named" if has("planted") else "-",
        ]


def job_peers() -> Iterator[JobPeer]:
    tools: dict[str, Callable[[Path], tuple[Finished, list[Path], str]]] = {
        "`jaxprof run`": _jaxprof,
        "`jax.profiler.trace` and XProf": _xprof,
        "`py-spy record --idle`": _py_spy,
    }
    trials: dict[str, list[Trial]] = defaultdict(list)
    for folder in folders(_TRIALS):
        for name, tool in tools.items():
            plain = python(SCRIPT, *FAULTS, folder=folder)
            plain_ms = _step_ms(folder)
            done, files, text = tool(folder)
            size = sum(file.stat().st_size for file in files if file.is_file()) / 1e6
            trials[name].append(
                Trial(done.seconds / plain.seconds, _step_ms(folder) / plain_ms, size, text)
            )
    yield from (JobPeer(*each) for each in trials.items())


def _step_ms(folder: Path) -> float:
    return statistics.median(own_times(folder, "step_ms"))


def _jaxprof(folder: Path) -> tuple[Finished, list[Path], str]:
    _, done = profiled(*FAULTS, folder=folder)
    return done, list((folder / "traces").rglob("*")), done.output


def _xprof(folder: Path) -> tuple[Finished, list[Path], str]:
    from xprof.convert import raw_to_tool_data

    done = python(SCRIPT, *FAULTS, "--trace=log", folder=folder)
    files = list((folder / "log").rglob("*"))
    trace = next(file for file in files if file.name.endswith(".xplane.pb"))
    options = {"use_saved_result": False}
    data, _ = raw_to_tool_data.xspace_to_tool_data([str(trace)], "trace_viewer", options)
    events = [event for event in json.loads(data)["traceEvents"] if event]
    shown = {f"{event.get('name')} {event.get('args')}" for event in events}
    return done, files, " ".join([*shown, *op_stats_ms(trace)])


def _py_spy(folder: Path) -> tuple[Finished, list[Path], str]:
    spy, output = Path(sys.executable).with_name("py-spy"), folder / "stacks.txt"
    options = ["record", "--idle", "--format=raw", "-o", str(output), "--", sys.executable]
    done = python("-S", "-c", _EXECUTE, spy, *options, SCRIPT, *FAULTS, folder=folder)
    return done, [output], output.read_text()
