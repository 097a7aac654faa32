"""What a model's operations show about its inputs: where the channels are, and what is no batch."""

from collections.abc import Iterator

from jaxprof.graph.in_place import updated_inputs, writes_part_of_axis_0
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Value, nested_ops, primitive_ops
from jaxprof.sources.batch_axis import CACHE, SEQUENCE

Shape = tuple[int, ...]


def _first_convolution(graph: LayerGraph) -> tuple[Shape, int] | None:
    """The shape of the first convolution's input, and the axis of its channels."""
    for op in nested_ops(graph.whole.ops):
        if op.primitive == "conv_general_dilated":
            return op.inputs[0].shape, op.equation.params["dimension_numbers"].lhs_spec[1]
    return None


def is_channels_first(graph: LayerGraph, shape: Shape) -> bool | None:
    """None if the input does not reach a convolution with its axes where they were."""
    if found := _first_convolution(graph):
        convolved, channel_axis = found
        if len(convolved) == len(shape) and convolved[channel_axis] == shape[channel_axis]:
            return channel_axis == 1
    return None


def is_one_image(graph: LayerGraph, shape: Shape) -> bool:
    """Flax's convolutions add a batch axis to an input that lacks one, and say nothing."""
    found = _first_convolution(graph)
    return bool(found and shape and found[0] == (1, *shape) and shape[0] > 1)


def input_roles(graph: LayerGraph, weight_count: int) -> dict[int, str]:
    """By position, the inputs whose axis 0 is not a batch. The graph takes its weights first."""
    caches, scanned = updated_inputs(graph.whole, writes_part_of_axis_0), set(_scanned(graph))
    return {
        at: CACHE if value in caches else SEQUENCE
        for at, value in enumerate(graph.block.inputs[weight_count:])
        if value in caches or value in scanned
    }


def _scanned(graph: LayerGraph) -> Iterator[Value]:
    """What a recurrence steps through. A scan that carries nothing only maps over examples."""
    for op in primitive_ops(graph.whole.ops):
        if op.primitive == "scan" and op.carried:
            yield from op.inputs[op.carried.stop :]
