"""Several matmuls of one input, such as attention's query, key and value, as one."""

import itertools
from typing import Any

import jax.numpy as jnp

from jaxprof.rewriting.dense import (
    Dense,
    as_dense_result,
    dense_layer,
    dense_product,
    dense_result,
    weights_matrix,
)
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "merged_projections",
        "one merged matmul",
        "One wide matmul reads its input once, and has less overhead than several narrow ones.",
        by_hand="Concatenate the weights of the layers that share an input, and split the result.",
        usual_gain=1.35,
        platforms=("cpu", "gpu", "tpu", "tflite"),
        needs_prepared_weights=True,
    )
]


def merged_projections(equation: Equation, program: Program) -> Match | None:
    first = dense_layer(equation, program)
    if not (first and program.is_prepared(first.weights)):
        return None
    found = (dense_layer(each, program) for each in program.readers(first.data) if each)
    layers = [x for x in found if x and program.is_prepared(x.weights) and can_merge(x, first)]
    if len(layers) < 2 or layers[0].equation is not equation:
        return None
    widths, by_output = [layer.outputs for layer in layers], first.rows == 1

    def compute(data: Any, *weights: Any) -> list[Any]:
        matrices = [weights_matrix(x, w, by_output) for x, w in zip(layers, weights, strict=True)]
        merged = jnp.concatenate(matrices, axis=0 if by_output else 1)
        product = dense_product(first, data, merged, by_output)
        parts = jnp.split(product, list(itertools.accumulate(widths[:-1])), axis=1)
        return list(map(as_dense_result, layers, parts))

    settings = f"{first.inputs} to {' + '.join(map(str, widths))}, {first.weights.aval.dtype}"
    operands = [first.data, *(layer.weights for layer in layers)]
    outputs = [layer.equation.outvars[0] for layer in layers]
    return Match("projection group", settings, (first.rows,), operands, outputs, compute)


def can_merge(one: Dense, other: Dense) -> bool:
    def traits(layer: Dense) -> tuple[Any, ...]:
        types = layer.weights.aval.dtype, dense_result(layer).dtype
        return layer.data, layer.data_axes, layer.side, types, layer.equation.params["precision"]

    return traits(one) == traits(other)
