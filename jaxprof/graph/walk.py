"""Runs a layer graph step by step, holding only the activations that are still needed."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxprof.graph import internals
from jaxprof.graph.layers import Block, Loop, Step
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
    return [read(value, alive) for value in block.outputs]


def read(value: Value, alive: Arrays) -> Any:
    return alive[value] if value.literal is None else value.literal


def first_iteration(loop: Loop, alive: Arrays) -> list[Any]:
    """The arrays that a scan's body receives when it first runs."""
    operands = [read(value, alive) for value in loop.scan.inputs]
    whole = sum(internals.scan_layout(loop.scan.equation))
    first = -1 if loop.scan.equation.params["reverse"] else 0
    return [*operands[:whole], *(stacked[first] for stacked in operands[whole:])]
