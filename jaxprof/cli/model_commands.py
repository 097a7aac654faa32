"""The commands about a model. JAX is imported only once the request has been checked."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxprof.against.options import AgainstOptions
from jaxprof.analysis.bounds import find_chip
from jaxprof.analysis.column_names import need_power
from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.cli.script_options import ScriptOptions
from jaxprof.converting.options import EDGE_OPTIONS
from jaxprof.errors import RequestError
from jaxprof.largest.goal import LargestOptions
from jaxprof.options.groups import EdgeOptions, MeasuringOptions, ModelOptions, RemoteOptions
from jaxprof.reports.sheet import printable
from jaxprof.reports.terminal.messages import say
from jaxprof.results.store import RunStore
from jaxprof.results.user_input import expand_user
from jaxprof.sources.script_step import ScriptStep

_IN_A_SUMMARY = {
    "data_parallel": "With --largest: split an unsharded model's batch over N devices.",
    "max_memory": "The most memory that the model may need on each device, as in 16GB. By "
    "default, what JAX can use on the chip of --for.",
    "budget": "A time limit needs measurements, so use it with `jaxprof layers`.",
}


def layers(
    context: typer.Context,
    model: options.OptionalModel = None,
    *,
    script: ScriptOptions,
    model_options: ModelOptions,
    measuring: MeasuringOptions,
    edge: EdgeOptions,
    remote: RemoteOptions,
    search: LargestOptions,
    against: AgainstOptions,
    resume: options.Resume = None,
    table: options.ViewOptions,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Time each layer inside the compiled model and alone, print the table, and save the run."""
    from jaxprof.cli.resuming import resume_with_saved_options, say_it_is_complete, what_is_left
    from jaxprof.job.taking.dispatch import run_on_model
    from jaxprof.request import make_request
    from jaxprof.runner.budget import hold_to_budget
    from jaxprof.runner.resuming import run_to_resume

    if script.script is not None and resume is not None:
        ScriptStep.check_options(["--resume"])
    if against.against is not None and resume is not None:
        raise RequestError("A run with --against cannot be resumed.", "Drop --resume.")
    store = RunStore(logdir)
    resumed = None if resume is None else run_to_resume(resume, store)
    if model is None and script.script is None:
        return resume_with_saved_options(context, resumed)
    if resumed and not resumed.partial:
        say_it_is_complete(resumed)
    view = table.as_view()
    output = Output(format, file)
    output.check_measurable(measuring.alone)
    if need_power(view.columns):
        measuring = replace(measuring, energy=True)
    request = make_request(
        script.target(model),
        model_options=model_options,
        measuring=measuring,
        edge=edge,
        remote=remote,
        command=["jaxprof", *sys.argv[1:]],
    )
    if against.against is not None:
        from jaxprof.cli.against_command import layers_against

        return layers_against(request, against, search, view, output, store, not no_save)
    goal = search.for_layers(request, resumes=resumed is not None)
    try:
        # What the model prints must not end up among the results.
        with redirect_stdout(sys.stderr):
            from jaxprof.largest.run import run_largest
            from jaxprof.runner.run import run

            work = partial(run, store=store, saves=not no_save, resumed=resumed)
            if goal:
                work = partial(run_largest, goal=goal, store=store, saves=not no_save)
            result = run_on_model(request, work)
    except KeyboardInterrupt:
        say("interrupted", "No run was saved." if goal else "Nothing had been measured yet.")
        raise
    output.show_profile(result.profile, view)
    if isinstance(result.failure, KeyboardInterrupt):
        say("interrupted", what_is_left(result.profile, result.unreached))
    if result.failure:
        raise result.failure
    if search.budget and not goal:
        say("passed", hold_to_budget(result.profile, search.budget))


def summary(
    model: options.OptionalModel = None,
    *,
    script: ScriptOptions,
    model_options: ModelOptions,
    measuring: Annotated[MeasuringOptions, Taking(only=["data_parallel"], help=_IN_A_SUMMARY)],
    search: Annotated[LargestOptions, Taking(help=_IN_A_SUMMARY)],
    table: Annotated[options.ViewOptions, Taking(without=["kernels"])],
    chip: options.Chip = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """List the layers with their shapes, parameters, FLOPs and bytes, without running them."""
    from jaxprof.job.taking.dispatch import run_on_model
    from jaxprof.request import make_request

    view = table.as_view()
    output = Output(format, file)
    command = ["jaxprof", *sys.argv[1:]]
    request = make_request(
        script.target(model), model_options=model_options, measuring=measuring, command=command
    )
    target = None if chip is None else find_chip(chip, RunStore(logdir))
    goal = search.for_summary(request, target)
    # Compiling takes much longer than tracing, so it is done only for what needs it.
    shows_all = output.format in ("csv", "json") and not view.columns
    compiles = shows_all or view.needs_memory_peak
    with redirect_stdout(sys.stderr):
        from jaxprof.largest.run import summarise_largest
        from jaxprof.runner.run import summarise

        work = partial(summarise, compiles=compiles, chip=target)
        if goal:
            work = partial(summarise_largest, goal=goal, chip=target)
        profile = run_on_model(request, work)
    output.show_profile(profile, view)


def convert(
    models: options.Models,
    file: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The .tflite file.", readable=False),
    ],
    model_options: Annotated[ModelOptions, Taking(without=["dtype", "backward"])],
    edge: Annotated[EdgeOptions, Taking(only=EDGE_OPTIONS)],
) -> None:
    """Convert models to TFLite, check them against JAX, and write one file."""
    from jaxprof.converting.models import from_command_line
    from jaxprof.converting.run import convert_to_file
    from jaxprof.converting.text import describe

    written = convert_to_file(from_command_line(models, model_options, edge), expand_user(file))
    for line in describe(written):
        print(printable(line))
    for warning in written.warnings:
        say("warning", warning.message, warning.advice)


def models(format: options.OutputFormat = None, file: options.OutputFile = None) -> None:
    """List the built-in networks."""
    from jaxprof.cli.listings import list_models

    list_models(Output(format, file))
