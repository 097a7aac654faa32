"""A pool, as one strided slice for each place in its window."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from jaxprof.rewriting.pools import MOST_POOL_SLICES, pool_match, pool_taps, read_pool
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "pool_slices",
        "strided slices",
        "Elementwise work on slices is vectorised and fused, where `reduce_window` may not be.",
        by_hand="Take a strided slice for each place in the window, and add the slices up, or"
        " keep the larger with `jnp.where(new > old, new, old)`.",
        usual_gain=2,
        platforms=("cpu", "gpu", "tpu", "tflite"),
    )
]


def pool_slices(equation: Equation, program: Program) -> Match | None:
    pool = read_pool(equation)
    if not pool or math.prod(pool.window) > MOST_POOL_SLICES:
        return None
    combine = {"max": jnp.maximum, "min": jnp.minimum, "average": jnp.add}[pool.name]

    def compute(data: Array) -> Array:
        return functools.reduce(combine, pool_taps(pool, data))

    return pool_match("pool", pool, equation.invars, equation, program, compute)
