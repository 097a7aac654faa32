"""Gives the exact GELU to TFLite's own op, as the converter does only for the tanh form.

Left alone, the exact GELU becomes dozens of ops, which take many times as long and pass through
infinities.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxprof.graph.ops import Op, Value


def arguments_of(ops: Sequence[Op]) -> dict[Op, Value]:
    """For each op that ends a `0.5 * x * erfc(-x / sqrt(2))`, its `x`."""
    makers = {value: op for op in ops for value in op.outputs}

    def operand(value: Value | None, primitive: str, factor: float | None = None) -> Value | None:
        op = makers.get(value) if value else None
        if op is None or op.primitive != primitive:
            return None
        others = [v for v in op.inputs if not _is_about(v, factor)]
        return others[0] if len(others) == 1 else None

    found = {}
    for op in ops:
        if op.primitive == "mul" and (x := operand(op.inputs[0], "mul", 0.5)):
            negated = operand(operand(op.inputs[1], "erfc"), "mul", math.sqrt(0.5))
            if operand(negated, "neg") is x:
                found[op] = x
    return found


def _is_about(value: Value, number: float | None) -> bool:
    if value.literal is None or number is None:
        return False
    return math.isclose(float(value.literal), number, rel_tol=1e-6)


def as_one_op(x: Any) -> Any:
    def gelu(x: Any, approximate: str) -> Any:
        return jax.nn.gelu(x, approximate=False)

    # The converter knows the op by PyTorch's name for it.
    return jax.lax.composite(gelu, name="aten.gelu.default")(x, approximate="none")
