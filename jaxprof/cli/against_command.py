"""`jaxprof layers MODEL --against REV`."""

from jaxprof.against.options import AgainstOptions
from jaxprof.against.run import run_against
from jaxprof.analysis.views import View
from jaxprof.cli.compare_commands import show_comparison, show_verdict
from jaxprof.cli.options import Format
from jaxprof.cli.output import Output
from jaxprof.comparing.gate import Gate
from jaxprof.errors import RequestError
from jaxprof.largest.goal import LargestOptions
from jaxprof.reports.terminal.messages import say
from jaxprof.request import Request
from jaxprof.results.store import RunStore


def layers_against(
    request: Request,
    options: AgainstOptions,
    limits: LargestOptions,
    view: View,
    output: Output,
    store: RunStore,
    saves: bool,
) -> None:
    _check(limits, output)
    gate = Gate(
        fail_above=options.fail_above,
        budget_ms=limits.budget,
        memory_above=options.fail_memory_above,
        max_memory=limits.max_memory,
        flops_above=options.fail_flops_above,
    )
    revision = str(options.against)
    try:
        result = run_against(request, revision, gate, view, options.seconds, store, saves)
    except KeyboardInterrupt:
        say("interrupted", "No run was saved.")
        raise
    show_comparison(result.comparison, output, "change", view.top)
    if isinstance(result.failure, KeyboardInterrupt):
        say("interrupted", "There is no verdict.")
    if result.failure:
        raise result.failure
    show_verdict(result.comparison)


def _check(limits: LargestOptions, output: Output) -> None:
    if limits.largest:
        raise RequestError("--largest cannot be combined with --against.", "Drop one of them.")
    if output.format not in Format.__members__:
        cause = f"A comparison cannot be written as {output.format}."
        raise RequestError(cause, "Choose table, csv, json or md.")
