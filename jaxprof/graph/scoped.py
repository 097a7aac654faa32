"""The whole model with each layer under a scope of its own, which XLA keeps through fusion."""

import hashlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, MutableMapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress, groupby
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.layers import Layer, LayerGraph, pieces_of
from jaxprof.graph.ops import Body, Op, Value, nested_ops

# Followed by the layer's index. A layer's own name could hold any character.
SCOPE_PREFIX = "jaxprof_layer_"
# Around an opened while loop, cond or shard_map, with its own row's index. Inner scopes come first.
FLOW_PREFIX = "jaxprof_flow_"
# Followed by the place among `outermost_loops`.
LOOP_PREFIX = "jaxprof_loop_"

Arrays = MutableMapping[Value, Any]


def outermost_loops(graph: LayerGraph) -> list[Op]:
    """Those of the model's operations that are a loop, or that hold one."""
    return [
        op
        for op in graph.whole.ops
        if any(each.primitive in ("scan", "while") for each in nested_ops([op]))
    ]


def scopes_of(graph: LayerGraph, marks_loops: bool = True) -> dict[Op, list[str]]:
    """For any operation, outermost first."""
    indices = {layer: index for index, layer in enumerate(graph.layers)}
    scopes: dict[Op, list[str]] = defaultdict(list)
    for number, op in enumerate(outermost_loops(graph) if marks_loops else ()):
        scopes[op].append(f"{LOOP_PREFIX}{number}")
    for flow in graph.control_flow:
        scopes[flow.op] += [f"{FLOW_PREFIX}{indices[flow.own]}"] if flow.own else []
    for layer, index in indices.items():
        for op in layer.piece.ops:
            scopes[op].append(f"{SCOPE_PREFIX}{index}")
    return scopes


class ScopedModel:
    """Computes what `graph.whole` does, from the same operations in the same order.

    XLA cannot fuse a `fenced` layer with those that feed it.
    """

    def __init__(
        self, graph: LayerGraph, is_differentiated: bool = False, fenced: Collection[Layer] = ()
    ) -> None:
        self._graph, self._is_differentiated = graph, is_differentiated
        self._scopes = scopes_of(graph, marks_loops=not is_differentiated)
        self._opened = {flow.op for flow in graph.control_flow}
        self._fences = {op: set(layer.piece.inputs) for layer in fenced for op in layer.piece.ops}
        # The compilation cache ignores scopes and would hand back another cut's. It heeds the name.
        cut = repr([self._scopes[op] for op in nested_ops(graph.whole.ops)])
        self.__name__ = f"model_{hashlib.sha256(cut.encode()).hexdigest()[:16]}"

    def __call__(self, *arrays: Any) -> list[Any]:
        whole = self._graph.whole
        return self._body(Body(whole.inputs, whole.ops, whole.outputs), *arrays)

    def _evaluate(
        self, ops: Sequence[Op], values: Arrays, outputs: Sequence[Value], depth: int = 0
    ) -> list[Any]:
        """`depth` counts the remats that are open."""
        for remat, group in groupby(ops, key=lambda op: op.remats[depth : depth + 1]):
            if remat:
                self._remat(remat[0], list(group), values, depth + 1)
            else:
                for op in group:
                    self._run(op, values)
        return [values.get(value, value.literal) for value in outputs]

    def _run(self, op: Op, values: Arrays) -> None:
        for value in op.inputs:
            if value in self._fences.get(op, ()) and not value.weights:
                # Its next reader fences this one again. XLA would merge two equal barriers.
                values[value] = jax.lax.optimization_barrier(values[value])
        operands = [values.get(value, value.literal) for value in op.inputs]
        with ExitStack() as scopes:
            for name in self._scopes[op]:
                scopes.enter_context(jax.named_scope(name))
            if op not in self._opened:
                results = internals.bind(op.equation, operands)
            elif op.body and op.primitive == "shard_map":
                body = partial(self._body, op.body)
                results = internals.call_shard_map(op.equation, body, operands)
            elif op.body:
                results = self._scan(op, operands)
            else:
                branches = [partial(self._body, branch) for branch in op.branches]
                results = internals.bind_with_branches(op.equation, operands, branches)
        values.update(zip(op.outputs, results, strict=True))

    def _remat(self, remat: Op, ops: list[Op], values: Arrays, depth: int) -> None:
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

    def _body(self, body: Body, *arrays: Any) -> list[Any]:
        given = dict(zip(body.inputs, arrays, strict=True))
        return self._evaluate(body.ops, ChainMap(given, self._graph.constants), body.outputs)

    def _scan(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """Builds the loop again, since its layers lie inside it."""
        body = op.body
        assert body is not None
        constant, carried = internals.scan_layout(op.equation)

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self._body(body, *operands[:constant], *carry, *slices)
            return results[:carried], results[carried:]

        carry, stacked = jax.lax.scan(
            step,
            list(operands[constant : constant + carried]),
            list(operands[constant + carried :]),
            **{name: op.equation.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [*carry, *stacked]
