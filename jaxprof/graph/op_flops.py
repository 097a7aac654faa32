"""The FLOPs of one primitive, from its shapes. docs/method.md has the conventions."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from jaxprof.graph import primitives
from jaxprof.graph.ops import Op, Value

FREE = primitives.LIGHT_MOVES | primitives.HEAVY_MOVES | primitives.RANDOM | primitives.BOOKKEEPING
# What a complex operation costs in real operations. Any that is not listed costs two.
_COMPLEX = {"mul": 6, "reduce_prod": 6, "cumprod": 6, "scatter-mul": 6, "div": 11}
_COMPLEX |= {"square": 4, "abs": 4, "conj": 1}


def op_flops(op: Op) -> int | None:
    """None if the operation's FLOPs are unknown."""
    name = op.primitive
    if name in FREE or (op.region and name in primitives.COLLECTIVES):
        return 0
    if name in primitives.PRODUCTS:
        complex_operands = sum(map(_is_complex, op.inputs[:2]))
        return 2 * multiply_adds(op) * int(2**complex_operands)
    if name in _MATRIX_ROUTINES:
        return round(_MATRIX_ROUTINES[name](op) * (4 if _is_complex(op.inputs[0]) else 1))
    if name in _KERNELS:
        return _KERNELS[name](op)
    if (elements := _elements(op)) is None:
        return None
    if any(map(_is_complex, op.inputs)):
        return elements * _COMPLEX.get(name, 2)
    return elements if any(map(is_float, op.inputs)) else 0


def has_rule(name: str) -> bool:
    by_element = _BY_OUTPUT | _BY_INPUT | _BY_WINDOW | primitives.SCATTER_UPDATES
    return name in {*FREE, *by_element, *primitives.PRODUCTS, *_MATRIX_ROUTINES, *_KERNELS}


def is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.aval.dtype, jnp.inexact))


def _is_complex(value: Value) -> bool:
    return bool(jnp.issubdtype(value.aval.dtype, jnp.complexfloating))


_BY_OUTPUT = primitives.ELEMENTWISE | primitives.RARE_ELEMENTWISE
_BY_INPUT = primitives.REDUCTIONS | primitives.CUMULATIVE
_BY_WINDOW = primitives.WINDOWS | {"select_and_scatter_add", "select_and_gather_add"}


def _elements(op: Op) -> int | None:
    name = op.primitive
    if name in _BY_OUTPUT:
        return op.outputs[0].size
    if name in _BY_INPUT:
        return op.inputs[0].size
    if name in _BY_WINDOW:  # A max pool's gradient searches each window again.
        windows = op.inputs[0] if name == "select_and_scatter_add" else op.outputs[0]
        return windows.size * math.prod(op.equation.params["window_dimensions"])
    return op.inputs[2].size if name in primitives.SCATTER_UPDATES else None


def multiply_adds(op: Op) -> int:
    """The multiply-adds of a product. In a ragged matmul, each row meets one group's matrix."""
    op = op.forward_conv or op
    if op.primitive != "conv_general_dilated":
        return op.inputs[0].size * columns_and_depth(op)[0]
    (image, kernel), (result,) = op.inputs, op.outputs
    image_axes, _, result_axes = op.equation.params["dimension_numbers"]
    dilations = op.equation.params["lhs_dilation"]
    positions: int = result.shape[result_axes[0]]
    for source, target, dilation in zip(image_axes[2:], result_axes[2:], dilations, strict=True):
        # A transposed convolution applies its kernel once for each input, not for each output.
        inputs, outputs = image.shape[source], result.shape[target]
        positions *= min(inputs, outputs) if dilation > 1 else outputs
    return positions * kernel.size


