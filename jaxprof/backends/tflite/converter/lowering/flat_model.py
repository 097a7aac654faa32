"""The model as the converter needs it: flat, with each call of a layer under a scope of its own."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from jaxprof.backends.tflite.converter.calls import SCOPE_PREFIX, Call
from jaxprof.backends.tflite.converter.lowering import gathers, gelu, products, transposed_conv
from jaxprof.backends.tflite.converter.lowering.windows import Windows
from jaxprof.graph import cost, internals, primitives
from jaxprof.graph.layers import Block, ControlFlow, Layer, LayerGraph
from jaxprof.graph.ops import Body, Op, Value, nested_ops

# They mean something to XLA or to autodiff, and nothing to TFLite.
_IDENTITIES = frozenset(
    {"copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint"}
    | {"stop_gradient"}
)
_PRINTS = ("debug_callback", "debug_print")


class FlatModel:
    """Nested calls are inlined and scans unrolled, or the converter would lose their scopes.

    With `as_written`, nothing is rewritten, so that the conversion can be checked against it.
    """

    def __init__(self, graph: LayerGraph, as_written: bool = False) -> None:
        self._graph, self._windows = graph, None if as_written else Windows()
        self._indices = {layer: index for index, layer in enumerate(graph.layers)}
        self.calls: list[Call] = []
        self.layer_outputs: list[list[Any]] = []  # of each call
        self.output_calls: list[list[int]] = []  # those behind each of the model's outputs
        # By an array's identity, the calls that made it. -1 stands for the model's inputs.
        self._sources: dict[int, tuple[Any, set[int]]] = {}
        self._given: dict[Value, Any] = {}
        self._drawn: set[Value] = set()

    def evaluate(self, given: Mapping[Value, Any], inputs: Sequence[Value]) -> list[Any]:
        self.calls, self.layer_outputs = [], []
        self._given = dict(given)
        self._sources = {id(given[value]): (given[value], {-1}) for value in inputs}
        outputs = self._block(self._graph.block, {})
        self.output_calls = [sorted(self._made_by([output]) - {-1}) for output in outputs]
        return outputs

    def evaluate_alone(self, layer: Layer, *arrays: Any) -> list[Any]:
        self._given = dict(self._graph.constants)
        values = ChainMap(dict(zip(layer.piece.inputs, arrays, strict=True)), self._given)
        self._ops(layer.piece.ops, values)
        return _read(layer.piece.outputs, values)

    def _block(self, block: Block, given: dict[Value, Any]) -> list[Any]:
        values = ChainMap(given, self._given)
        for step in block.steps:
            if isinstance(step, ControlFlow):
                scan = step.op
                results = self._unrolled(scan, _read(scan.inputs, values), step.blocks[0])
                values.update(zip(scan.outputs, results, strict=True))
            else:
                self._layer(step, values)
        return _read(block.outputs, values)

    def _layer(self, layer: Layer, values: MutableMapping[Value, Any]) -> None:
        number, piece = len(self.calls), layer.piece
        sources = self._made_by(_read(piece.inputs, values))
        varying = [call for call in sorted(sources) if call < 0 or self.calls[call].varies]
        with jax.named_scope(f"{SCOPE_PREFIX}{number}"), _folding(not varying):
            self._ops(piece.ops, values)
        outputs = _read(piece.outputs, values)
        self.calls.append(
            Call(
                self._indices[layer],
                reads=[call for call in varying if call >= 0],
                varies=bool(varying),
                flops=cost.flops(piece.ops) or 0,
                contracts=any(
                    op.primitive in primitives.CONTRACTIONS for op in nested_ops(piece.ops)
                ),
            )
        )
        self.layer_outputs.append(outputs)
        self._sources.update({id(output): (output, {number}) for output in outputs})

    def _ops(self, ops: Sequence[Op], values: MutableMapping[Value, Any]) -> None:
        counting = _counts_of_cells(ops)
        gelus = {} if self._windows is None else gelu.arguments_of(ops)
        for op in ops:
            operands = _read(op.inputs, values)
            if op.callee and op.body:
                self._ops(op.body.ops, values)
                results = _read(op.body.outputs, values)
            elif op.primitive == "scan":
                results = self._unrolled(op, operands, None)
            elif op.primitive == "cond" and op.branches and self._windows:
                results = self._selected(op, operands)
            elif op.primitive in _IDENTITIES or op.primitive in _PRINTS:
                results = operands[: len(op.outputs)]
            elif op in gelus:
                results = [gelu.as_one_op(*_read([gelus[op]], values))]
            elif op in counting or _is_fixed_counting(op, operands):
                with _folding(True):
                    results = internals.bind_without_mesh(op.equation, operands)
            elif (rewritten := self._rewritten(op, operands)) is not None:
                results = [rewritten]
            else:
                # TFLite has no keys, so what is drawn from one is fixed.
                is_drawn = op.primitive in primitives.RANDOM or not self._drawn.isdisjoint(
                    op.inputs
                )
                with _folding(is_drawn):
                    results = internals.bind_without_mesh(op.equation, operands)
                self._drawn.update(op.outputs if is_drawn else ())
            if self._windows:
                self._windows.observe(op.primitive, operands, results)
            values.update(zip(op.outputs, results, strict=True))

    def _rewritten(self, op: Op, operands: list[Any]) -> Any:
        if self._windows is None:
            return None
        arguments = op.primitive, operands, internals.without_shardings(op.equation)
        rules = self._windows, transposed_conv, products, gathers
        return next((x for rule in rules if (x := rule.rewritten(*arguments)) is not None), None)

    def _selected(self, cond: Op, operands: list[Any]) -> list[Any]:
        """Runs every branch, and selects the results of the one that the cond takes.

        The converter's own IF may hand a branch the wrong tensors. The check of a conversion
        would miss that in any branch that its data does not take.
        """
        index, *arguments = operands

        def run(branch: Body) -> list[Any]:
            values = ChainMap(dict(zip(branch.inputs, arguments, strict=True)), self._given)
            self._ops(branch.ops, values)
            return _read(branch.outputs, values)

        if _is_fixed(index):
            return run(cond.branches[int(index)])
        results = run(cond.branches[0])
        for number, branch in enumerate(cond.branches[1:], 1):
            pairs = zip(run(branch), results, strict=True)
            results = [a if a is b else jax.lax.select(index == number, a, b) for a, b in pairs]
        return results

    def _unrolled(self, scan: Op, operands: list[Any], block: Block | None) -> list[Any]:
        """`block` is the scan's body where that holds layers."""
        body, settings = scan.body, scan.equation.params
        assert body is not None
        constant, carried = internals.scan_layout(scan.equation)
        carry, steps = operands[constant : constant + carried], {}
        for step in range(settings["length"])[:: -1 if settings["reverse"] else 1]:
            slices = [self._derived(_sliced(x, step), [x]) for x in operands[constant + carried :]]
            given = dict(zip(body.inputs, [*operands[:constant], *carry, *slices], strict=True))
            if block:
                results = self._block(block, given)
            else:
                values = ChainMap(given, self._given)
                self._ops(body.ops, values)
                results = _read(body.outputs, values)
            carry, steps[step] = results[:carried], results[carried:]
        columns = zip(*(steps[step] for step in sorted(steps)), strict=True)
        stacked = [self._derived(jnp.stack(column), column) for column in columns]
        empty = [jnp.zeros(value.shape, value.aval.dtype) for value in scan.outputs[carried:]]
        return [*carry, *(stacked if steps else empty)]

    def _made_by(self, arrays: Sequence[Any]) -> set[int]:
        return {call for x in arrays for call in self._sources.get(id(x), (x, ()))[1]}

    def _derived(self, array: Any, sources: Sequence[Any]) -> Any:
        self._sources[id(array)] = array, self._made_by(sources)
        return array


