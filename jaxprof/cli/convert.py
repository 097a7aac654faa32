"""`jaxprof convert`: writes the .tflite file that `jaxprof layers` would measure."""

import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from jaxprof.cli.output import check_writable
from jaxprof.errors import RequestError, RunError, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import printable
from jaxprof.reports.terminal.messages import progress_bar, say
from jaxprof.request import Request
from jaxprof.results.profile import Case, format_shape
from jaxprof.runner.subject import loaded

if TYPE_CHECKING:
    from jaxprof.backends.tflite.flatbuffer.model_file import Graph


def write_tflite(request: Request, file: Path) -> None:
    if request.tflite_file:
        fix = "Give the JAX model. `jaxprof layers` takes this file as it is."
        raise RequestError(f"{request.tflite_file} is a TFLite model already.", fix)
    if len(request.variants()) * len(request.edge.quantizations()) > 1:
        raise RequestError("One file holds one model.", "Give one --batch, --size and --quantize.")
    check_writable(file)
    with redirect_stdout(sys.stderr), progress_bar() as progress:
        progress("Tracing", 0.0)
        with loaded(request) as subject:
            (made,) = subject.deployables(request, progress)
    assert not isinstance(made, Case)
    _copy(made.file.path, file)
    error = made.conversion.error if made.conversion else None
    checked = (
        f" Its output is within {units.error(error)} of JAX's, by range."
        if error is not None
        else ""
    )
    size, ops = units.byte_count(made.file.content.size), plural(len(made.graph.ops), "op")
    graph = made.graph
    print(printable(f"Wrote {file}: {size}, {ops}.{checked}"))
    for prefix, tensors in (("input", graph.subgraph.inputs), ("output", graph.subgraph.outputs)):
        for position, tensor in enumerate(tensors):
            print(f"  {prefix}_{position}: {_described(graph, tensor)}")
    for warning in made.case.warnings:
        say("warning", warning.message, warning.advice)


def _described(graph: "Graph", tensor: int) -> str:
    found = graph.quantization(tensor)
    scaling = ", scale {:.8g}, zero point {:.0f}".format(*found) if found else ""
    return f"{format_shape(graph.shape(tensor))} {graph.dtype(tensor)}{scaling}"


def _copy(source: Path, file: Path) -> None:
    """A file that is there is replaced only by a whole one."""
    try:
        if file.exists() and not file.is_file():
            file.write_bytes(source.read_bytes())
            return
        file = file.resolve()
        with tempfile.TemporaryDirectory(prefix=".jaxprof-", dir=file.parent) as draft:
            shutil.copyfile(source, Path(draft, file.name)).replace(file)
    except OSError as error:
        raise RunError(f"Could not write {file}: {error.strerror}.", "Give -o another.") from error
