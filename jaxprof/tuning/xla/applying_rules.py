"""Rewrites a traced model by running the very module that `--emit` would write."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from types import ModuleType
from typing import Any

from jaxprof.errors import first_line
from jaxprof.graph import internals
from jaxprof.graph.ops import Value
from jaxprof.graph.rewrite_sites import in_mesh_of, scoped_jaxpr, variables_for
from jaxprof.graph.rewritten import rewritten_graph, run_ahead
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.tuning.bench import Rejected, failure_clause


def apply_rules(
    traced: TracedModel,
    module: ModuleType,
    prepared: Collection[Value],
    load: Callable[[Value], Any],
) -> TracedModel:
    """`prepared` has the weights on which work is done ahead, and `load` gives their arrays."""
    graph, find = traced.graph, module.chooser(module.choices())
    closed = scoped_jaxpr(graph)
    weights = variables_for(prepared, closed.jaxpr, graph)
    stored: dict[Value, Any] = {}
    try:
        with in_mesh_of(graph), warnings.catch_warnings():
            warnings.simplefilter("error", module.RuleFailed)
            if weights:
                ahead, jaxpr = module.split(closed.jaxpr, list(weights), find)
                stored = run_ahead(ahead, list(weights.values()), load)
            else:
                jaxpr = module.rewrite(module.simplified(closed.jaxpr), find)
        program = internals.as_program(jaxpr, closed.consts)
        return replace(traced, graph=rewritten_graph(graph, program, stored))
    except Exception as error:  # However a rule fails, the search goes on.
        raise Rejected(failure_clause(first_line(error))) from None
