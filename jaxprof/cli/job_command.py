"""`jaxprof run`."""

import os
import sys
from contextlib import nullcontext, redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from jaxprof.analysis.views import View
from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.errors import JaxprofError, RequestError
from jaxprof.job.options import DEFAULT_SKIP, JobOptions, check_script, cpu_device_variables
from jaxprof.options.groups import ModelOptions
from jaxprof.reports.terminal.messages import say
from jaxprof.results.store import RunStore

if TYPE_CHECKING:
    from jaxprof.job.supervisor import JobOutcome


def run(
    *,
    script: Annotated[
        str,
        typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module."),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")
    ] = None,
    is_module: Annotated[
        bool, typer.Option("-m", metavar="", help="Run a module, as python -m does.")
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Stop the script once N steps are measured, after --skip."),
    ] = None,
    skip: Annotated[
        int,
        typer.Option(metavar="N", help="How many steps to run before tracing starts."),
    ] = DEFAULT_SKIP,
    model_options: Annotated[ModelOptions, Taking(only=["cpu_devices"])],
    table: options.ViewOptions,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Run a script unedited, and show where the whole job's time went. Options go before it."""
    if not hasattr(os, "fork"):
        raise RequestError("`jaxprof run` needs Linux or macOS.", "On Windows, use WSL.")
    from jaxprof.job.job_process import exit_as
    from jaxprof.job.supervisor import supervise

    view = table.as_view()
    output = Output(format, file, [script])
    output.check_measurable(alone=False)
    if not is_module:
        check_script(script)
    if not no_save:
        RunStore(logdir).check_writable()
    job = JobOptions(
        script,
        None if no_save else str(logdir),
        skip,
        steps,
        ["jaxprof", *sys.argv[1:]],
        [script.partition(".")[0]] if is_module else [],
    )
    environment = cpu_device_variables(model_options.cpu_devices)
    outcome = supervise([*_for_python(script, is_module), *(arguments or ())], job, environment)
    # A file or a pipe on standard output is the script's, unless the tables were asked for there.
    is_for_stdout = format is not None or file is not None or sys.stdout.isatty()
    with (
        suppress(KeyboardInterrupt),
        nullcontext() if is_for_stdout else redirect_stdout(sys.stderr),
    ):
        try:
            _show(outcome, script, output, view, follows_script=format is None and file is None)
        except JaxprofError as error:
            say("error", error.cause, error.fix)
    exit_as(outcome.code)


def _for_python(script: str, is_module: bool) -> list[str]:
    """The arguments with which Python runs the script. A lone `-` is standard input."""
    if is_module:
        return ["-m", script]
    return [script] if script == "-" else ["--", script]


def _show(
    outcome: "JobOutcome", script: str, output: Output, view: View, follows_script: bool
) -> None:
    from jaxprof.job.recording import NO_JAX

    profile = outcome.profile
    for problem in outcome.problems:
        say("warning", problem.cause, problem.fix)
    if profile and profile.job[0].process and profile.id:
        say("note", f"Process {profile.job[0].process} saved its part of run {profile.id}.")
    elif profile:
        if follows_script:
            print()
        output.show_profile(profile, view)
    elif outcome.was_cut_short:
        say("note", f"{script} ended before any JAX call was recorded, so no run was saved.")
    elif not outcome.problems:
        in_children = "If it runs JAX in subprocesses, give each its own `jaxprof run`."
        say("note", NO_JAX.format(script), "" if outcome.code else in_children)
