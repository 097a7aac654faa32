"""`jaxprof capture`."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from jaxprof.cli import options
from jaxprof.cli.output import Output
from jaxprof.errors import JaxprofError, RequestError
from jaxprof.reports.terminal.messages import progress_bar, say
from jaxprof.results.profile import Profile
from jaxprof.results.store import DEFAULT_LOGDIR, RunStore
from jaxprof.results.user_input import parse_amount

_IN_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
# XProf's client takes whole milliseconds in 32 bits, and a trace is held in the job's memory.
_SHORTEST_S, _LONGEST_DURATION_S, _LONGEST_WAIT_S = 0.001, 600.0, 7 * 24 * 3600.0


def capture(
    *,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN | HOST:PORT]",
            help="A job under `jaxprof run`, by default the one that is running in the log "
            "folder. Or the address of a job that has called jax.profiler.start_server.",
            show_default=False,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many steps to trace; by default up to 25, or 5 s."),
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="For an address, how long to trace; 2s by default."),
    ] = None,
    wait: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="How long to wait for the job's next call (20s, or five steps), or for an "
            "address's trace (30s).",
        ),
    ] = None,
    table: options.ViewOptions,
    format: options.OutputRunFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
    no_save: options.NoSave = False,
) -> None:
    """Trace a few steps of a running job now, and print their tables. The job goes on."""
    from jaxprof.job.capturing import profiler_server
    from jaxprof.runner.saving import save

    view, output, store = table.as_view(), Output(format, file), RunStore(logdir)
    output.check_measurable(alone=False)
    wait_s = _seconds(wait, "--wait", _LONGEST_WAIT_S)
    duration_s = _seconds(duration, "--duration", _LONGEST_DURATION_S)
    if not no_save:
        store.check_writable()
    if address := profiler_server.parse_address(target or ""):
        if steps is not None:
            cause = (
                "--steps needs a job under `jaxprof run`, since JAX's profiler server does not "
                "count steps."
            )
            raise RequestError(cause, "Give --duration, as in --duration 5s.")
        duration_s = duration_s or profiler_server.DEFAULT_DURATION_S
        write_s = wait_s or profiler_server.WRITE_S
        profile = profiler_server.capture_server(address, duration_s, write_s, store.logdir)
        profile = replace(profile, command=["jaxprof", *sys.argv[1:]])
    elif duration_s:
        raise RequestError("--duration is for HOST:PORT.", "For a job under `run`, give --steps.")
    else:
        profile = _capture_job(store, target, steps, wait_s)
    try:
        profile = profile if no_save else save(store, profile)
    except JaxprofError:  # A window cannot be taken again, so it is shown all the same.
        output.show_profile(profile, view)
        raise
    output.show_profile(profile, view)
    _offer_comparison(profile, logdir)


def _seconds(text: str | None, flag: str, longest_s: float) -> float | None:
    seconds = parse_amount(text, _IN_SECONDS, flag, "a time and its unit, as in 30s or 5m")
    if seconds is not None and not _SHORTEST_S <= seconds <= longest_s:
        raise RequestError(f"{flag} cannot be '{text}'.", f"Give from 1ms to {longest_s:g}s.")
    return seconds


def _capture_job(
    store: RunStore, run: str | None, steps: int | None, wait_s: float | None
) -> Profile:
    if not hasattr(os, "fork"):
        raise RequestError("`jaxprof capture` needs Linux or macOS.", "On Windows, use WSL.")
    from jaxprof.job.capturing.asking import capture_job, find_job
    from jaxprof.job.capturing.messages import MOST_STEPS, Stage

    if steps is not None and not 1 <= steps <= MOST_STEPS:
        raise RequestError(f"--steps cannot be {steps}.", f"Give 1 to {MOST_STEPS:,}.")
    job, stages = find_job(store, run), list(Stage)
    with progress_bar() as show:

        def on_progress(stage: Stage) -> None:
            show(f"{job}: {stage}", stages.index(stage) / stages.index(Stage.DONE))

        profile, problems = capture_job(store, job, steps, wait_s, on_progress)
    for problem in problems:
        say("warning", problem)
    return profile


def _offer_comparison(profile: Profile, logdir: Path | str) -> None:
    if profile.id and profile.job and (window := profile.job[0].capture):
        words = ["jaxprof", "compare", str(window.job), profile.id]
        if str(logdir) != DEFAULT_LOGDIR:
            words += ["--logdir", str(logdir)]
        say("note", f"To compare it with the job's start, run:\n  {shlex.join(words)}")
