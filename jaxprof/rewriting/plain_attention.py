"""Finds the queries, keys, values, biases and masks of attention, in any order of axes."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from jaxprof.rewriting.attention import Attention, attention_ending_in
from jaxprof.rewriting.chunks import matmul_axes
from jaxprof.rewriting.program import Atom, Equation, Program, variables
from jaxprof.rewriting.softmax import ScoreAxes, ScoreChange, softmax_stages


class PlainAttention(NamedTuple):
    """An axis is named by the axis of the scores that it stands for, or by FEATURES."""

    attention: Attention
    changes: tuple[ScoreChange, ...]  # scales, then biases, then masks
    groups: tuple[list[int], ...]  # the axes of the batch, the heads, the queries and the keys
    operands: list[tuple[Atom, ScoreAxes]]  # the queries, the keys and the values
    result_axes: ScoreAxes


FEATURES = -1


def read_plain_attention(equation: Equation, program: Program) -> PlainAttention | None:
    attention = attention_ending_in(equation, program)
    if not attention or len(attention.ends) > 1:
        return None  # In a step that takes its own gradient, the backward pass reads the scores.
    shape = attention.scores.outvars[0].aval.shape
    sources = {at: x for at, x in enumerate(matmul_axes(attention.scores)) if shape[at] > 1}
    batch = [at for at, x in sources.items() if None not in x]
    free = [[at for at, x in sources.items() if x[1 - side] is None] for side in (0, 1)]
    pair = [
        (x, named_axes(x, {own[side]: at for at, own in sources.items()}))
        for side, x in enumerate(attention.scores.invars)
    ]
    for key_side, weight_side in itertools.product((0, 1), repeat=2):
        if len(free[key_side]) != 1:
            continue
        stages = softmax_stages(attention, free[key_side][0], program)
        weights = stages.get(equation.invars[weight_side])
        if not weights or weights.name != "weights":
            continue
        if not all(map(program.readers, variables(x.operand for x in weights.changes))):
            return None  # A scale, bias or mask is made inside a function with a custom derivative.
        summed, shared = equation.params["dimension_numbers"]
        if [weights.axes[at] for at in summed[weight_side]] != free[key_side]:
            return None
        own, other = ((*summed[side], *shared[side]) for side in (weight_side, 1 - weight_side))
        values = equation.invars[1 - weight_side]
        value_axes = named_axes(
            values, {b: weights.axes[a] for a, b in zip(own, other, strict=True)}
        )
        operands = [pair[1 - key_side], pair[key_side], (values, value_axes)]
        left, right = (value_axes, weights.axes) if weight_side else (weights.axes, value_axes)
        result_axes = tuple(
            right[b or 0] if a is None else left[a] for a, b in matmul_axes(equation)
        )
        groups = (batch[:-1], batch[-1:], free[1 - key_side], free[key_side])
        plain = PlainAttention(attention, weights.changes, groups, operands, result_axes)
        return plain if fits_library(plain) else None
    return None


def named_axes(operand: Atom, names: Mapping[int | None, int | None]) -> ScoreAxes:
    sizes = enumerate(operand.aval.shape)
    return tuple(names.get(at, FEATURES) if size > 1 else None for at, size in sizes)


def fits_library(plain: PlainAttention) -> bool:
    if any(axes.count(FEATURES) != 1 for _, axes in plain.operands):
        return False
    types = {(x.aval.dtype, x.aval.shape[axes.index(FEATURES)]) for x, axes in plain.operands}
    key_axes, value_axes = (set(axes) - {None} for _, axes in plain.operands[1:])
    turns = [{"mul": 0, "div": 0, "add": 1}.get(x.name, 2) for x in plain.changes]
    return len(types) == 1 and key_axes == value_axes and turns == sorted(turns)
