"""`compare` and `report`, the commands that read several saved runs."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.errors import RunError
from jaxprof.reports.terminal.messages import say
from jaxprof.results.store import RunStore

if TYPE_CHECKING:
    from jaxprof.comparing.comparison import Comparison

GATE_FAILED = 1


class ComparisonSortKey(StrEnum):
    change = "change"
    order = "order"
    time = "time"


def compare(
    *,
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN", help=f"The baseline first. {options.RUN} RUN@N is one case."),
    ],
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if the model, or a layer with at least 2% of its time, is clearly "
            "slower by more than this, as in 10%.",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Exit with 1 if the model takes longer than this, as in 30ms."
        ),
    ] = None,
    fail_memory_above: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if the model's memory grows by more than this, as in 5%.",
        ),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Exit with 1 if the model needs more memory than this, as in 16GB."
        ),
    ] = None,
    fail_flops_above: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with 1 if the FLOPs of the model, or of a layer with at least 2% of them, "
            "grow by more than this, as in 5%.",
        ),
    ] = None,
    fail_on_recompile: Annotated[
        bool,
        typer.Option(
            "--fail-on-recompile", metavar="", help="Exit with 1 if a job has a new recompile."
        ),
    ] = False,
    alone: Annotated[
        bool,
        typer.Option(
            "--alone", metavar="", help="Compare the Alone times: each layer timed by itself."
        ),
    ] = False,
    sort: Annotated[
        ComparisonSortKey,
        typer.Option(metavar="KEY", help="change, order or time.", rich_help_panel="Output"),
    ] = ComparisonSortKey.change,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Show only the N rows that changed most.", rich_help_panel="Output"
        ),
    ] = None,
    table: Annotated[options.ViewOptions, Taking(only=["depth", "group", "filters"])],
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Compare runs layer by layer, and optionally fail if the later ones are slower."""
    from jaxprof.comparing.comparison import compare_runs
    from jaxprof.comparing.gate import Gate

    gate = Gate.of(
        fail_above, budget, fail_memory_above, max_memory, fail_flops_above, fail_on_recompile
    )
    output, store = Output(format, file, runs), RunStore(logdir)
    view = table.as_view()
    comparison = compare_runs([store.load(run) for run in runs], gate, alone, view)
    show_comparison(comparison, output, sort, top)
    show_verdict(comparison)


def show_comparison(comparison: "Comparison", output: Output, sort: str, top: int | None) -> None:
    from jaxprof.reports.comparison.formats import render_comparison
    from jaxprof.reports.comparison.sentences import doubts_of

    if comparison.tables or output.format != "table":
        try:
            output.write(render_comparison(comparison, output.format, sort, top, output.screen))
        except RunError as error:
            if not comparison.gate.is_set:
                raise
            say("error", error.cause)  # The exit code stays the gate's verdict.
    for doubt in doubts_of(comparison):
        say("warning", doubt)


def show_verdict(comparison: "Comparison") -> None:
    """Exits if the gate fails."""
    from jaxprof.reports.comparison.sentences import why_it_passes

    for failure in comparison.failures:
        say("failed", failure)
    if comparison.breaches:
        raise typer.Exit(GATE_FAILED)
    if comparison.gate.is_set:
        why = why_it_passes(comparison)
        say("passed", f"{why[0].upper()}{why[1:]}.")


def report(
    *,
    runs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN", help=f"The latest by default. {options.RUN}", show_default=False
        ),
    ] = None,
    file: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The page.", readable=False),
    ] = Path("report.html"),
    table: Annotated[options.ViewOptions, Taking(only=["group", "filters"])],
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Write one HTML file with charts and a searchable table. It works offline."""
    from jaxprof.reports.page.document import render_page

    output, store = Output(None, file, runs or ()), RunStore(logdir)
    view = table.as_view()
    profiles = [store.load(run) for run in runs or ["latest"]]
    if len(profiles) == 1:
        profiles = store.with_baseline(profiles[0])
    output.write(render_page(profiles, view))
    if str(file) != "-":
        say("wrote", str(file))
