"""The model as the converter needs it: flat, with each call of a layer under a scope of its own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxprof.backends.tflite.converter.conversion import CALL_PREFIX, LayerCall
from jaxprof.backends.tflite.converter.lowering import caches, gelu, rules
from jaxprof.backends.tflite.converter.lowering.windows import WindowRewriter
from jaxprof.graph import cost, internals, primitives
from jaxprof.graph.interpreter import Environment, Interpreter, ScanStep, read, read_all
from jaxprof.graph.layers import Block, Layer, LayerGraph
from jaxprof.graph.ops import Body, Op, Value, nested_ops

# These primitives mean something to XLA or to autodiff, and nothing to TFLite.
_IDENTITIES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint"}
    | {"stop_gradient"}
)
# Stands for the model's inputs among the calls that made an array.
_INPUTS = -1


class FlatModel(Interpreter):
    """Nested calls are inlined and scans unrolled, or the converter would lose their scopes.

    With `as_written`, nothing is rewritten, so that the conversion can be checked against it.
    `quantize` is the mode that the file will have.
    """

    def __init__(
        self, graph: LayerGraph, as_written: bool = False, quantize: str | None = None
    ) -> None:
        super().__init__(graph.constants)
        self._graph, self._rewrites = graph, not as_written
        self._indices = {layer: index for index, layer in enumerate(graph.layers)}
        self._scan_blocks = {flow.op.body: flow.blocks[0] for flow in graph.control_flow}
        self.calls: list[LayerCall] = []
        self.layer_outputs: list[list[Any]] = []  # of each call
        self.output_calls: list[list[int]] = []  # the calls that made each of the model's outputs
        # By an array's identity: the array, which keeps that identity taken, and the calls that
        # made it.
        self._sources: dict[int, tuple[Any, set[int]]] = {}
        self._windows = WindowRewriter()
        self._rules = [self._windows.rewrite, caches.scatter_as_updates, *rules.RULES]
        if quantize != "int8":
            self._rules.insert(0, caches.multiply_in_stored_order)
        self._tables = _embedding_tables(graph)
        self._gelu_arguments: dict[Op, Value] = {}
        self._cell_counts: set[Op] = set()
        self._random_values: set[Value] = set()

    def evaluate(self, given: Mapping[Value, Any], inputs: Sequence[Value]) -> list[Any]:
        """`given` has the weights, the constants and the `inputs`."""
        self.calls, self.layer_outputs = [], []
        self.constants = dict(given)
        self._sources = {id(given[value]): (given[value], {_INPUTS}) for value in inputs}
        outputs = self._run_block(self._graph.block, self.new_environment([], []))
        self.output_calls = [sorted(self._made_by([output]) - {_INPUTS}) for output in outputs]
        return outputs

    def evaluate_alone(self, layer: Layer, *arrays: Any) -> list[Any]:
        return self.run_body(layer.piece.body, *arrays)

    def enters(self, op: Op) -> bool:
        if op.primitive == "cond":
            return self._rewrites
        return op.callee is not None or op.primitive == "scan"

    def run_body(self, body: Body, *arrays: Any) -> list[Any]:
        if block := self._scan_blocks.get(body):
            return self._run_block(block, self.new_environment(body.inputs, arrays))
        return super().run_body(body, *arrays)

    def _run_block(self, block: Block, environment: Environment) -> list[Any]:
        for step in block.steps:
            if isinstance(step, Layer):
                self._run_layer(step, environment)
            else:
                self.run_op(step.op, environment)
        return read_all(block.outputs, environment)

    def _run_layer(self, layer: Layer, environment: Environment) -> None:
        number, piece = len(self.calls), layer.piece
        sources = sorted(self._made_by(read_all(piece.inputs, environment)))
        varying = [call for call in sources if call == _INPUTS or self.calls[call].varies]
        with jax.named_scope(f"{CALL_PREFIX}{number}"), _constant_folding(not varying):
            self.run_ops(piece.ops, environment)
        outputs = read_all(piece.outputs, environment)
        self.calls.append(
            LayerCall(
                layer=self._indices[layer],
                reads=[call for call in varying if call != _INPUTS],
                varies=bool(varying),
                flops=cost.flops(piece.ops) or 0,
                contracts=any(
                    op.primitive in primitives.CONTRACTIONS for op in nested_ops(piece.ops)
                ),
            )
        )
        self.layer_outputs.append(outputs)
        self._sources.update({id(output): (output, {number}) for output in outputs})

    def run_ops(self, ops: Sequence[Op], environment: Environment) -> None:
        """First finds the patterns that span several operations."""
        self._cell_counts |= _counts_of_cells(ops)
        if self._rewrites:
            self._gelu_arguments |= gelu.arguments_of(ops)
        super().run_ops(ops, environment)

    def run_op(self, op: Op, environment: Environment) -> None:
        if op in self._gelu_arguments:
            environment[op.outputs[0]] = gelu.as_one_op(read(self._gelu_arguments[op], environment))
        else:
            super().run_op(op, environment)
        if self._rewrites:
            operands, results = read_all(op.inputs, environment), read_all(op.outputs, environment)
            self._windows.observe(op.primitive, operands, results)

    def bind(self, op: Op, operands: list[Any]) -> list[Any]:
        if op.primitive in _IDENTITIES or op.primitive in primitives.CALLBACKS:
            return operands[: len(op.outputs)]
        if op in self._cell_counts or _counts_draws(op, operands):
            with _constant_folding(True):
                return internals.bind_without_mesh(op.equation, operands)
        if self._rewrites and (result := self._rewrite(op, operands)) is not None:
            return [result]
        if self._rewrites and op.primitive == "while" and _never_loops(op, operands):
            return operands[sum(internals.while_layout(op.equation)) :]
        if self._rewrites and op.primitive == "dot_general" and self._reads_a_table(op):
            return self._bind_apart(op, operands)
        # TFLite has no keys, so what is drawn from a key becomes a constant.
        is_random = op.primitive in primitives.RANDOM or bool(self._random_values & set(op.inputs))
        if is_random:
            self._random_values.update(op.outputs)
        with _constant_folding(is_random):
            return internals.bind_without_mesh(op.equation, operands)

    def _rewrite(self, op: Op, operands: list[Any]) -> Any:
        """The result from the first rule that applies to the operation, or else None."""
        settings = internals.without_shardings(op.equation)
        for rule in self._rules:
            if (result := rule(op.primitive, operands, settings)) is not None:
                return result
        return None

    def _reads_a_table(self, op: Op) -> bool:
        is_table = [not self._tables.isdisjoint(value.weights) for value in op.inputs]
        return any(is_table) and not all(value.weights for value in op.inputs)

    def _bind_apart(self, op: Op, operands: list[Any]) -> list[Any]:
        """Keeps the converter from folding a scale into a tied table, and so storing it twice."""
        barrier: Any = jax.lax.optimization_barrier
        fenced = [x if v.weights else barrier(x) for v, x in zip(op.inputs, operands, strict=True)]
        return list(map(barrier, internals.bind_without_mesh(op.equation, fenced)))

    def run_cond(self, op: Op, operands: list[Any]) -> list[Any]:
        """Runs every branch, and selects the results of the branch that the cond takes.

        The converter's own IF may hand a branch the wrong tensors. The check of a conversion
        would miss that in any branch that its data does not take.
        """
        index, *arguments = operands
        if _is_constant(index):
            return self.run_body(op.branches[int(index)], *arguments)
        results = self.run_body(op.branches[0], *arguments)
        for number, branch in enumerate(op.branches[1:], 1):
            pairs = zip(self.run_body(branch, *arguments), results, strict=True)
            results = [a if a is b else jax.lax.select(index == number, a, b) for a, b in pairs]
        return results

    def iterate(
        self, scan: Op, step: ScanStep, carry: Any, stacked: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Unrolls the scan."""
        if not scan.repeats:
            empty = scan.outputs[len(carry) :]
            return carry, [jnp.zeros(value.shape, value.aval.dtype) for value in empty]
        indices, outputs = range(scan.repeats), {}
        for index in reversed(indices) if scan.equation.params["reverse"] else indices:
            slices = [self._inherit_sources(_take_slice(x, index), [x]) for x in stacked]
            carry, outputs[index] = step(carry, slices)
        columns = zip(*(outputs[index] for index in indices), strict=True)
        return carry, [self._inherit_sources(jnp.stack(column), column) for column in columns]

    def _made_by(self, arrays: Sequence[Any]) -> set[int]:
        return {call for x in arrays if id(x) in self._sources for call in self._sources[id(x)][1]}

    def _inherit_sources(self, array: Any, origins: Sequence[Any]) -> Any:
        """Notes that the calls which made `origins` also made `array`, and returns `array`."""
        self._sources[id(array)] = array, self._made_by(origins)
        return array


