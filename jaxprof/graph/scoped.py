"""The whole model with each layer under a scope of its own, which XLA keeps through fusion."""

import hashlib
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from itertools import compress, groupby
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.layers import LayerGraph, Loop, pieces_of
from jaxprof.graph.ops import Op, Value, nested_ops

# Followed by the layer's index. A layer's own name could hold any character.
SCOPE_PREFIX = "jaxprof_layer_"

_Arrays = MutableMapping[Value, Any]


class ScopedModel:
    """Computes what `graph.whole` does, from the same operations in the same order."""

    def __init__(self, graph: LayerGraph, is_differentiated: bool = False) -> None:
        self._graph, self._is_differentiated = graph, is_differentiated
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
        self, ops: Sequence[Op], values: _Arrays, outputs: Sequence[Value], depth: int = 0
    ) -> list[Any]:
        """`depth` counts the remats that are open."""
        for remat, group in groupby(ops, key=lambda op: op.remats[depth : depth + 1]):
            if remat:
                self._remat(remat[0], list(group), values, depth + 1)
            else:
                for op in group:
                    self._run(op, values)
        return [values.get(value, value.literal) for value in outputs]

    def _run(self, op: Op, values: _Arrays) -> None:
        operands = [values.get(value, value.literal) for value in op.inputs]
        index = self._indices.get(op)
        with nullcontext() if index is None else jax.named_scope(f"{SCOPE_PREFIX}{index}"):
            if op in self._loops:
                results = self._scan(op, operands)
            else:
                results = internals.bind(op.equation, operands)
        values.update(zip(op.outputs, results, strict=True))

    def _remat(self, remat: Op, ops: list[Op], values: _Arrays, depth: int) -> None:
        """Puts back what was opened, or the gradient would keep what it was told to recompute."""
        assert remat.body
        (piece,) = pieces_of([ops], remat.body.outputs)
        settings = remat.equation.params
        guards = settings["prevent_cse"]
        guards = guards if isinstance(guards, tuple) else [guards] * len(remat.inputs)

        def inside(given: list[Any]) -> list[Any]:
            arrays = dict(zip(piece.inputs, given, strict=True))
            if settings["differentiated"]:  # As in JAX, or XLA would merge the two computations.
                guarded = [v for v in compress(remat.inputs, guards) if v in arrays]
                fenced = jax.lax.optimization_barrier([arrays[value] for value in guarded])
                arrays.update(zip(guarded, fenced, strict=True))
            own = ChainMap(arrays, self._graph.constants)
            return self._evaluate(ops, own, piece.outputs, depth)

        run: Callable[[list[Any]], list[Any]] = inside
        if self._is_differentiated:
            run = jax.checkpoint(inside, prevent_cse=any(guards), policy=settings["policy"])
        results = run([values[value] for value in piece.inputs])
        values.update(zip(piece.outputs, results, strict=True))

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
