"""Rewrites a model by the rules that `--rule` names, before it is converted."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxprof.backends.tflite.converter.convert import is_key
from jaxprof.backends.tflite.converter.float_parts import kept_layers
from jaxprof.errors import RequestError, RunError, did_you_mean, first_line
from jaxprof.graph import internals
from jaxprof.graph.layers import Layer, LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.graph.rewrite_sites import (
    find_sites,
    in_mesh_of,
    layers_of,
    scoped_jaxpr,
    variables_for,
)
from jaxprof.graph.rewritten import rewritten_graph, run_ahead
from jaxprof.rewriting.engine import RuleFailed
from jaxprof.rewriting.preparing import split
from jaxprof.rewriting.program import Equation, Finder, Match, Program
from jaxprof.rewriting.registry import all_rules
from jaxprof.rewriting.rule import Rule
from jaxprof.sources.tracing.tracer import TracedModel

PLATFORM = "tflite"  # among a rule's `platforms`


def rule_places(traced: TracedModel) -> dict[Rule, list[list[str]]]:
    """For each rule that fits the model, the names of the layers at each of its places."""
    found: dict[Rule, list[list[str]]] = {}
    for site in find_sites(traced.graph, PLATFORM, _fixed_arrays(traced)):
        names = [[layer.name for layer in place] for place in site.places if place]
        for rule in site.matches:
            found.setdefault(rule, []).extend(names)
    return found


def apply_rules(traced: TracedModel, texts: Sequence[str]) -> TracedModel:
    """Each text is `RULE` or `RULE:LAYERS`. A rule's work on the weights is done here, once."""
    graph, loaders, used = traced.graph, traced.loaders(), set[str]()
    choices = {text: _parse(text, graph) for text in texts}

    def find(equation: Equation, program: Program) -> Match | None:
        for text, (finder, layers) in choices.items():
            if not (match := finder(equation, program)):
                continue
            if layers is None or layers.intersection(layers_of(match, program, graph.layers)):
                used.add(text)
                return match
        return None

    closed = scoped_jaxpr(graph)
    weights = variables_for(_fixed_arrays(traced), closed.jaxpr, graph)
    with in_mesh_of(graph), warnings.catch_warnings():
        warnings.simplefilter("error", RuleFailed)
        try:
            ahead, jaxpr = split(closed.jaxpr, list(weights), find)
        except RuleFailed as error:
            raise RunError(f"A rule failed: {first_line(error)}", "Drop --rule.") from error
        stored = run_ahead(
            ahead, list(weights.values()), lambda x: np.asarray(loaders[x](), x.aval.dtype)
        )
    if unused := [text for text in texts if text not in used]:
        fix = "Drop it. `jaxprof tune --device tflite` tries the rules that fit."
        raise RequestError(f"--rule {unused[0]} fits no operation of {traced.name}.", fix)
    program = internals.as_program(jaxpr, closed.consts)
    return replace(traced, graph=rewritten_graph(graph, program, stored), unopened_graph=None)


def _fixed_arrays(traced: TracedModel) -> list[Value]:
    """In a file, state and closed-over arrays are as constant as parameters are."""
    graph = traced.graph
    fixed = [*graph.block.inputs[: len(traced.model.weights.items)], *graph.constants]
    return [value for value in fixed if not is_key(value)]


def _parse(text: str, graph: LayerGraph) -> tuple[Finder, set[Layer] | None]:
    name, _, pattern = text.partition(":")
    finders = {rule.name: find for rule, find in all_rules().items() if PLATFORM in rule.platforms}
    if name not in finders:
        fix = f"{did_you_mean(name, finders)}They are: {', '.join(sorted(finders))}."
        raise RequestError(f"TFLite has no rule '{name}'.", fix)
    if not pattern:
        return finders[name], None
    found = kept_layers([pattern], [layer.name for layer in graph.layers], f"In --rule {name},")
    return finders[name], {graph.layers[index] for index in found}