def _embedding_tables(graph: LayerGraph) -> set[Value]:
    lookups = (
        op for op in graph.whole.primitive_ops if op.primitive in ("gather", "dynamic_slice")
    )
    return {weight for op in lookups for weight in op.inputs[0].weights}


def _constant_folding(is_on: bool) -> AbstractContextManager[Any]:
    """Computes now what needs no input. The converter would leave some of it to every call."""
    return jax.ensure_compile_time_eval() if is_on else nullcontext()


def _is_constant(array: Any) -> bool:
    return not internals.is_traced(array)


def _never_loops(op: Op, operands: Sequence[Any]) -> bool:
    """Whether constants alone end a while loop before it starts, as they do a rule's fallback."""
    own, of_body = internals.while_layout(op.equation)
    condition = core.jaxpr_as_fun(op.equation.params["cond_jaxpr"])
    with _constant_folding(True):
        (goes_on,) = condition(*operands[:own], *operands[own + of_body :])
    return _is_constant(goes_on) and not np.asarray(goes_on).any()


def _take_slice(array: Any, index: int) -> Any:
    with _constant_folding(_is_constant(array)):
        return array[index]


def _counts_draws(op: Op, operands: Sequence[Any]) -> bool:
    """NNX counts its draws. A key that is made from a count is constant only if the count is."""
    is_count = all(value.aval.dtype == jnp.uint32 for value in op.outputs)
    return is_count and all(map(_is_constant, operands))


def _counts_of_cells(ops: Sequence[Op]) -> set[Op]:
    """An average that leaves out the padding divides by a pool over ones, which is a constant."""
    makers: dict[Value, set[Op]] = {}
    found: set[Op] = set()
    for op in ops:
        if not op.body and all(v.literal is not None or v in makers for v in op.inputs):
            lineage = {op}.union(*(makers.get(value, ()) for value in op.inputs))
            makers.update(dict.fromkeys(op.outputs, lineage))
            if op.primitive in primitives.WINDOWS:
                found |= lineage
    return found
