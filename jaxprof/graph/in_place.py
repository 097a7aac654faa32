"""Which arrays a layer may overwrite when it runs alone, because it does so in the model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxprof.graph import primitives
from jaxprof.graph.layers import Block, ControlFlow, LayerGraph, Piece, Step
from jaxprof.graph.ops import Op, Value
from jaxprof.results.profile import OPTIMIZER_ROW

_RUN_ONCE = ("cond", "shard_map")


def donating_pieces(graph: LayerGraph) -> dict[Step, Piece]:
    """Each step's piece, which donates what the step updates and nothing reads afterwards."""
    aliases = graph.whole.input_output_aliases
    kept = {*graph.block.inputs, *graph.constants}.difference(aliases)
    return dict(_pieces(graph.block, kept, aliases))


def _pieces(
    block: Block, kept: set[Value], aliases: Mapping[Value, Value]
) -> Iterator[tuple[Step, Piece]]:
    """`kept` may not be overwritten, and `aliases` has the outputs that reuse inputs' memory."""
    for step in block.steps:
        free = {value for value in block.last_reads[step] if value not in kept}
        pairs = [*aliases.items(), *updated_inputs(step.piece).items()]
        made = set(step.piece.outputs)
        yield step, step.piece.donating({a: b for a, b in pairs if a in free and b in made})
        if not isinstance(step, ControlFlow):
            continue
        op = step.op
        for number, inner in enumerate(step.blocks):
            # A loop copies what it carries once, if it must, and from then on owns the copy.
            own = set(op.carried) if inner is step.blocks[-1] else set()
            if op.primitive in _RUN_ONCE:
                own = {at for at, value in enumerate(op.operands_of(number)) if value in free}
            shared = kept | {value for at, value in enumerate(inner.inputs) if at not in own}
            yield from _pieces(inner, shared, _aliases_inside(op, number, inner, aliases))


def _aliases_inside(
    op: Op, number: int, block: Block, aliases: Mapping[Value, Value]
) -> dict[Value, Value]:
    """What a cond or a shard_map may overwrite, or what a loop carries between training steps."""
    if op.primitive in _RUN_ONCE:
        results = dict(zip(op.outputs, block.outputs, strict=True))
        given = zip(block.inputs, map(aliases.get, op.operands_of(number)), strict=True)
        return {own: results[new] for own, new in given if new in results}
    if all(layer.name != OPTIMIZER_ROW for layer in block.layers):
        return {}
    return dict(zip(block.inputs[op.carried.start : op.carried.stop], block.outputs, strict=False))


def updated_inputs(
    piece: Piece, is_counted: Callable[[Op], bool] = lambda _: True
) -> dict[Value, Value]:
    """The inputs of which an output is a changed copy, such as a cache with one more entry."""
    origins = _origins(piece.ops, {value: value for value in piece.inputs}, is_counted)
    return {origins[value]: value for value in piece.outputs if value in origins}


def writes_part_of_axis_0(update: Op) -> bool:
    target, second = update.inputs[:2]
    if update.primitive == "dynamic_update_slice":
        return second.shape[:1] < target.shape[:1]
    indexed = update.equation.params["dimension_numbers"].scatter_dims_to_operand_dims
    return 0 in indexed and math.prod(second.shape[:-1]) < target.shape[0]


def _origins(
    ops: Sequence[Op], origins: dict[Value, Value], is_counted: Callable[[Op], bool]
) -> dict[Value, Value]:
    for op in ops:
        pairs: Sequence[tuple[Value, Value]] = ()
        if op.primitive in primitives.UPDATES and is_counted(op):
            pairs = [(op.outputs[0], op.inputs[0])]
        elif op.callee and op.body:
            _origins(op.body.ops, origins, is_counted)
            pairs = list(zip(op.outputs, op.body.outputs, strict=True))
        elif op.bodies:
            for number, body in enumerate(op.bodies):
                if op.primitive == "while" and number == 0:
                    continue  # The condition gives none of the loop's results.
                given = zip(body.inputs, op.operands_of(number), strict=True)
                whole = {own: x for own, x in given if own.shape == x.shape}
                inside = _origins(body.ops, whole, is_counted)
                ends = zip(op.outputs, body.outputs, strict=True)
                pairs = [*pairs, *((new, inside[end]) for new, end in ends if end in inside)]
        origins.update(
            (new, origins[old]) for new, old in pairs if old in origins and new.shape == old.shape
        )
    return origins