def _folding(wanted: bool) -> AbstractContextManager[Any]:
    """Computes now what needs no input. The converter would leave some of it to every call."""
    return jax.ensure_compile_time_eval() if wanted else nullcontext()


def _is_fixed(array: Any) -> bool:
    return not internals.is_traced(array)


def _sliced(array: Any, step: int) -> Any:
    with _folding(_is_fixed(array)):
        return array[step]


def _is_fixed_counting(op: Op, operands: Sequence[Any]) -> bool:
    """NNX counts its draws. A key that is made from a count is fixed only if the count is."""
    is_count = all(value.aval.dtype == jnp.uint32 for value in op.outputs)
    return is_count and all(map(_is_fixed, operands))


def _counts_of_cells(ops: Sequence[Op]) -> set[Op]:
    """An average that leaves out the padding divides by a pool over ones, which is a constant."""
    makers: dict[Value, set[Op]] = {}
    found: set[Op] = set()
    for op in ops:
        if not op.body and all(v.literal is not None or v in makers for v in op.inputs):
            lineage = {op}.union(*(makers.get(value, ()) for value in op.inputs))
            makers.update(dict.fromkeys(op.outputs, lineage))
            found |= lineage if op.primitive in primitives.WINDOWS else set()
    return found


def _read(wanted: Sequence[Value], values: Mapping[Value, Any]) -> list[Any]:
    return [values[value] if value.literal is None else value.literal for value in wanted]
