"""A switch or a cond under vmap, as loops that run only each example's own branch.

vmap leaves no switch in the program. Each branch runs on the whole batch, and a `select_n` on the
index joins the results. In a backward pass, a `select_n` zeroes each branch's gradients for the
examples that chose another.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxprof.rewriting.chunks import (
    Chunked,
    ChunkPlan,
    group_led_by,
    plan_chunks,
    put_rows,
    reached_from,
    run_chunk,
    zeros_for,
)
from jaxprof.rewriting.gradients import as_traced, with_gradients_of
from jaxprof.rewriting.program import Atom, Equation, Match, Program
from jaxprof.rewriting.rule import Rule

RULES = [
    Rule(
        "chosen_branch",
        "a loop that runs only the chosen branch",
        "Under `vmap`, a `switch` or `cond` runs every branch for every example, and copies the"
        " weights for each.",
        by_hand="Use `jax.lax.map` in place of the `vmap` around the `switch` or `cond`.",
        usual_gain=4,
        is_timed_alone=False,
    )
]


def chosen_branch(equation: Equation, program: Program) -> Match | None:
    index = switch_index(equation, program)
    if index is None:
        return None

    def is_end(each: Equation) -> bool:
        return switch_index(each, program) is index

    reached = reached_from(program, index, is_end)
    if not any(is_branch_guard(each, program) for each in reached):
        return None
    inside = {id(each) for each in reached if not is_end(each)}
    equations = [
        each
        for each in program.jaxpr.eqns
        if id(each) in inside or each.primitive.name in ("broadcast_in_dim", "stop_gradient")
    ]

    def inputs_of(end: Equation) -> list[Atom]:
        values = list(branch_results(end, program).values())
        return [x for x, _ in plan_chunks(equations, values, index.aval.size).inputs]

    ends = group_led_by(equation, list(filter(is_end, reached)), inputs_of, program)
    return branch_loops(index, ends, equations, program) if ends else None


def branch_loops(
    index: Atom, ends: Sequence[Equation], equations: Sequence[Equation], program: Program
) -> Match:
    rows = index.aval.size
    branches: dict[int, dict[Chunked, Chunked]] = {}  # each branch's value for each output
    for end in ends:
        for number, value in branch_results(end, program).items():
            branches.setdefault(number, {})[summed_if_only_summed(end, value[1], program)] = value
    plans = {n: plan_chunks(equations, list(each.values()), rows) for n, each in branches.items()}
    inputs = list(dict.fromkeys([index, *(x for plan in plans.values() for x, _ in plan.inputs)]))
    outputs = list(dict.fromkeys(x for each in branches.values() for x, _ in each))

    def compute(*arrays: Any) -> list[Any]:
        given = dict(zip(inputs, arrays, strict=True))
        results = {x: zeros_for(x) for x in outputs}
        for number, plan in plans.items():
            own = list(branches[number])
            filled = run_branch(plan, given, given[index] == number, own, results)
            results.update(zip((x for x, _ in own), filled, strict=True))
        return list(results.values())

    compute = with_gradients_of(as_traced(program, inputs, outputs), compute)
    return Match("vmapped conditional", "on one index", (rows,), inputs, outputs, compute)


def run_branch(
    plan: ChunkPlan,
    arrays: dict[Atom, Any],
    is_chosen: Any,
    outputs: Sequence[Chunked],
    results: dict[Atom, Any],
) -> list[Any]:
    """Puts the branch's values into the results, for one example after another that chose it."""
    (examples,) = jnp.nonzero(is_chosen, size=plan.rows)

    def run_example(at: Any, wholes: list[Any]) -> list[Any]:
        values = zip(wholes, run_chunk(plan, arrays, examples[at], 1), outputs, strict=True)
        return [
            put_rows(
                whole, x.reshape(whole.shape) if axis is None else x, axis, plan.rows, examples[at]
            )
            for whole, x, (_, axis) in values
        ]

    return list(
        jax.lax.fori_loop(0, is_chosen.sum(), run_example, [results[x] for x, _ in outputs])
    )


def switch_index(equation: Equation, program: Program) -> Atom | None:
    """The examples' branch numbers, if the equation joins branches or masks a branch's gradient."""
    if equation.primitive.name != "select_n":
        return None
    which, _ = selector(equation, program)
    if which.aval.dtype == bool:
        test, fill = program.maker(which), program.maker(equation.invars[1])
        if not test or scalar_operand(test, "eq", 1) is None:
            return None
        if scalar_operand(fill, "broadcast_in_dim", 0) != 0:
            return None
        which = test.invars[0]
    # A switch clamps its index and a cond converts a boolean, so each example has a branch.
    maker = program.maker(which)
    if not maker or which.aval.ndim != 1 or which.aval.size < 2:
        return None  # An index under two vmaps has two axes, and is not matched.
    is_cond = maker.primitive.name == "convert_element_type" and maker.invars[0].aval.dtype == bool
    return which if is_cond or maker.primitive.name == "clamp" else None


def scalar_operand(equation: Equation | None, name: str, position: int) -> Any:
    """The value of an operand, if it is a scalar literal and the equation has that primitive."""
    if not equation or equation.primitive.name != name:
        return None
    operand = equation.invars[position]
    return operand.val if not operand.aval.ndim and isinstance(operand, core.Literal) else None


def selector(select: Equation, program: Program) -> tuple[Atom, int]:
    """What a `select_n` chooses by, before any broadcast, and the axis where that starts."""
    which = select.invars[0]
    axes = list(range(which.aval.ndim))
    while (maker := program.maker(which)) and maker.primitive.name == "broadcast_in_dim":
        which, axes = maker.invars[0], [axes[at] for at in maker.params["broadcast_dimensions"]]
    return which, axes[0] if axes else 0


def is_branch_guard(equation: Equation, program: Program) -> bool:
    """vmap gives each branch its operands through a select between them and their stop_gradient."""
    maker = program.maker(equation.invars[1]) if equation.primitive.name == "select_n" else None
    return bool(maker and maker.primitive.name == "stop_gradient")


def branch_results(end: Equation, program: Program) -> dict[int, Chunked]:
    which, axis = selector(end, program)
    if which.aval.dtype == bool:
        test: Equation = program.maker(which)
        return {int(test.invars[1].val): (end.invars[2], axis)}
    return {number: (x, axis) for number, x in enumerate(end.invars[1:])}


def summed_if_only_summed(end: Equation, axis: int | None, program: Program) -> Chunked:
    """A weight's gradient is added up in the loop, rather than stored for each example."""
    (output,) = end.outvars
    first, *others = program.readers(output)
    is_sum = first and first.primitive.name == "reduce_sum" and first.params["axes"] == (axis,)
    if first and is_sum and not others and output.aval.dtype.itemsize >= 4:
        return first.outvars[0], None
    return output, axis
