"""The layer graph of a model after rules have rewritten it. Its layers keep their names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.control_flow import fill_in_control_flow
from jaxprof.graph.layers import Block, ControlFlow, Layer, LayerGraph, Piece, Step, pieces_of
from jaxprof.graph.ops import Body, Flattener, Op, Value, nested_ops
from jaxprof.graph.passes import assign_to_neighbours, group_by_owner, users_of
from jaxprof.graph.scoped import FLOW_PREFIX, SCOPE_PREFIX
from jaxprof.rewriting.program import variables


class _Flattener(Flattener):
    def constant(self, array: Any, atom: Any) -> Value:
        """A rule's own constants, such as indices, are compiled into the user's program too."""
        if internals.is_literal(atom) and not isinstance(array, jax.Array):
            return Value(atom.aval, literal=array)
        return super().constant(array, atom)


def rewritten_graph(
    graph: LayerGraph, program: internals.Program, stored: Mapping[Value, Any]
) -> LayerGraph:
    """`program` is a rewritten `scoped_jaxpr(graph)`, with `stored` as further arguments."""
    flattener = _Flattener(opens_all=True, constants={**graph.constants, **stored})
    body = flattener.flatten(program, [*graph.whole.inputs, *stored])
    new = dict(zip(graph.whole.outputs, body.outputs, strict=True))
    body.inputs, body.outputs = graph.block.inputs, [new.get(x, x) for x in graph.block.outputs]
    block = _Cutter(graph.layers, flattener).block(body, graph.layers[0], calls=1, branch=None)
    (whole,) = pieces_of([body.ops], body.outputs)
    aliases = {old: new[result] for old, result in graph.whole.input_output_aliases.items()}
    shardings = graph.shardings
    if shardings:
        known = {new.get(value, value): each for value, each in shardings.known.items()}
        known |= {x: array.sharding for x, array in stored.items() if len(array.devices()) > 1}
        shardings = replace(shardings, known=known)
    return LayerGraph(
        block, whole.donating(aliases), flattener.constants, graph.compiler_options, shardings
    )


def run_ahead(ahead: Any, weights: list[Value], load: Callable[[Value], Any]) -> dict[Value, Any]:
    """Runs the work on the weights alone.

    Each result counts as the weights that it is made of, so layers keep their parameters.
    """
    made_of: dict[Any, frozenset[Value]] = {
        variable: value.weights for variable, value in zip(ahead.invars, weights, strict=True)
    }
    for equation in ahead.eqns:
        sources = frozenset().union(*(made_of[x] for x in variables(equation.invars)))
        made_of.update(dict.fromkeys(equation.outvars, sources))
    arrays = jax.jit(partial(jax.core.eval_jaxpr, ahead, []))(*map(load, weights))
    return {
        Value(x.aval, made_of[x]): array for x, array in zip(ahead.outvars, arrays, strict=True)
    }


class _Cutter:
    """Groups operations by the scopes of `ScopedModel`, which a replacement inherits."""

    def __init__(self, layers: Sequence[Layer], flattener: Flattener) -> None:
        self._layers, self._flattener = layers, flattener

    def block(self, body: Body, otherwise: Layer, calls: int, branch: Body | None) -> Block:
        flows = {op for op in body.ops if self._holds_layers(op)}
        known = {op: x for op in nested_ops(body.ops) if (x := self._layer(op, SCOPE_PREFIX))}
        users = users_of(body.ops)
        owners = dict.fromkeys(body.ops, otherwise)
        if known:
            owners = assign_to_neighbours(body.ops, users, known)
        groups = group_by_owner(body.ops, users, {x: owners[x] for x in body.ops if x not in flows})
        steps: list[Step] = []
        for piece in pieces_of(groups, body.outputs):
            op = piece.ops[0]
            if op in flows:
                steps += self._open(
                    piece, self._layer(op, FLOW_PREFIX) or owners[op], calls, branch
                )
                continue
            # A loop that a rule added stays closed, since counting it would cost a compile.
            if any(each.branches or each.region for each in nested_ops(owners[op].piece.ops)):
                fill_in_control_flow(piece.ops, self._flattener)
            steps.append(_with_piece(owners[op], piece, calls, branch))
        return Block(body.inputs, steps, body.outputs)

    def _layer(self, op: Op, prefix: str) -> Layer | None:
        """The layer of the innermost of jaxprof's scopes, if that scope has this prefix."""
        names = [x.name for x in op.frames if x.name.startswith((SCOPE_PREFIX, FLOW_PREFIX))]
        if names and names[-1].startswith(prefix):
            return self._layers[int(names[-1].removeprefix(prefix))]
        return None

    def _holds_layers(self, op: Op) -> bool:
        if op.primitive == "scan":
            return not self._layer(op, SCOPE_PREFIX) and op.repeats > 0
        is_flow = op.primitive in ("while", "cond", "shard_map")
        return is_flow and self._layer(op, FLOW_PREFIX) is not None

    def _open(self, piece: Piece, own: Layer, calls: int, branch: Body | None) -> list[Step]:
        (op,) = piece.ops
        if op.primitive == "scan" and op.body:
            return [ControlFlow(piece, [self.block(op.body, own, calls * op.repeats, branch)])]
        border = _with_piece(own, Piece([], [], []), calls, branch)
        if op.primitive == "shard_map":
            (program,) = internals.inner_programs(op.equation)
            op.body = self._flattener.flatten_apart(program, op.inputs, op)
            return [border, ControlFlow(piece, [self.block(op.body, own, calls, branch)], border)]
        op.branches = [
            self._flattener.flatten_apart(program, op.operands_of(number), op)
            for number, program in enumerate(internals.branches(op.equation))
        ]
        if op.primitive == "cond":
            arms = [self.block(arm, own, 1, arm) for arm in op.branches]
            return [border, ControlFlow(piece, arms, border)]
        condition, body = op.branches
        (test,) = pieces_of([condition.ops], condition.outputs)
        own = _with_piece(own, test, 1, condition)
        blocks = [Block(condition.inputs, [own], condition.outputs), self.block(body, own, 1, body)]
        return [ControlFlow(piece, blocks, own)]


def _with_piece(layer: Layer, piece: Piece, calls: int, branch: Body | None) -> Layer:
    return replace(layer, piece=piece, calls=calls, branch=branch, origin=layer.origin or layer)
