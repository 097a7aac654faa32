"""A pool whose windows lie side by side, as a reshape and a reduction."""

from jax import Array

from jaxprof.rewriting.pools import padded_for_pool, pool_match, read_pool
from jaxprof.rewriting.program import Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "pool_reshape",
        "a reshape and a reduction",
        "Windows that do not overlap are axes of a reshape, and a plain reduction is faster than"
        " `reduce_window`.",
        by_hand="Reshape each pooled axis to (positions, window), and reduce over the windows."
        " `max` then shares a gradient among ties, where the pool gives it to the first.",
        usual_gain=1.5,
    )
]


def pool_reshape(equation: Equation, program: Program) -> Match | None:
    pool = read_pool(equation)
    if not pool or max(pool.dilation) > 1:
        return None
    axes = list(zip(pool.positions, pool.window, pool.strides, strict=True))
    if any(count > 1 and size != stride for count, size, stride in axes):
        return None

    def compute(data: Array) -> Array:
        data = padded_for_pool(pool, data)[tuple(slice(count * size) for count, size, _ in axes)]
        data = data.reshape([each for count, size, _ in axes for each in (count, size)])
        windows = range(1, data.ndim, 2)
        if pool.name == "average":
            return data.sum(windows)
        return data.max(windows) if pool.name == "max" else data.min(windows)

    return pool_match("pool", pool, equation.invars, equation, program, compute)
