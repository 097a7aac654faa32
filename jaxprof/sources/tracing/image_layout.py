"""What a model's first convolution says about the layout of its input."""

from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import nested_ops

Shape = tuple[int, ...]


def _first_convolution(graph: LayerGraph) -> tuple[Shape, int] | None:
    """The shape that it takes, and the axis of the channels."""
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
