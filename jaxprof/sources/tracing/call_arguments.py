"""The arguments of the call as the user writes it, and which of them are donated."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxprof.graph.jit_calls import JitCall, donations
from jaxprof.graph.layers import pieces_of
from jaxprof.graph.ops import Value
from jaxprof.sources.model import parameters_of
from jaxprof.sources.pytrees import is_array, nnx_objects_in, split_arrays
from jaxprof.sources.tracing.tracer import TracedModel


@dataclass(frozen=True, eq=False)
class Argument:
    name: str
    position: int | None  # None for a keyword
    tree: Any  # with shapes in place of its arrays
    values: Sequence[Value]  # its arrays in the graph
    holds_weights: bool


def takes_module(traced: TracedModel) -> bool:
    """Whether the model is one argument among others, as in `loss(model, x)`.

    So is an NNX model that is given a cache, since the two must be split together.
    """
    framework = traced.model.framework
    if callable(traced.source.method):
        return framework in ("nnx", "equinox")
    if framework != "nnx":
        return False
    state = traced.model.weights.tree([each.like for each in traced.model.weights.items])
    leaves = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "get_metadata"))
    # An array outside a variable is not shared with a state that was split off once.
    has_bare_arrays = any(map(is_array, leaves))
    return has_bare_arrays or bool(nnx_objects_in(traced.inputs.arguments(traced.inputs.shapes)))


def call_arguments(traced: TracedModel) -> list[Argument]:
    """A function's arguments include its weights. A module's own method takes only inputs."""
    source, weights = traced.source, traced.model.weights
    inputs = (traced.forward_graph or traced.graph).block.inputs
    shapes, count = _shapes(inputs), len(weights.items)
    value_of = dict(zip(map(id, shapes), inputs, strict=True))
    positional, keywords = traced.inputs.arguments(shapes[count:])
    parameters, held = dict(source.parameters), {}
    if takes_module(traced):
        held = {0: weights.tree(shapes[:count])}
        if callable(source.method):
            parameters = dict(parameters_of(source.function))
    elif traced.model.framework == "function":
        held = weights.tree(shapes[:count])
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if takes_module(traced) and not callable(source.method):
        names.insert(0, "model")

    def argument(name: str, position: int | None, tree: Any) -> Argument:
        values = [value_of[id(x)] for x in split_arrays(tree)[1] if id(x) in value_of]
        return Argument(name, position, tree, values, holds_weights=position in held)

    found = [
        argument(names[at] if at < len(names) else f"input{at}", at, tree)
        for at, tree in enumerate(_with_weights(positional, held))
    ]
    return found + [argument(name, None, tree) for name, tree in keywords.items()]


def arguments_sharing_arrays(traced: TracedModel) -> set[int]:
    """The positional arguments with an array that the call also gets in another place.

    JAX refuses to donate such an array, and a closed-over array would be gone for later calls.
    """
    source = traced.source
    held = {0: source.target} if takes_module(traced) else dict(source.weight_args)
    given = [split_arrays(each)[1] for each in _with_weights(source.inputs, held)]
    counts = Counter(id(array) for arrays in given for array in arrays)
    counts.update(map(id, traced.graph.constants.values()))
    return {
        at
        for at, arrays in enumerate(given)
        if at in source.shared_at_first
        or any(isinstance(array, jax.Array) and counts[id(array)] > 1 for array in arrays)
    }


def donate_arguments(traced: TracedModel, positions: Collection[int]) -> TracedModel:
    """The model as it would be traced with these positional arguments donated."""
    graph, made = traced.graph, set(traced.graph.whole.outputs)
    given = [
        x for each in call_arguments(traced) if each.position in positions for x in each.values
    ]
    results = [value for value in dict.fromkeys(graph.block.outputs) if value in made]
    old, new = _shapes(given), _shapes(results)
    pairs = donations([JitCall(old, new)], old, new)
    (whole,) = pieces_of([graph.whole.ops], graph.block.outputs)
    aliases = {
        old: new for old, new in graph.whole.input_output_aliases.items() if old in graph.constants
    }
    aliases |= {given[at]: results[result] for at, result in pairs.items()}
    return replace(traced, graph=replace(graph, whole=whole.donating(aliases)))


def _with_weights(inputs: Sequence[Any], held: dict[int, Any]) -> list[Any]:
    arguments = list(inputs)
    for at in sorted(held):
        arguments.insert(at, held[at])
    return arguments


def _shapes(values: Collection[Value]) -> list[Any]:
    return [jax.ShapeDtypeStruct(value.shape, value.aval.dtype) for value in values]
