"""`jaxprof tune`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from jaxprof.analysis.views import check_count
from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.cli.script_options import ScriptOptions
from jaxprof.errors import RunError
from jaxprof.options.groups import EdgeOptions, MeasuringOptions, ModelOptions, RemoteOptions
from jaxprof.reports.terminal.messages import say
from jaxprof.results.profile import DEPARTURE
from jaxprof.results.store import RunStore
from jaxprof.tuning.options import Limits

LIMIT_MISSED = 1
# The other warnings are about the layers' times, which this table does not show.
_ABOUT_THE_MODEL = (
    DEPARTURE,
    "gpu-unused",
    "not-finite",
    "throttled",
    "training-mode",
    "random-quantization",
    "calibrated-on-input",
    "damaged-pictures",
    "low-accuracy",
    "one-class",
)


def tune(
    model: options.OptionalModel = None,
    max_error: options.MaxError = None,
    min_agreement: options.MinAgreement = None,
    max_memory: options.MaxMemory = None,
    time: options.Time = None,
    *,
    script: ScriptOptions,
    model_options: ModelOptions,
    measuring: Annotated[
        MeasuringOptions,
        Taking(
            without=["rate", "duration"], help={"repeat": "Confirm the best in N fresh processes."}
        ),
    ],
    edge: EdgeOptions,
    remote: RemoteOptions,
    emit: options.Emit = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", help="Show only the N best changes.", rich_help_panel="Output"),
    ] = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Try changes to a model, measure each against the original, and say which to make."""
    from jaxprof.reports.tuning import render_tuning, verdict_of
    from jaxprof.request import make_request

    check_count("top", top)
    if file and file.suffix == ".tflite" and not emit:  # As for `convert`, and never the table.
        emit, file = file, None
    limits, output = Limits.of(max_error, max_memory, time, min_agreement), Output(format, file)
    request = make_request(
        script.target(model),
        model_options=model_options,
        measuring=measuring,
        edge=edge,
        remote=remote,
        command=["jaxprof", *sys.argv[1:]],
    )
    try:
        with redirect_stdout(sys.stderr):
            from jaxprof.tuning import run

            result = run.tune(request, limits, RunStore(logdir), not no_save, emit)
    except KeyboardInterrupt:
        say("interrupted", "Nothing had been tried yet.")
        raise
    output.write(render_tuning(result, output.format, top, output.screen))
    for warning in result.original.cases[0].warnings:
        if warning.code in _ABOUT_THE_MODEL:
            say("warning", warning.message, warning.advice)
    if result.emit_failure:
        raise RunError(result.emit_failure, "The output above shows another way to get the result.")
    if emit and not result.is_emitted:
        why = "the diff is the whole change" if result.best else "no change is recommended"
        say("note", f"{emit} was not written, since {why}.")
    if result.failure:
        raise RunError(result.failure, "The table has what was tried before that.")
    if result.partial:
        say("interrupted", "The table has what was tried so far.")
        raise KeyboardInterrupt
    if not result.meets_limits:
        if file or output.format != "table":
            say("failed", verdict_of(result))
        raise typer.Exit(LIMIT_MISSED)
