"""Catches inputs that are missing or wrong, also where the model itself would not complain."""

from jaxprof.errors import RequestError
from jaxprof.graph import primitives
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import nested_ops
from jaxprof.results.profile import Notice
from jaxprof.sources.frameworks import framework_of
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Source
from jaxprof.sources.notation import format_shape

# Three channels and sides this long can hardly be a feature map that is three pixels high.
_SMALLEST_IMAGE = 16


def check_present(source: Source, inputs: Inputs) -> None:
    if not inputs.arrays and not source.inputs:
        raise RequestError(
            f"{source.name} needs an example input.",
            "Give one --input for each positional input, as in --input 1x224x224x3 or "
            "--input 1x128:int32. Or name a function that returns (model, *inputs).",
        )


def describe_inputs(inputs: Inputs) -> list[str]:
    return [f"{format_shape(x.shape)}:{x.dtype}" for x in inputs.shapes]


def describe_attempt(source: Source, inputs: Inputs) -> tuple[str, str]:
    """What is being tried, and what to suggest if it fails for no reason that is known."""
    described = describe_inputs(inputs)
    shown = ", ".join(described[:4]) + (", ..." if len(described) > 4 else "")
    action = f"Tracing {source.name} on {shown or 'no arrays'}"
    if inputs.is_channels_first and framework_of(source.target) != "equinox":
        return action, f"The input looks like NCHW, and Flax takes NHWC. {_as_nhwc(inputs)}"
    return action, "Check that the shapes and dtypes in --input are the ones that the model takes."


def check_graph(source: Source, inputs: Inputs, graph: LayerGraph) -> list[Notice]:
    """Linen sizes its weights from the input, so it takes a wrong one without complaint."""
    warnings = []
    if inputs.is_channels_first and _convolves_last_axis(graph, inputs.main_shape):
        shape = inputs.main_shape
        message = (
            f"The input {format_shape(shape)} looks like NCHW, but {source.name} is NHWC: "
            f"it would see {shape[3]} channels."
        )
        if shape[1] == 3 and min(shape[2:]) >= _SMALLEST_IMAGE:
            raise RequestError(message, _as_nhwc(inputs))
        warnings.append(Notice("nchw", message, f"If that is not meant: {_as_nhwc(inputs)}"))

    for layer in graph.layers:
        for op in nested_ops(layer.piece.ops):
            is_windowed = op.primitive in primitives.WINDOWS | {"conv_general_dilated"}
            if is_windowed and not op.outputs[0].size:
                raise RequestError(
                    f"The input {format_shape(inputs.main_shape)} is too small for {source.name}: "
                    f"nothing is left of it after '{layer.name}'.",
                    "Give a larger --size or --input.",
                )
    if not graph.layers:
        raise RequestError(
            f"{source.name} computes nothing that it returns, so it has no layers.",
            "Check that it returns its result, and that it computes with JAX and not with NumPy.",
        )
    return warnings


def _convolves_last_axis(graph: LayerGraph, shape: tuple[int, ...]) -> bool:
    for op in nested_ops(graph.whole.ops):
        if op.primitive == "conv_general_dilated":
            image_axes = op.equation.params["dimension_numbers"].lhs_spec
            return bool(image_axes[1] == 3 and op.inputs[0].shape[3] == shape[3])
    return False


def _as_nhwc(inputs: Inputs) -> str:
    batch, channels, height, width = inputs.main_shape
    return f"Use --input {format_shape((batch, height, width, channels))}."
