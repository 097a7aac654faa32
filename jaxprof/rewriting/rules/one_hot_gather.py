"""A matmul with a one-hot array as a gather, and its weight gradient as a scatter-add.

The matmul multiplies every value that it does not pick by 0, so an infinity or a NaN there makes
the result NaN. Both replacements do the same.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprof.rewriting.chunks import operand_axes, resized_settings
from jaxprof.rewriting.gradients import with_gradients_of
from jaxprof.rewriting.program import Atom, Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "one_hot_gather",
        "a gather",
        "A matmul with a one-hot array reads the whole table for each index, to pick one row.",
        by_hand="Use an embedding layer, or `table[indices]` with zeros for an index that is"
        " negative or out of range.",
        usual_gain=10,
        platforms=("cpu", "gpu", "tpu", "tflite"),
    )
]


class OneHot(NamedTuple):
    indices: Atom
    axis: int  # of the classes
    # Lays the indices out like the one-hot array, with an axis of 1 for the classes.
    lay_out: Callable[[Array], Array]


def one_hot_gather(equation: Equation, program: Program) -> Match | None:
    if equation.primitive.name != "dot_general":
        return None
    if any(not x.aval.size or x.aval.dtype.kind == "c" for x in equation.invars):
        return None
    if equation.outvars[0].aval.dtype == bool:
        return None
    for side, operand in enumerate(equation.invars):
        one_hot = read_one_hot(operand, program)
        if one_hot and (match := one_hot_match(equation, side, one_hot)):
            return match
    return None


def read_one_hot(operand: Atom, program: Program) -> OneHot | None:
    """Finds `indices == arange(classes)` behind any casts and changes of layout."""
    test, steps = layout_steps(operand, program)
    if not test or test.primitive.name != "eq":
        return None
    for indices, counter in (test.invars, test.invars[::-1]):
        iota, counter_steps = layout_steps(counter, program)
        if not iota or iota.primitive.name != "iota":
            continue
        classes = iota.params["shape"][iota.params["dimension"]]
        dtypes = [x.outvars[0].aval.dtype for x in (iota, *counter_steps)]
        if classes < 2 or any(x.kind not in "iu" or np.iinfo(x).max < classes for x in dtypes):
            continue
        for axis in range(operand.aval.ndim):
            axes = traced_axes(
                [*counter_steps, test, *steps], axis, classes, test.invars.index(counter)
            )
            if axes and axes[0] == iota.params["dimension"]:
                own = axes[len(counter_steps) + 1 :]
                return one_hot_of(indices, test, steps, own)
    return None


def one_hot_of(
    indices: Atom, test: Equation, steps: list[Equation], axes: list[int]
) -> OneHot | None:
    """`axes` has the classes' axis in the result of `test`, and then in that of each step."""
    shape = list(test.outvars[0].aval.shape)
    classes, shape[axes[0]] = shape[axes[0]], 1
    if indices.aval.ndim and indices.aval.shape[axes[0]] != 1:
        return None

    def lay_out(array: Array) -> Array:
        array = jnp.broadcast_to(array, shape)
        for step, axis in zip(steps, axes[1:], strict=True):
            if step.primitive.name not in ("convert_element_type", "pvary"):
                array = step.primitive.bind(array, **resized_settings(step, axis, classes, 1))
        return array

    return OneHot(indices, axes[-1], lay_out)


def layout_steps(atom: Atom, program: Program) -> tuple[Equation | None, list[Equation]]:
    """The casts and changes of layout that end in `atom`, and the equation before them."""
    names = ("convert_element_type", "transpose", "reshape", "broadcast_in_dim", "pvary")
    steps: list[Equation] = []
    while (maker := program.maker(atom)) and maker.primitive.name in names:
        steps.insert(0, maker)
        atom = maker.invars[0]
    return maker, steps


def traced_axes(steps: list[Equation], axis: int, size: int, side: int) -> list[int] | None:
    """Where the last step's `axis` is before each step. At the test, it follows operand `side`."""
    axes = [axis]
    for step in reversed(steps):
        is_whole = step.outvars[0].aval.shape[axes[0]] == size
        found = operand_axes(step, axes[0], size) if is_whole else None
        before = found[side if step.primitive.name == "eq" else 0] if found else None
        if before is None:
            return None
        axes.insert(0, before)
    return axes


