"""The layer graph of a model's gradient."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.layers import Layer, LayerGraph, pieces_of
from jaxprof.graph.ops import Flattener, Op, Value, nested_ops
from jaxprof.graph.passes import cut_passes
from jaxprof.graph.scoped import SCOPE_PREFIX, ScopedModel
from jaxprof.graph.shardings import sharding_of

_PULLBACK = "jaxprof_pullback"


def gradient_of(
    graph: LayerGraph, outputs: Sequence[Value], variables: Sequence[Value]
) -> LayerGraph | None:
    """The graph of the model's gradient, or None if no gradient reaches the `variables`.

    After the model's own inputs, the graph takes a cotangent for each of `outputs`, since XLA would
    fold a constant cotangent. It returns what the model computes, then the variables' gradients.
    """
    model, whole = ScopedModel(graph, is_differentiated=True), graph.whole
    cotangents = [Value(value.aval) for value in outputs]
    inputs = [*whole.inputs, *cotangents]

    def step(*arrays: Any) -> list[Any]:
        given = dict(zip(inputs, arrays, strict=True))

        def forward(varied: list[Any]) -> tuple[list[Any], list[Any]]:
            known = given | dict(zip(variables, varied, strict=True))
            results = model(*(known[value] for value in whole.inputs))
            by_value = dict(zip(whole.outputs, results, strict=True))
            return [by_value[value] for value in outputs], results

        ends, pull_back, results = jax.vjp(forward, [given[v] for v in variables], has_aux=True)
        with jax.named_scope(_PULLBACK):
            (gradients,) = pull_back(list(map(_reshard_like, ends, arrays[len(whole.inputs) :])))
        return [*results, *gradients]

    shardings = graph.shardings
    written = shardings.known if shardings else {}
    pairs = zip(cotangents, outputs, strict=True)
    requested = {cotangent: sharding_of(x.aval) or written.get(x) for cotangent, x in pairs}
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.aval.dtype, sharding=sharding_of(x.aval)) for x in inputs
    ]
    flattener = Flattener(opens_all=True)
    with jax.set_mesh(shardings.mesh) if shardings else nullcontext():
        body = flattener.flatten(internals.trace(step, *shapes), inputs)
    # A gradient is sharded as its variable is, since that is what an optimizer needs.
    requested |= zip(body.outputs, map(written.get, [*whole.outputs, *variables]), strict=True)
    body.inputs = [*graph.block.inputs, *cotangents]

    by_scope = {f"{SCOPE_PREFIX}{index}": layer for index, layer in enumerate(graph.layers)}
    layers: dict[Op, Layer] = {}
    backward: set[Op] = set()
    for op in nested_ops(body.ops):
        layers.update((op, by_scope[frame.name]) for frame in op.frames if frame.name in by_scope)
        backward.update(op for frame in op.frames if frame.name == _PULLBACK)
    (piece,) = pieces_of([body.ops], body.outputs)
    if set(cotangents).isdisjoint(piece.inputs):
        return None
    constants = graph.constants | flattener.constants
    block = cut_passes(body, layers, backward)
    if shardings:
        shardings = shardings.adding(requested)
    return LayerGraph(block, piece, constants, graph.compiler_options, shardings)


def _reshard_like(output: Any, cotangent: Any) -> Any:
    """On an explicit mesh, a cotangent must be sharded as its output is."""
    sharding = sharding_of(jax.typeof(output))
    if sharding and sharding != jax.typeof(cotangent).sharding:
        return jax.sharding.reshard(cotangent, sharding)
    return cotangent
