"""Catches inputs that are missing or wrong, also where the model itself would not complain."""

from jaxprof.errors import RequestError
from jaxprof.graph import primitives
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import nested_ops
from jaxprof.graph.shardings import mapped_by_pmap
from jaxprof.results.profile import Notice, format_shape
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks.detection import framework_of
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Source
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.tracing import input_layout

# Three channels and sides this long can hardly be a feature map that is three pixels high.
_SMALLEST_IMAGE = 16


def check_inputs(source: Source, inputs: Inputs) -> None:
    if not inputs.arrays:
        raise RequestError(
            f"{source.name} needs an example input.",
            "Give one --input for each positional input, as in --input 1x224x224x3 or "
            "--input 1x128:int32. Or name a function that returns (model, *inputs), "
            "with arrays as the inputs.",
        )
    built_in, shape = BUILT_INS.get(source.name), inputs.main_shape
    if built_in and len(shape) != len(built_in.input_shape):
        axes = (
            "batch, height, width and channels"
            if len(built_in.input_shape) == 4
            else "batch and length"
        )
        raise RequestError(
            f"{source.name} takes an input with axes for {axes}, not {format_shape(shape)}.",
            f"Its default input is {format_shape(built_in.input_shape)}. Change it with --batch "
            "and --size.",
        )


def refuse_resizing_one_image(source: Source, variant: Variant) -> None:
    if variant.batch or variant.size:
        raise RequestError(
            f"{source.name} takes this input as one image, which --batch and --size cannot resize.",
            "Give the input a batch axis, as in --input 1x224x224x3.",
        )


def check_pmap(graph: LayerGraph, variant: Variant) -> None:
    if (variant.batch or variant.size) and mapped_by_pmap(graph.whole.ops):
        raise RequestError(
            "--batch and --size cannot resize the inputs of a pmap, whose axis 0 is the devices.",
            "Give the whole shapes with --input.",
        )


def mixes_examples(graph: LayerGraph) -> bool:
    """Equinox's `Linear` takes a square batch for a matrix, and sums over its examples."""
    given = set(graph.block.inputs)
    return any(
        op.inputs[1] in given
        and not op.inputs[1].weights
        and len(op.inputs[1].shape) > 1
        and tuple(op.equation.params["dimension_numbers"][0][1]) == (0,)
        for layer in graph.layers
        for op in layer.piece.primitive_ops
        if layer.kind == "dense" and op.primitive == "dot_general"
    )


def describe_inputs(inputs: Inputs) -> list[str]:
    return [f"{format_shape(x.shape)}:{x.dtype}" for x in inputs.shapes]


def describe_attempt(source: Source, inputs: Inputs) -> str:
    described = describe_inputs(inputs)
    if len(described) > 4:
        described[4:] = ["..."]
    return f"Tracing {source.name} on {', '.join(described)}"


def layout_advice(source: Source, inputs: Inputs) -> str:
    if inputs.looks_like_nchw and framework_of(source.target) in ("linen", "nnx"):
        return f"The input looks like NCHW, and Flax takes NHWC. {_as_nhwc(inputs)}"
    if inputs.looks_like_nchw and framework_of(source.target) is None:
        return f"The input looks like NCHW. If the model takes NHWC: {_as_nhwc(inputs)}"
    return ""


def check_graph(source: Source, inputs: Inputs, graph: LayerGraph) -> list[Notice]:
    """Checks the inputs by the graph: Linen sizes its weights to fit even a wrong input."""
    warnings = []
    if inputs.looks_like_nchw and input_layout.is_channels_first(graph, inputs.main_shape) is False:
        shape = inputs.main_shape
        message = (
            f"The input {format_shape(shape)} looks like NCHW, but {source.name} is NHWC: "
            f"it would see {shape[3]} channels."
        )
        if shape[1] == 3 and min(shape[2:]) >= _SMALLEST_IMAGE:
            raise RequestError(message, _as_nhwc(inputs))
        warnings.append(Notice("nchw", message, f"If you did not intend that: {_as_nhwc(inputs)}"))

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
            "Check that it returns its result, and computes it with JAX. "
            "If it builds the model, give its arguments with --arg and not --input.",
        )
    return warnings


def _as_nhwc(inputs: Inputs) -> str:
    batch, channels, height, width = inputs.main_shape
    return f"Use --input {format_shape((batch, height, width, channels))}."
