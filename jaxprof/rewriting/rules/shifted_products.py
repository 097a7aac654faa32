"""Convolutions with few channels in a group, such as depthwise ones, as shifted products."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprof.rewriting.convolutions import (
    Convolution,
    convolution_match,
    read_convolution,
    window_slices,
)
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "shifted_products",
        "shifted products",
        "XLA's convolutions are slow with few channels in a group, and a sum of products is one "
        "vectorised loop.",
        by_hand="Pad the input, multiply a slice of it by each weight of the window, and add up.",
        usual_gain=10,
    )
]

# Each product is code of its own, so more would take too long to compile.
MOST_PRODUCTS = 128
# Without groups, XLA's own kernel is slow only for as few channels as an image has.
MOST_DENSE_INPUTS = 4


def shifted_products(equation: Equation, program: Program) -> Match | None:
    conv = read_convolution(equation)
    if not conv or math.prod(conv.window) * conv.inputs > MOST_PRODUCTS:
        return None
    if conv.groups == 1 and (conv.inputs > MOST_DENSE_INPUTS or max(conv.upsampling) > 1):
        return None
    return convolution_match(equation, conv, sum_of_products)


def sum_of_products(conv: Convolution, data: Array, other: Array) -> Array:
    other = other.astype(conv.dtype)
    slices = [
        (tap, channel, jnp.repeat(shifted[..., channel :: conv.inputs], conv.outputs, axis=-1))
        for tap, shifted in window_slices(conv, data.astype(conv.dtype))
        for channel in range(conv.inputs)
    ]
    if conv.is_weight_gradient:
        # One reduction of all the products reads the data once, where separate ones store slices.
        products = [x * other for _, _, x in slices]
        zeros = [np.zeros((), conv.dtype)] * len(products)
        rows = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), [data.ndim - 2])
        return jnp.stack(rows).reshape(*conv.window, conv.inputs, -1, other.shape[-1]).sum(-2)
    first, *rest = (x * other[tap][channel][(None,) * (x.ndim - 1)] for tap, channel, x in slices)
    return sum(rest, first)
