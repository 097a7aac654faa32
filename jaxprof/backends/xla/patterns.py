"""Gives a measured case the patterns of its program, and its rows their fixes."""

from dataclasses import replace

from jaxprof.analysis.fixes import with_fixes
from jaxprof.errors import first_line
from jaxprof.graph.fix_sites import fix_sites
from jaxprof.graph.ops import Value
from jaxprof.graph.pitfalls import Pitfalls
from jaxprof.results.patterns import Patterns
from jaxprof.results.profile import Case
from jaxprof.sources.tracing.tracer import TracedModel


def with_patterns(case: Case, traced: TracedModel) -> Case:
    try:
        pitfalls = Pitfalls(traced.graph, traced.forward_graph)
        patterns = Patterns(
            sites=fix_sites(traced.graph, case.platform or "cpu", _unchanging_weights(traced)),
            promotions=[] if traced.variant.dtype == "float64" else list(pitfalls.promotions()),
            switches=list(pitfalls.switches()),
            scans=list(pitfalls.scans()),
        )
    except Exception as error:  # Whatever the error is, the measurements stand.
        note = f"No fixes are suggested, because looking for them failed: {first_line(error)}"
        return replace(case, notes=[*case.notes, note])
    return with_fixes(replace(case, patterns=patterns))


def _unchanging_weights(traced: TracedModel) -> list[Value]:
    """The weights that `tune` can prepare. A module that updates its state has none."""
    graph = traced.graph
    updates_state = len(graph.block.outputs) > traced.output_count
    if traced.is_train_step or traced.forward_graph or updates_state:
        return []
    weights = graph.block.inputs[: len(traced.model.weights.items)]
    donated = graph.whole.input_output_aliases
    return [value for value in weights if value not in donated]
