"""Runs a layer graph step by step, holding only the activations that are still needed."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxprof.graph.interpreter import read_all
from jaxprof.graph.layers import Block, ControlFlow, Step
from jaxprof.graph.ops import Value

Arrays = Mapping[Value, Any]
RunStep = Callable[[Step, Arrays], list[Any]]


def walk(block: Block, given: Arrays, run_step: RunStep) -> list[Any]:
    """Calls `run_step` for each step, with the arrays alive at that point. Returns the outputs."""
    activations: dict[Value, Any] = {}
    alive = ChainMap(activations, cast(dict[Value, Any], given))  # `given` is only read.
    for step in block.steps:
        activations.update(zip(step.piece.outputs, run_step(step, alive), strict=True))
        for value in block.last_reads[step]:
            activations.pop(value, None)
    return read_all(block.outputs, alive)


def first_run(flow: ControlFlow, block: int, alive: Arrays) -> list[Any]:
    """The arrays that `flow.blocks[block]` would receive if it ran now."""
    op = flow.op
    operands = read_all(op.operands_of(block), alive)
    if op.primitive != "scan":
        return operands
    whole = op.carried.stop  # So many operands are passed whole, and the rest are sliced.
    first = -1 if op.equation.params["reverse"] else 0
    pairs = zip(operands[whole:], op.inputs[whole:], strict=True)
    return [*operands[:whole], *(x[:, first] if value.region else x[first] for x, value in pairs)]
