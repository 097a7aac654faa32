"""The layer graph: what tracing a model produces, and what every back end runs."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from jaxprof.graph import internals
from jaxprof.graph.internals import Program
from jaxprof.graph.interpreter import Interpreter
from jaxprof.graph.marks import ModulePath
from jaxprof.graph.ops import Body, Counts, Op, Value, nested_ops, primitive_ops
from jaxprof.graph.shardings import Shardings
from jaxprof.results.profile import FORWARD, label_of


@dataclass(eq=False)
class Piece:
    """Consecutive operations that can be compiled and run by themselves."""

    ops: list[Op]
    inputs: list[Value]
    outputs: list[Value]
    donated: int = 0  # So many of the first inputs give their memory to the first outputs.

    def donating(self, aliases: Mapping[Value, Value]) -> "Piece":
        """A copy in which each input among the keys gives its memory to the output it maps to.

        The pairs come first in the copy, since JAX pairs arrays of one shape by their order.
        """
        read, made = set(self.inputs), set(self.outputs)
        pairs = sorted(aliases.items(), key=lambda pair: not pair[0].is_like(pair[1]))
        donors = {new: old for old, new in pairs if old in read and new in made}
        if not donors:
            return self
        inputs = list(dict.fromkeys([*donors.values(), *self.inputs]))
        return Piece(self.ops, inputs, list(dict.fromkeys([*donors, *self.outputs])), len(donors))

    @property
    def input_output_aliases(self) -> dict[Value, Value]:
        """For each donated input, the output that takes over its memory."""
        return dict(zip(self.inputs[: self.donated], self.outputs, strict=False))

    @property
    def region(self) -> Op | None:
        """The shard_map that the piece lies inside."""
        return self.ops[0].region if self.ops else None

    @property
    def body(self) -> Body:
        return Body(self.inputs, self.ops, self.outputs)

    def evaluate(self, *arrays: Any) -> list[Any]:
        return Interpreter().run_body(self.body, *arrays)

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
        results = tuple(map(operand, self.outputs))
        return tuple(v.aval for v in self.inputs), steps, results, self.donated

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
    """One row of the table. A layer is identified by its path, operation and occurrence.

    In a gradient, work that cannot run in one go is several layers with one label and one row.
    """

    piece: Piece
    path: ModulePath
    operation: str | None  # None for a module or a scope, whose path is its whole name
    occurrence: int
    name: str
    kind: str
    calls: int  # more than one inside a scan; for each run of `branch`, if there is one
    direction: str = FORWARD
    origin: "Layer | None" = None  # in a gradient, the layer as the model alone has it
    branch: Body | None = None  # the innermost body of a while loop or a cond around the layer
    within: str | None = None  # the name of the outermost while loop, cond or shard_map around it

    def total_calls(self, counts: Counts) -> int | None:
        """The layer's calls in one call of the model. None if the data decides and has not run."""
        if self.branch is None:
            return self.calls
        return self.calls * counts[self.branch] if self.branch in counts else None

    @property
    def label(self) -> str:
        return label_of(self.name, self.direction)


@dataclass(eq=False)
class ControlFlow:
    """A scan, a while loop, a cond or a shard_map with layers inside. `piece` runs all of it."""

    piece: Piece
    blocks: Sequence["Block"]  # one for each of the operation's bodies
    own: Layer | None = None  # the row for its condition and overhead, which a scan does not have

    @property
    def op(self) -> Op:
        return self.piece.ops[0]


Step = Layer | ControlFlow


@dataclass(eq=False)
class Block:
    """Steps that run in order: a model, or the body of a loop or a branch."""

    inputs: list[Value]
    steps: Sequence[Step]
    outputs: list[Value]

    def nested_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            if isinstance(step, ControlFlow):
                for block in step.blocks:
                    yield from block.nested_steps()

    @property
    def layers(self) -> list[Layer]:
        return [step for step in self.nested_steps() if isinstance(step, Layer)]

    @cached_property
    def last_reads(self) -> dict[Step, list[Value]]:
        """For each step, the values that nothing needs once that step has run."""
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
    compiler_options: Mapping[str, Any] = field(default_factory=dict)
    shardings: Shardings | None = None  # None on one device

    @cached_property
    def layers(self) -> list[Layer]:
        return self.block.layers

    @cached_property
    def control_flow(self) -> list[ControlFlow]:
        return [step for step in self.block.nested_steps() if isinstance(step, ControlFlow)]

    def layer_of(self, op: Op) -> Layer:
        """The operation's own row, or else the first layer that holds any part of the operation."""
        own = (flow.own for flow in self.control_flow if flow.op is op and flow.own)
        inside = set(nested_ops([op]))
        layers = (x for x in self.layers if not inside.isdisjoint(nested_ops(x.piece.ops)))
        return next(chain(own, layers))