def columns_and_depth(op: Op) -> tuple[int, int]:
    """N and K, where the product is taken as one matmul."""
    op = op.forward_conv or op
    right, settings = op.inputs[1].shape, op.equation.params
    if op.primitive == "conv_general_dilated":
        columns, *summed = settings["dimension_numbers"][1]
        return right[columns], math.prod(right[axis] for axis in summed)
    ragged = settings.get("ragged_dot_dimension_numbers")
    (_, summed), (_, batch) = (
        ragged.dot_dimension_numbers if ragged else settings["dimension_numbers"]
    )
    taken = {*summed, *batch, *(ragged.rhs_group_dimensions if ragged else ())}
    free = (length for axis, length in enumerate(right) if axis not in taken)
    return math.prod(free), math.prod(right[axis] for axis in summed)


def _fft(op: Op) -> int:
    lengths, (signal,), (result,) = op.equation.params["fft_lengths"], op.inputs, op.outputs
    each = 5 if _is_complex(signal) and _is_complex(result) else 2.5
    points = (signal if _is_complex(result) else result).size
    return round(each * points * math.log2(math.prod(lengths) or 1))


def _declared_flops(op: Op) -> int | None:
    estimate = op.equation.params.get("cost_estimate")
    return None if estimate is None else int(estimate.flops)


def _attention(op: Op) -> int | None:
    """Counts attention's two matmuls, with masked positions, as XLA's attention has them."""
    query, key, value = op.inputs[:3]
    if key.shape[0] != query.shape[0] or ("fp8" not in op.primitive and op.inputs[8].size):
        return None  # The keys are in pages.
    length = key.shape[2 if op.equation.params["layout"] else 1]
    depths = query.shape[-1] + value.shape[-1]
    return 2 * math.prod(query.shape[:-1]) * length * depths * (2 if "bwd" in op.primitive else 1)


_KERNELS: dict[str, Callable[[Op], int | None]] = {
    "fft": _fft,
    **dict.fromkeys(("fma", "fmuladd"), lambda op: 2 * op.outputs[0].size),
    # By Horner's rule. The derivative of the exact GELU has one.
    "polynomial": lambda op: 2 * max(len(op.inputs) - 2, 0) * op.outputs[0].size,
    "pallas_call": _declared_flops,
    **{
        f"scaled_matmul{ending}": lambda op: 2 * op.inputs[0].size * op.inputs[1].shape[1]
        for ending in ("", "_wrapper")
    },
    **{
        f"dot_product_attention{kind}_{direction}{ending}": _attention
        for kind in ("", "_fp8")
        for direction in ("fwd", "bwd")
        for ending in ("", "_wrapper")
    },
}


def _each_matrix(count: Callable[[int, int], float]) -> Callable[[Op], float]:
    """`count` takes a matrix's longer side and its shorter."""

    def of(op: Op) -> float:
        *batch, rows, columns = op.inputs[0].shape
        return math.prod(batch) * count(max(rows, columns), min(rows, columns))

    return of


def _reflections(matrix: Value, count: int) -> float:
    """The FLOPs to form this matrix from so many Householder reflectors."""
    *batch, m, n = matrix.shape
    return math.prod(batch) * (4 * m * n * count - 2 * (m + n) * count**2 + 4 * count**3 / 3)


_triangularising = _each_matrix(lambda m, n: 2 * m * n**2 - 2 * n**3 / 3)

# LAPACK's leading terms, for real matrices.
_MATRIX_ROUTINES: dict[str, Callable[[Op], float]] = {
    "cholesky": _each_matrix(lambda _, n: n**3 / 3),
    "lu": _each_matrix(lambda m, n: m * n**2 - n**3 / 3),
    **dict.fromkeys(("geqrf", "geqp3"), _triangularising),
    "householder_product": lambda op: _reflections(op.outputs[0], op.inputs[1].shape[-1]),
    "qr": lambda op: (
        _triangularising(op) + _reflections(op.outputs[0], min(op.inputs[0].shape[-2:]))
    ),
    "triangular_solve": lambda op: op.inputs[1].size * op.inputs[0].shape[-1],
    "tridiagonal_solve": lambda op: 8 * op.inputs[3].size,
    "symmetric_product": lambda op: op.inputs[0].size * op.inputs[0].shape[-2],
}
