"""The commands that import, list and show saved runs."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from jaxprof.analysis.usage import assume_watts
from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.options.groups import MeasuringOptions
from jaxprof.results.store import RunStore


def show(
    *,
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help=f"{options.RUN} RUN@N is one case."),
    ] = "latest",
    table: options.ViewOptions,
    measuring: Annotated[MeasuringOptions, Taking(only=["power"])],
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Print a saved run again; the latest by default."""
    view = table.as_view()
    output = Output(format, file, [run])
    profile = RunStore(logdir).load(run)
    cases = [assume_watts(case, measuring.power) for case in profile.cases]
    output.show_profile(replace(profile, cases=cases), view)


def import_(
    *,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="A trace or log folder of jax.profiler, one job's archives of nsys-jax or their "
            "folder, a profile from ONNX Runtime, trtexec, benchmark_model, caffe time or another "
            "tool, or jaxprof's own CSV. Beside trtexec's profile, the JSON of its "
            "--exportLayerInfo gives shapes and ONNX names. - reads standard input.",
            show_default=False,
        ),
    ],
    table: options.ViewOptions,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Make a run of a job's trace or of another tool's profile, print its table, and save it."""
    from jaxprof.importers.formats import import_run
    from jaxprof.runner.saving import save

    view = table.as_view()
    output, store = Output(format, file, sources), RunStore(logdir)
    if not no_save:
        store.check_writable()
    profile = import_run(*sources)
    profile = replace(profile, command=profile.command or ["jaxprof", *sys.argv[1:]])
    output.show_profile(profile if no_save else save(store, profile), view)


def view(
    port: Annotated[
        int | None,
        typer.Option(metavar="N", help="By default, the first free one from 6006."),
    ] = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Start TensorBoard on the saved runs, on loopback, and print its address."""
    from jaxprof.cli.view import serve

    serve(RunStore(logdir), port)


def runs(
    published: Annotated[
        bool,
        typer.Option(
            "--published", metavar="", help="List the reference runs that come with jaxprof."
        ),
    ] = False,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """List the saved runs, newest first."""
    from jaxprof.cli.listings import list_runs

    list_runs(RunStore(logdir), Output(format, file), published)
