"""Finds where the rules fit a model, and in which of its layers."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.graph.scoped import FLOW_PREFIX, SCOPE_PREFIX, ScopedModel
from jaxprof.graph.shardings import sharding_of
from jaxprof.rewriting.engine import RuleFailed, layer_of, rewrite, simplified
from jaxprof.rewriting.preparing import rewrite_prepared, split
from jaxprof.rewriting.program import Equation, Match, Program, equations_between
from jaxprof.rewriting.registry import all_rules
from jaxprof.rewriting.rule import Rule

# What a choice of rule is kept under: `layer_of` a match, and the match's shape.
SiteKey = tuple[str, tuple[int, ...]]


@dataclass
class RewriteSite:
    """All the places in a model that have one pattern with the same settings and shapes."""

    key: SiteKey
    kind: str  # as in `Match`
    # The rules that fit, the most promising first, each with its match at the first such place.
    matches: dict[Rule, tuple[Match, Program]] = field(default_factory=dict)
    # For each place, the layers that have a part in the pattern.
    places: list[list[Layer]] = field(default_factory=list)


def in_mesh_of(graph: LayerGraph) -> AbstractContextManager[Any]:
    return jax.set_mesh(graph.shardings.mesh) if graph.shardings else nullcontext()


def scoped_jaxpr(graph: LayerGraph) -> Any:
    """The closed jaxpr of `graph.whole`, in which each equation has its layer as a scope."""
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.aval.dtype, sharding=sharding_of(x.aval))
        for x in graph.whole.inputs
    ]
    with in_mesh_of(graph):
        return jax.make_jaxpr(ScopedModel(graph))(*shapes)


def variables_for(values: Iterable[Value], jaxpr: Any, graph: LayerGraph) -> dict[Any, Value]:
    """The arguments of a `scoped_jaxpr` that stand for any of these values, each with its value."""
    wanted, given = set(values), zip(jaxpr.invars, graph.whole.inputs, strict=True)
    return {variable: value for variable, value in given if value in wanted}


def find_sites(
    graph: LayerGraph, platform: str, prepared: Iterable[Value] = ()
) -> list[RewriteSite]:
    """`prepared` has the weights on which work may be done ahead of the calls."""
    rules = {rule: find for rule, find in all_rules().items() if platform in rule.platforms}
    sites: dict[SiteKey, RewriteSite] = {}

    def note(equation: Equation, program: Program) -> None:
        seen = set()
        for rule, find in rules.items():
            if match := find(equation, program):
                key = layer_of(match, program), match.shape
                site = sites.setdefault(key, RewriteSite(key, match.kind))
                site.matches.setdefault(rule, (match, program))
                if key not in seen:
                    seen.add(key)
                    site.places.append(layers_of(match, program, graph.layers))

    jaxpr = simplified(scoped_jaxpr(graph).jaxpr)
    weights = list(variables_for(prepared, jaxpr, graph))
    with in_mesh_of(graph), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuleFailed)  # A pattern that cannot be read does not fit.
        if weights:
            rewrite_prepared(jaxpr, weights, note)
        else:
            rewrite(jaxpr, note)
    return list(sites.values())


def layers_with_work_on(graph: LayerGraph, weights: Collection[Value]) -> list[Layer]:
    """The layers with work that depends only on these weights, and could be done ahead."""
    if not weights:
        return []
    jaxpr = scoped_jaxpr(graph).jaxpr
    with in_mesh_of(graph):
        ahead, _ = split(jaxpr, list(variables_for(weights, jaxpr, graph)), lambda *_: None)
    inside = (each for equation in ahead.eqns for each in internals.nested_equations(equation))
    return list(dict.fromkeys(graph.layers[x] for each in inside for x in _layer_numbers(each)))


def layers_of(match: Match, program: Program, layers: Sequence[Layer]) -> list[Layer]:
    own = equations_between(program, match.inputs, match.outputs)
    inside = [each for equation in own for each in internals.nested_equations(equation)]
    numbers = [x for each in inside for x in _layer_numbers(each)]
    # Inside one layer's own loop or call, only that loop or call has the scope.
    around = [x for each in program.callers for x in _layer_numbers(each)]
    return [layers[number] for number in dict.fromkeys(numbers or around[-1:])]


def _layer_numbers(equation: Equation) -> Iterator[int]:
    for scope in internals.scopes(equation):
        if scope.name.startswith((SCOPE_PREFIX, FLOW_PREFIX)):
            yield int(scope.name.rpartition("_")[2])
