"""Opens a graph's while loops and conds, whose data decides how often their layers run.

It is a second pass, so that what lies inside them changes no name of what lies outside.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby

from jaxprof.graph import internals
from jaxprof.graph.cut import Cutter, has_layers_inside
from jaxprof.graph.layers import Block, ControlFlow, Layer, LayerGraph, Piece, Step, pieces_of
from jaxprof.graph.ops import Body, Flattener, Op, Value, nested_ops
from jaxprof.graph.train_step import cut_backward, cut_gradient, trains
from jaxprof.results.profile import LOSS_ROW, OPTIMIZER_ROW


def opened(graph: LayerGraph, parameters: Collection[Value]) -> LayerGraph:
    """It also fills in `branches`, for every operation that has any."""
    flattener = Flattener(constants=dict(graph.constants))
    for layer in graph.layers:
        for op in nested_ops(layer.piece.ops):  # It goes on into the branches that it is given.
            caller = _as_written(op, layer)
            op.branches = [
                flattener.flatten_apart(program, op.operands_of(number), caller)
                for number, program in enumerate(internals.branches(op.equation))
            ]
    if not any(op.branches for op in nested_ops(graph.whole.ops)):
        return graph
    block = _Opener(graph, trains(graph, parameters)).block(graph.block, None)
    return replace(graph, block=block, constants=flattener.constants)


def _as_written(op: Op, layer: Layer) -> Op:
    """With the scopes that the model put around it, which the gradient of --backward has lost."""
    if layer.origin is None or op not in layer.piece.ops:
        return op
    alike = [each for each in layer.origin.piece.ops if each.primitive == op.primitive]
    return replace(op, frames=alike[0].frames) if alike and op not in alike else op


class _Opener:
    def __init__(self, graph: LayerGraph, is_training: bool) -> None:
        whole = Body(graph.block.inputs, graph.whole.ops, graph.block.outputs)
        self._cutter = Cutter(whole, taken=[layer.name for layer in graph.layers])
        self._is_training = is_training
        self._forward: dict[tuple[str, int], list[Layer]] = defaultdict(list)  # by row and branch

    def block(self, block: Block, branch: Body | None) -> Block:
        steps = [new for step in block.steps for new in self._steps(step, branch)]
        return Block(block.inputs, steps, block.outputs)

    def _steps(self, step: Step, branch: Body | None) -> Iterator[Step]:
        if isinstance(step, ControlFlow):
            yield replace(step, blocks=[self.block(inner, branch) for inner in step.blocks])
            return
        layer = replace(step, branch=branch)
        flows = [op for op in layer.piece.ops if _is_worth_opening(op, layer)]
        if not flows:
            yield layer
            return
        groups = groupby(layer.piece.ops, key=lambda op: op if op in flows else None)
        for piece in pieces_of([list(ops) for _, ops in groups], layer.piece.outputs):
            if piece.ops[0] in flows:
                yield from self._opened(piece, layer)
            else:
                yield _part_of(layer, piece)

    def _opened(self, piece: Piece, layer: Layer) -> Iterator[Step]:
        (op,) = piece.ops
        if op.body:  # A scan that was part of a layer, until a loop inside it showed others.
            inside = self._cut(op.body, layer, 0)
            for each in inside.layers:
                each.calls *= layer.calls * op.equation.params["length"]
            yield ControlFlow(piece, [self.block(inside, layer.branch)])
        elif op.primitive == "while":
            condition, body = op.branches
            (test,) = pieces_of([condition.ops], condition.outputs)
            own = replace(_part_of(layer, test), calls=1, branch=condition)
            inside = self.block(self._cut(body, layer, 0), body)
            yield ControlFlow(
                piece, [Block(condition.inputs, [own], condition.outputs), inside], own
            )
        else:
            yield (own := _part_of(layer, Piece([], [], [])))
            arms = [
                self.block(self._cut(arm, layer, at), arm) for at, arm in enumerate(op.branches)
            ]
            yield ControlFlow(piece, arms, own)

    def _cut(self, body: Body, layer: Layer, number: int) -> Block:
        transposed = [op.is_transposed for op in nested_ops(body.ops)]
        if transposed and all(transposed):
            return cut_backward(body, self._forward[layer.name, number], layer)
        if any(transposed):
            return cut_gradient(body, self._cutter, self._is_training)
        block = self._cutter.block(body, calls=1)
        self._forward[layer.name, number] += block.layers
        return block


def _is_worth_opening(op: Op, layer: Layer) -> bool:
    if layer.name in (LOSS_ROW, OPTIMIZER_ROW):
        return False
    has_branches = any(each.branches for each in nested_ops([op]))
    return has_branches and has_layers_inside(_as_written(op, layer))


def _part_of(layer: Layer, piece: Piece) -> Layer:
    """It still shows the shapes of the whole, but no product of the layers that have left it."""
    whole = (layer.origin or layer).piece
    shown = replace(layer, piece=Piece(piece.ops, whole.inputs, whole.outputs))
    return replace(layer, piece=piece, origin=shown)