def one_hot_match(equation: Equation, side: int, one_hot: OneHot) -> Match | None:
    summed, batch = equation.params["dimension_numbers"]
    (hot, other), (output,) = equation.invars[:: -1 if side else 1], equation.outvars
    classes, dtype = hot.aval.shape[one_hot.axis], output.aval.dtype
    free = [
        [at for at in range(x.aval.ndim) if at not in (*summed[own], *batch[own])]
        for own, x in enumerate(equation.invars)
    ]
    is_gather = tuple(summed[side]) == (one_hot.axis,)
    if not is_gather and free[side] != [one_hot.axis]:
        return None
    examples = [hot.aval.shape[at] for at in batch[side]]
    rows = [hot.aval.shape[at] for at in free[side]]
    columns = [other.aval.shape[at] for at in free[1 - side]]
    width = int(np.prod(columns))

    def compute(indices: Array, values: Array) -> Array:
        order = (*batch[side], *summed[side], *free[side])
        indices = one_hot.lay_out(indices).transpose(order).reshape(*examples, -1)
        order = (*batch[1 - side], *summed[1 - side], *free[1 - side])
        values = values.transpose(order).reshape(*examples, -1, width)
        indices = jnp.where((indices >= 0) & (indices < classes), indices, classes)
        function: Any = functools.partial(
            gather_rows if is_gather else scatter_rows, classes, dtype
        )
        for _ in examples:
            function = jax.vmap(function)
        result: Array = function(indices.astype(jnp.int32), values)
        if side:
            return result.swapaxes(-1, -2).reshape(*examples, *columns, *rows)
        return result.reshape(*examples, *rows, *columns)

    kind = "one-hot matmul" if is_gather else "one-hot weight gradient"
    settings = f"{classes} classes, {width} columns, {dtype}"
    return Match(kind, settings, hot.aval.shape, [one_hot.indices, other], [output], compute)


def gather_rows(classes: int, dtype: Any, indices: Array, table: Array) -> Array:
    """An index that equals `classes` picks nothing."""

    def original(indices: Array, table: Array, _: Array) -> Array:
        return jax.nn.one_hot(indices, classes, dtype=dtype) @ table.astype(dtype)

    def gather(indices: Array, table: Array, non_finite: Array) -> Array:
        rows = table.at[indices].get(mode="fill", fill_value=0)
        if not jnp.issubdtype(table.dtype, jnp.floating):
            return rows.astype(dtype)
        rows = jnp.where(rows == 0, 0, rows)  # A sum with zeros is never -0.0.
        return jnp.where(non_finite > ~jnp.isfinite(rows), jnp.nan, rows).astype(dtype)

    result: Array = with_gradients_of(original, gather)(indices, table, count_non_finite(table))
    return result


def count_non_finite(table: Array) -> Array:
    """For each column. It depends only on the table, so for weights it can be prepared."""

    def count(table: Array) -> Array:
        return (~jnp.isfinite(table)).sum(0, jnp.int32)

    def zeros(table: Array) -> Array:
        return jnp.zeros_like(table[0], jnp.int32)

    # A finite sum has only finite terms, and takes much less time than the count.
    table = jax.lax.stop_gradient(table)
    counts: Array = jax.lax.cond(jnp.isfinite(table.sum(0)).all(), zeros, count, table)
    return counts


def scatter_rows(classes: int, dtype: Any, indices: Array, rows: Array) -> Array:
    """An index that equals `classes` adds to nothing."""

    def original(indices: Array, rows: Array) -> Array:
        return jax.nn.one_hot(indices, classes, dtype=dtype, axis=0) @ rows.astype(dtype)

    def scatter(indices: Array, rows: Array) -> Array:
        is_float = jnp.issubdtype(dtype, jnp.floating)
        rows = rows.astype(jnp.promote_types(dtype, jnp.float32) if is_float else dtype)
        table = (
            jnp.zeros_like(rows, shape=(classes, rows.shape[1])).at[indices].add(rows, mode="drop")
        )
        if is_float:
            # The lowest and highest class that has a value that is not finite, in each column.
            lowest = jnp.where(jnp.isfinite(rows), classes, indices[:, None]).min(0)
            highest = jnp.where(jnp.isfinite(rows), -1, indices[:, None]).max(0)
            own = jnp.arange(classes)[:, None]
            table = jnp.where((lowest < own) | (highest > own), jnp.nan, table)
        return table.astype(dtype)

    result: Array = with_gradients_of(original, scatter)(indices, rows)
    return result
