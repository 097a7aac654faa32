"""`jaxprof run`, inside the script's process."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from jaxprof.analysis.views import View
from jaxprof.errors import JaxprofError
from jaxprof.job.options import JobOptions
from jaxprof.job.recording import NO_JAX, Recording
from jaxprof.job.script import Script
from jaxprof.reports.terminal.messages import say
from jaxprof.streams import guarded_streams

_IN_CHILDREN = "If it starts other processes that do, give each its own `jaxprof run`."


def start(settings: Mapping[str, Any], started: float) -> None:
    recording = Recording(JobOptions(**settings["job"]), started)

    def report(is_whole: bool, notes: Sequence[str]) -> None:
        # The script may have pointed them at its log, or closed them.
        out, err = (x if x and not x.closed else None for x in (sys.__stdout__, sys.__stderr__))
        with redirect_stdout(out), redirect_stderr(err), guarded_streams():
            try:
                _report(recording, is_whole, notes, settings["output"])
            except JaxprofError as error:
                say("error", error.cause, error.fix)
            except KeyboardInterrupt:
                pass

    Script(recording, report)


def _report(
    recording: Recording, is_whole: bool, notes: Sequence[str], shown: Mapping[str, Any]
) -> None:
    profile = recording.finish(is_whole, notes, on_naming=lambda text: say("note", text))
    for problem in recording.problems:
        say("warning", problem.cause, problem.fix)
    if profile is None:
        if not recording.problems:
            say("note", NO_JAX.format(recording.options.name), _IN_CHILDREN * is_whole)
    elif profile.job[0].process and profile.id:
        say("note", f"Process {profile.job[0].process} saved its part of run {profile.id}.")
    else:
        from jaxprof.cli.options import RunFormat
        from jaxprof.cli.output import Output

        view = View(**shown["view"] | {"columns": tuple(shown["view"]["columns"])})
        output = Output(RunFormat(shown["format"]), shown["file"] and Path(shown["file"]))
        if output.format == "table" and not shown["file"]:
            print()
        output.show_profile(profile, view)
