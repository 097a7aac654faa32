"""Compares the working tree with a revision, for the command line and for Python."""

import os
from dataclasses import dataclass, replace

from jaxprof.against.placing import WORKING_TREE, measure_somewhere
from jaxprof.against.revision import find_revision
from jaxprof.against.session import Goal, Pair, pooled_runs
from jaxprof.against.settling import unsettled
from jaxprof.against.side import TimeIsUp
from jaxprof.analysis.views import View
from jaxprof.comparing.comparison import Comparison, compare_runs
from jaxprof.comparing.evidence import FEWEST_PAIRS
from jaxprof.comparing.gate import Gate
from jaxprof.errors import JaxprofError, RequestError, first_few, plural
from jaxprof.interrupts import postponing_interrupts
from jaxprof.reports.comparison.sentences import gate_sentences
from jaxprof.reports.terminal.messages import progress_bar, say
from jaxprof.request import Request
from jaxprof.results.profile import GateResult, Profile
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save, save_again
from jaxprof.sources.script_step import ScriptStep


@dataclass(frozen=True)
class Result:
    comparison: Comparison  # of the pairs that were finished
    failure: JaxprofError | KeyboardInterrupt | None  # why it has no verdict


def run_against(
    request: Request,
    revision_name: str,
    gate: Gate,
    view: View,
    seconds: float,
    store: RunStore,
    saves: bool,
) -> Result:
    """A failure before the first pair is finished is raised."""
    _check(request)
    revision = find_revision(revision_name)
    if saves:
        store.check_writable()
    # A host lacks the command line's own types.
    view = View(depth=view.depth, group=view.group and str(view.group), filters=view.filters)
    goal = Goal(gate, view, max(request.measuring.repeat, FEWEST_PAIRS), seconds)
    pairs: list[Pair] = []

    def keep(pair: Pair) -> None:
        if pair.why_long_turns and not any(each.why_long_turns for each in pairs):
            note = (
                f"{pair.why_long_turns}, so the two versions run one after the other, instead of "
                "alternating."
            )
            say("note", note, "Drift then counts as noise, so a verdict may take more pairs.")
        pairs.append(pair)

    failure: JaxprofError | KeyboardInterrupt | None = None
    try:
        with progress_bar() as progress:
            measure_somewhere(request, revision, goal, store, keep, progress)
    except (JaxprofError, KeyboardInterrupt) as error:
        # Any other bad request may mean that the pairs are not of the models that were asked for.
        if not pairs or (isinstance(error, RequestError) and not isinstance(error, TimeIsUp)):
            raise
        failure = error
    if not pairs:  # A place was stopped.
        raise KeyboardInterrupt
    with postponing_interrupts():
        runs = pooled_runs(pairs, [revision.label, WORKING_TREE])
        runs = [save(store, run) for run in runs] if saves else runs
    result = _result(runs, len(pairs), goal, failure)
    gate_result = _gate_result(result.comparison)
    save_again(store, replace(runs[1], baseline=runs[0].id, gate=gate_result))
    return result


def _gate_result(comparison: Comparison) -> GateResult | None:
    if comparison.undecided:
        return GateResult(None, [comparison.undecided])
    sentences = gate_sentences(comparison)
    return GateResult(not comparison.breaches, sentences) if sentences else None


def _check(request: Request) -> None:
    fix = "Make a run of each revision, and compare them."
    request.measuring.refuse_sustained_run("--against", fix)
    if not hasattr(os, "mkfifo"):
        raise RequestError("--against needs Linux or macOS.", "On Windows, use WSL.")
    if not (request.model.is_named or isinstance(request.model.target, ScriptStep)):
        raise RequestError(
            "Each side builds its own model, so a live object cannot be compared with a revision.",
            'Give its name: "file.py:name" or "package.module:name".',
        )


def _result(
    runs: list[Profile], pairs: int, goal: Goal, failure: JaxprofError | KeyboardInterrupt | None
) -> Result:
    comparison = compare_runs(runs, goal.gate, view=goal.view)
    done = f"{plural(pairs, 'pair')} of processes"
    if pairs < goal.fewest_pairs:
        why = f"Only {done} finished, and a verdict needs {goal.fewest_pairs}."
    elif doubts := [f"{row.label} by {high - 1:.0%}" for row, high in unsettled(comparison)]:
        why = f"After {done}, these could be slower: {first_few(doubts)}."
    else:
        return Result(comparison, failure)
    undecided = f"The gate has no verdict. {why}" if goal.gate.is_set else why
    if isinstance(failure, TimeIsUp) and pairs < goal.fewest_pairs:
        failure = RequestError(f"{undecided} {failure.cause}", failure.fix)
    elif isinstance(failure, TimeIsUp) or not failure:
        failure = RequestError(undecided, "Raise --time or --fail-above.")
    return Result(replace(comparison, breaches=[], undecided=undecided), failure)
