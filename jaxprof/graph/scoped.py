"""The whole model with each layer under a scope of its own, which XLA keeps through fusion."""

import hashlib
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.layers import LayerGraph, Loop
from jaxprof.graph.ops import Op, Value, nested_ops

# Followed by the layer's index. A layer's own name could hold any character.
SCOPE_PREFIX = "jaxprof_layer_"


class ScopedModel:
    """Computes what `graph.whole` does, from the same operations in the same order."""

    def __init__(self, graph: LayerGraph) -> None:
        self._graph = graph
        self._indices = {op: i for i, layer in enumerate(graph.layers) for op in layer.piece.ops}
        self._loops = {step.scan for step in graph.block.nested_steps() if isinstance(step, Loop)}
        # The compilation cache ignores scopes and would hand back another cut's. It heeds the name.
        cut = repr([self._indices.get(op) for op in nested_ops(graph.whole.ops)])
        self.__name__ = f"model_{hashlib.sha256(cut.encode()).hexdigest()[:16]}"

    def __call__(self, *arrays: Any) -> list[Any]:
        whole = self._graph.whole
        given = dict(zip(whole.inputs, arrays, strict=True))
        return self._evaluate(whole.ops, ChainMap(given, self._graph.constants), whole.outputs)

    def _evaluate(
        self, ops: Sequence[Op], values: MutableMapping[Value, Any], outputs: Sequence[Value]
    ) -> list[Any]:
        for op in ops:
            operands = [values.get(value, value.literal) for value in op.inputs]
            index = self._indices.get(op)
            with nullcontext() if index is None else jax.named_scope(f"{SCOPE_PREFIX}{index}"):
                if op in self._loops:
                    results = self._scan(op, operands)
                else:
                    results = internals.bind(op.equation, operands)
            values.update(zip(op.outputs, results, strict=True))
        return [values.get(value, value.literal) for value in outputs]

    def _scan(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """Builds the loop again, since its layers lie inside it."""
        body = op.body
        assert body is not None
        constant, carried = internals.scan_layout(op.equation)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            given = dict(zip(body.inputs, [*operands[:constant], *carry, *slices], strict=True))
            results = self._evaluate(body.ops, ChainMap(given, self._graph.constants), body.outputs)
            return results[:carried], results[carried:]

        carry, stacked = jax.lax.scan(
            step,
            list(operands[constant : constant + carried]),
            list(operands[constant + carried :]),
            **{name: op.equation.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *stacked]
