"""The arguments that only the command line has. `options/groups.py` has those of Python too."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, ClassVar

import typer
from typer import Argument

from jaxprof.analysis.column_names import parse_columns
from jaxprof.analysis.views import View
from jaxprof.options import values
from jaxprof.options.declaring import Option
from jaxprof.options.groups import EdgeOptions, MeasuringOptions
from jaxprof.results.store import DEFAULT_LOGDIR

LOGDIR = Path(DEFAULT_LOGDIR)
RUN = "A run's ID or the start of it, latest, previous, published:NAME, a folder or a JSON file."


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    md = "md"


class RunFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    md = "md"
    chrome = "chrome"
    deeppool = "deeppool"


class SortKey(StrEnum):
    order = "order"
    time = "time"
    flops = "flops"
    params = "params"
    memory = "memory"
    comm = "comm"
    peak = "peak"


def typer_option(panel: str, *names: str, metavar: str = "", help: str) -> object:
    """Typer drops [words in brackets] from `help`, and shows a type if `metavar` is None."""
    return typer.Option(
        *names,
        metavar=metavar,
        help=help,
        rich_help_panel=panel,
        show_default=False,
        hidden=not help,
    )


@dataclass(frozen=True)
class ViewOptions:
    """Which rows and columns a table shows."""

    PANEL: ClassVar[str] = "Output"

    sort: SortKey = Option(
        flag="--sort",
        metavar="KEY",
        help="order (the default), time, flops, params, memory (at the peak), comm, or peak "
        "(furthest below the roofline first).",
        typed_as=SortKey,
    ).default(SortKey.order)
    top: int | None = Option(
        flag="--top", metavar="N", help="Show only the N costliest rows.", typed_as=int
    ).default(None)
    depth: int | None = Option(
        flag="--depth", metavar="N", help="Roll rows up to blocks N levels deep.", typed_as=int
    ).default(None)
    group: str | None = Option(
        flag="--group",
        metavar="BY",
        help="Add up layers whose names differ only in a number (pattern), or the layers of each "
        "kind (kind).",
    ).default(None)
    filters: tuple[str, ...] = Option(
        flag="--filter",
        metavar="TEXT",
        help="Only layers of this kind, or with this in their name, as in 'block*/mlp'.",
        typed_as=list[str],
        parse=values.texts,
    ).default(())
    columns: tuple[str, ...] = Option(
        flag="--columns",
        metavar="NAMES",
        help="latency, memory, roofline, energy or communication, or single columns, as in "
        "time,flops,bound.",
        typed_as=list[str],
        parse=parse_columns,
    ).default(())
    kernels: bool = Option(
        flag="--kernels", help="List each layer's kernels, with their times.", typed_as=bool
    ).default(False)

    def as_view(self) -> View:
        return View(**vars(self))


_MODEL = "A built-in network, file.py:name, package.module:name or file.tflite."
_MODELS = f"{_MODEL} Each of several is a signature, named after its function or by NAME=MODEL."
Models = Annotated[list[str], Argument(metavar="MODEL...", help=_MODELS, show_default=False)]
OptionalModel = Annotated[str | None, Argument(metavar="MODEL", help=_MODEL, show_default=False)]
Resume = Annotated[
    str | None,
    typer_option(
        MeasuringOptions.PANEL,
        "--resume",
        metavar="RUN",
        help="Measure only the cases that this run lacks. Without MODEL, the run's own options "
        "are used.",
    ),
]
HostPython = Annotated[
    str | None,
    typer_option(
        EdgeOptions.PANEL,
        "--board-python",
        "--remote-python",
        metavar="PATH",
        help="The Python on that host; python3 by default.",
    ),
]

MaxError = Annotated[
    str | None,
    typer_option(
        "Limits",
        "--max-error",
        metavar="PERCENT",
        help="The largest error to allow in the outputs, as in 1%. By default only rounding may "
        "differ, which rules out bfloat16 and quantisation.",
    ),
]
MinAgreement = Annotated[
    str | None,
    typer_option(
        "Limits",
        "--min-agreement",
        metavar="PERCENT",
        help="On TFLite: write the fastest file whose top class is the float model's on this share "
        "of --data, as in 99%.",
    ),
]
MaxMemory = Annotated[
    str | None,
    typer_option(
        "Limits",
        "--max-memory",
        metavar="SIZE",
        help="The most memory that the model may need, as in 16GB.",
    ),
]
Time = Annotated[
    str | None,
    typer_option(
        "Limits",
        "--time",
        metavar="TIME",
        help="The time limit for the experiments, as in 90s or 5m. By default 75s, or more for a "
        "slow model.",
    ),
]
Emit = Annotated[
    Path | None,
    typer_option(
        "Output",
        "--emit",
        metavar="FILE",
        help="Write the best change as a .py module that needs no jaxprof, whose tuned(function) "
        "gives the faster function. On TFLite, write the best .tflite file.",
    ),
]
Chip = Annotated[
    str | None,
    typer_option(
        "Output",
        "--for",
        metavar="CHIP",
        help="Add lower bounds on time, and whether the model fits: on a chip such as h100, "
        "tpu-v5e or orin-nano, or on a saved run's device.",
    ),
]

OutputRunFormat = Annotated[
    RunFormat | None,
    typer_option(
        "Output",
        "--format",
        metavar="FORMAT",
        help="table, csv, json, md, deeppool, or chrome (a trace for Perfetto). "
        "By default, the file's extension, or else table.",
    ),
]
OutputFormat = Annotated[
    Format | None,
    typer_option(
        "Output",
        "--format",
        metavar="FORMAT",
        help="table, csv, json or md. By default, the file's extension, or else table.",
    ),
]
OutputFile = Annotated[
    Path | None,
    typer_option(
        "Output",
        "--output",
        "-o",
        metavar="FILE",
        help="Write to this file instead of standard output.",
    ),
]
Logdir = Annotated[
    Path,
    typer_option(
        "Output", "--logdir", metavar="DIR", help="Where runs are kept; traces by default."
    ),
]
NoSave = Annotated[bool, typer_option("Output", "--no-save", help="Do not save the run.")]
