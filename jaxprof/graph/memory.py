"""What each layer holds in memory when the layers run one by one, from shapes alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from jaxprof.graph.in_place import donating_pieces
from jaxprof.graph.layers import Block, ControlFlow, Layer, LayerGraph, Piece, Step
from jaxprof.graph.ops import Value
from jaxprof.results.profile import BACKWARD, FORWARD, OPTIMIZER_ROW

_Size = Callable[[Value], int]


def whole_bytes(value: Value) -> int:
    return value.nbytes


@dataclass(frozen=True)
class Footprint:
    weights: int
    outputs: int  # of one call
    live: int  # all weights and inputs, and the activations that are yet to be read
    saved: int | None  # for the layer's backward pass


def footprints(
    graph: LayerGraph, cotangents: int = 0, size: _Size = whole_bytes
) -> dict[Layer, Footprint]:
    """The graph's last `cotangents` inputs are no activations. `size` gives an array's bytes."""
    given = sum(map(size, graph.whole.inputs))
    saved = _saved_bytes(graph, cotangents, size)
    has_backward = any(layer.direction == BACKWARD for layer in graph.layers)
    return {
        layer: Footprint(
            weights=_weight_bytes(layer, size),
            outputs=sum(map(size, layer.piece.outputs)),
            live=live,
            saved=saved.pop(layer.name, 0) if has_backward and layer.direction == FORWARD else None,
        )
        for layer, live in _live_bytes(graph.block, given, donating_pieces(graph), size)
    }


def _weight_bytes(layer: Layer, size: _Size) -> int:
    parts: dict[Value, float] = {}
    for value in layer.piece.inputs:
        for weight in value.weights:
            parts[weight] = parts.get(weight, 0.0) + value.part_of_weights
    return sum(round(size(weight) * min(part, 1)) for weight, part in parts.items())


def _live_bytes(
    block: Block, outside: int, pieces: Mapping[Step, Piece], size: _Size
) -> Iterator[tuple[Layer, int]]:
    live, given = outside, set(block.inputs)
    made = {value for step in block.steps for value in step.piece.outputs} - given
    for step in block.steps:
        piece = pieces[step]
        live += sum(map(size, piece.outputs[piece.donated :]))
        if isinstance(step, Layer):
            yield step, live
        else:
            yield from (
                pair for inner in step.blocks for pair in _live_bytes(inner, live, pieces, size)
            )
        freed = made.intersection(block.last_reads[step]).difference(piece.input_output_aliases)
        live -= sum(map(size, freed))


def _saved_bytes(graph: LayerGraph, cotangents: int, size: _Size) -> Counter[str]:
    """Saved bytes by layer. An array that several layers save counts on the first in the model."""
    inputs = graph.block.inputs[: len(graph.block.inputs) - cotangents]
    savers = dict(_saved_arrays(graph.block, {value: value for value in inputs}))
    saved: Counter[str] = Counter()
    for value, layer in savers.items():
        saved[layer.name] += size(value)
    return saved


def _saved_arrays(block: Block, outer: Mapping[Value, Value]) -> Iterator[tuple[Value, Layer]]:
    """`outer` gives the whole array for each input of the block that the forward pass had."""
    known = dict(outer)
    for step in block.steps:
        if isinstance(step, ControlFlow):
            for number, inner in enumerate(step.blocks):
                pairs = list(zip(inner.inputs, step.op.operands_of(number), strict=True))
                del pairs[step.op.carried.start : step.op.carried.stop]
                yield from _saved_arrays(inner, {own: known[v] for own, v in pairs if v in known})
            layers = (layer for inner in step.blocks for layer in inner.layers)
            is_forward = all(layer.direction == FORWARD for layer in layers)
        else:
            is_forward = step.direction == FORWARD
            if not is_forward and step.name != OPTIMIZER_ROW:
                reads = (value for value in step.piece.inputs if not value.weights)
                yield from ((known[value], step) for value in reads if value in known)
        if is_forward:
            known.update((value, value) for value in step.piece.outputs)
