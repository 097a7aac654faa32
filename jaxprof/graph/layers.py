"""The layer graph: what tracing a model produces, and what every back end runs."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxprof.graph import internals
from jaxprof.graph.internals import Program
from jaxprof.graph.marks import ModulePath
from jaxprof.graph.ops import Op, Value, primitive_ops
from jaxprof.results.profile import FORWARD, label_of


@dataclass(eq=False)
class Piece:
    """Consecutive operations that can be compiled and run by themselves."""

    ops: list[Op]
    inputs: list[Value]
    outputs: list[Value]

    def evaluate(self, *arrays: Any) -> list[Any]:
        values = dict(zip(self.inputs, arrays, strict=True))
        for op in self.ops:
            operands = [values.get(value, value.literal) for value in op.inputs]
            values.update(zip(op.outputs, internals.bind(op.equation, operands), strict=True))
        return [values[value] for value in self.outputs]

    @cached_property
    def signature(self) -> Hashable:
        """Equal for pieces that compute the same function, so that one executable serves both."""
        numbers = {value: number for number, value in enumerate(self.inputs)}

        def operand(value: Value) -> Hashable:
            if value.literal is not None:
                return _literal_key(value.aval, value.literal)
            return numbers.get(value, value)  # An array compiled into a call is known by identity.

        def describe(ops: list[Op]) -> Iterator[Hashable]:
            for op in ops:
                if op.callee and op.body:
                    settings: Hashable = (*describe(op.body.ops), *map(operand, op.body.outputs))
                else:
                    settings = internals.settings_key(op.equation, _program_key)
                yield settings, *map(operand, op.inputs)
                for value in op.outputs:
                    numbers[value] = len(numbers)

        steps = tuple(describe(self.ops))
        return tuple(v.aval for v in self.inputs), steps, tuple(map(operand, self.outputs))

    @cached_property
    def primitive_ops(self) -> list[Op]:
        return list(primitive_ops(self.ops))


def pieces_of(groups: Sequence[list[Op]], results: Sequence[Value]) -> list[Piece]:
    """Works out what each group of operations takes from outside, and what it must hand on."""
    needed = set(results)
    pieces = []
    for ops in reversed(groups):
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        read = dict.fromkeys(value for op in ops for value in op.inputs if value.literal is None)
        inputs = [value for value in read if value not in made]
        pieces.append(Piece(ops, inputs, [value for value in made if value in needed]))
        needed.update(inputs)
    return pieces[::-1]


def _literal_key(aval: Any, literal: Any) -> Hashable:
    # By bytes, since 0.0 == -0.0 and nan != nan.
    return aval, np.asarray(literal).tobytes()


def _program_key(program: Program) -> Hashable:
    numbers = {variable: number for number, variable in enumerate(program.variables)}

    def operand(atom: Any) -> Hashable:
        return _literal_key(atom.aval, atom.val) if internals.is_literal(atom) else numbers[atom]

    steps: list[Hashable] = [*map(id, program.constants)]
    for equation in program.equations:
        settings = internals.settings_key(equation, _program_key)
        steps.append((settings, *map(operand, equation.invars)))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    return *steps, *map(operand, program.results)


@dataclass(eq=False)
class Layer:
    """One row of the table. Its identity is its path, operation and occurrence.

    In a gradient, work that cannot run in one go is several with one label, and still one row.
    """

    piece: Piece
    path: ModulePath
    operation: str | None  # None for a module or a scope, whose path is its whole name
    occurrence: int
    name: str
    kind: str
    calls: int  # more than one inside a scan
    direction: str = FORWARD
    origin: "Layer | None" = None  # in a gradient, the layer as the model alone has it

    @property
    def label(self) -> str:
        return label_of(self.name, self.direction)


@dataclass(eq=False)
class Loop:
    """A scan with layers in its body. `piece` runs all of its iterations."""

    piece: Piece
    body: "Block"

    @property
    def scan(self) -> Op:
        return self.piece.ops[0]


Step = Layer | Loop


@dataclass(eq=False)
class Block:
    """Steps that run in order: a model, or the body of a scan."""

    inputs: list[Value]
    steps: Sequence[Step]
    outputs: list[Value]

    def nested_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            if isinstance(step, Loop):
                yield from step.body.nested_steps()

    @cached_property
    def last_reads(self) -> dict[Step, list[Value]]:
        """For each step, the values that nothing needs once it has run."""
        last_reader = {value: step for step in self.steps for value in step.piece.inputs}
        outputs = set(self.outputs)
        reads: dict[Step, list[Value]] = {step: [] for step in self.steps}
        for value, step in last_reader.items():
            if value not in outputs:
                reads[step].append(value)
        return reads


@dataclass(eq=False)
class LayerGraph:
    block: Block  # its inputs are the model's weights, then the leaves of its inputs
    whole: Piece
    constants: dict[Value, Any]

    @cached_property
    def layers(self) -> list[Layer]:
        return [step for step in self.block.nested_steps() if isinstance(step, Layer)]
