"""The settings that tell one convolution, pool or dense layer from another."""

from jaxprof.graph import cost, primitives
from jaxprof.graph.layers import Layer
from jaxprof.graph.ops import Op


def settings_of(layer: Layer) -> dict[str, list[int]]:
    """Among the settings, `input` is one example's shape, channels first, and `bias` is 1 or 0."""
    ops, product = layer.piece.primitive_ops, cost.largest_product(layer.piece)
    if product and product.primitive == "conv_general_dilated":
        return _convolution(product)
    if product and layer.kind == "dense" and (sizes := cost.matrix_sizes(layer.piece)):
        has_bias = any(op.primitive == "add" and any(v.weights for v in op.inputs) for op in ops)
        return {"bias": [int(has_bias)], "in_features": sizes[2:], "out_features": sizes[1:2]}
    pool = next((op for op in ops if op.primitive in primitives.WINDOWS), None)
    return _pool(pool) if pool and layer.kind.endswith("_pool") else {}


def _convolution(op: Op) -> dict[str, list[int]]:
    (image, kernel), given = op.inputs, op.equation.params
    image_axes, kernel_axes, _ = given["dimension_numbers"]
    return {
        "input": [image.shape[axis] for axis in image_axes[1:]],
        "out_channels": [kernel.shape[kernel_axes[0]]],
        "kernel_size": [kernel.shape[axis] for axis in kernel_axes[2:]],
        "stride": list(map(int, given["window_strides"])),
        "padding": [max(int(max(sides)), 0) for sides in given["padding"]],
        "groups": [int(given["feature_group_count"])],
    }


def _pool(op: Op) -> dict[str, list[int]]:
    given, shape = op.equation.params, op.inputs[0].shape
    window, strides = given["window_dimensions"], given["window_strides"]
    axes = [axis for axis in range(len(shape)) if window[axis] > 1 or strides[axis] > 1]
    others = [length for axis, length in enumerate(shape) if axis not in axes]
    return {
        "input": [*others[-1:], *(shape[axis] for axis in axes)],
        "kernel_size": [int(window[axis]) for axis in axes],
        "stride": [int(strides[axis]) for axis in axes],
        "padding": [max(int(max(given["padding"][axis])), 0) for axis in axes],
    }
