"""jaxprof beside the other ways to a table, on the same models in the same run."""

import gzip
import json
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jaxprof
from benchmarks.by_peers import op_stats_ms
from benchmarks.figure import folders, known
from benchmarks.processes import HERE, command, python
from jaxprof.results.profile import Case

_NETWORKS = ("squeezenet", "vgg16")
_TRIALS = 3
_MODEL = "(model)"


@dataclass(frozen=True)
class Outcome:
    """None is what the tool does not give."""

    seconds: float | None
    named: float | None  # the part of the table's time that is under a layer's name
    error: float | None  # of the table's sum, against the untraced model
    model_ms: float | None = None


@dataclass(frozen=True)
class Peer:
    model: str
    tool: str
    trials: list[Outcome]

    heading = (
        "| Model | Tool | Until a table | Time with a layer's name | Sum against the model "
        "| Whole model |\n|:---|:---|---:|---:|---:|---:|"
    )

    def cells(self) -> list[str]:
        forms = {"seconds": "{:.1f} s", "named": "{:.1%}", "error": "{:+.1%}"}
        forms["model_ms"] = "{:.3g} ms"
        return [self.model, self.tool, *(self._median(*each) for each in forms.items())]

    def _median(self, field: str, form: str) -> str:
        values = [value for each in self.trials if (value := getattr(each, field)) is not None]
        return form.format(statistics.median(values)) if values else "-"


def peers() -> Iterator[Peer]:
    for network in _NETWORKS:
        for place, trial in (("XLA", _on_xla), ("TFLite", _on_tflite)):
            found: dict[str, list[Outcome]] = defaultdict(list)
            for folder in folders(_TRIALS):
                for tool, outcome in trial(network, folder):
                    found[tool].append(outcome)
            yield from (Peer(f"`{network}`, {place}", *each) for each in found.items())
    for folder in folders(1):
        yield from (Peer("An H100's trace", tool, [found]) for tool, found in _on_h100(folder))


def _on_xla(network: str, folder: Path) -> Iterator[tuple[str, Outcome]]:
    ours, case = _ours(folder, "layers", network)
    yield "jaxprof", ours
    calls, layers = str(case.whole_model.samples), _names(case)
    for tool, arguments in {
        "A hand-written loop": [str(HERE / "by_hand.py")],
        "Flax's `tabulate`": ["-m", "benchmarks.by_peers", "tabulate"],
        "`jax.profiler` and XProf": ["-m", "benchmarks.by_peers", "xprof"],
    }.items():
        done = python(*arguments, network, calls, folder=folder)
        yield tool, _theirs(done.seconds, json.loads(done.output), layers)


def _on_tflite(network: str, folder: Path) -> Iterator[tuple[str, Outcome]]:
    """Both start from a converted file."""
    command("convert", network, "-o", "model.tflite", folder=folder)
    ours, case = _ours(folder, "layers", "model.tflite", "--device", "tflite", "--no-in-model")
    yield "jaxprof", ours
    plain = ["-m", "benchmarks.by_peers", "interpreter", "model.tflite"]
    done = python(*plain, str(case.whole_model.samples), folder=folder)
    yield "A plain interpreter", Outcome(done.seconds, None, None, json.loads(done.output)[_MODEL])


def _on_h100(folder: Path) -> Iterator[tuple[str, Outcome]]:
    """XProf names layers on a GPU, so a CPU alone would be unfair to it."""
    trace = folder / "h100.xplane.pb"
    trace.write_bytes(gzip.decompress((HERE.parent / "tests/data/h100.xplane.pb.gz").read_bytes()))
    ours, case = _ours(folder, "import", trace.name)
    yield "jaxprof", Outcome(None, ours.named, None)
    yield "XProf", _theirs(None, op_stats_ms(trace), _names(case))


def _ours(folder: Path, *arguments: str) -> tuple[Outcome, Case]:
    seconds = command(*arguments, folder=folder).seconds
    case = jaxprof.load(logdir=folder / "traces").cases[0]
    named_ms = sum(case.time_of(row) or 0 for row in case.rows if row.is_layer)
    error = case.model_ms and known(case.rows_ms) / case.model_ms - 1
    return Outcome(
        seconds, named_ms / known(case.busy_ms or case.rows_ms), error, case.model_ms
    ), case


def _names(case: Case) -> list[str]:
    return [row.layer for row in case.rows if row.is_layer]


def _theirs(seconds: float | None, times: Mapping[str, float], layers: Collection[str]) -> Outcome:
    """A row is named if a layer's path is anywhere in its own."""
    rows, model_ms = {n: ms for n, ms in times.items() if n != _MODEL}, times.get(_MODEL)
    named_ms = sum(ms for n, ms in rows.items() if any(f"/{x}/" in f"/{n}/" for x in layers))
    if not (sum_ms := sum(rows.values())):
        return Outcome(seconds, None, None, model_ms)
    return Outcome(seconds, named_ms / sum_ms, model_ms and sum_ms / model_ms - 1, model_ms)
