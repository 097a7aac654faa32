"""Weights for a model that has none yet, without compiling its random initialisers.

The initialiser is traced. Parameters that it draws at random come from NumPy instead. All else
(a norm's scale, a cache, a table of constants, weights that it loads) is what it really gives.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxprof.graph import internals
from jaxprof.graph.layers import Piece
from jaxprof.graph.ops import Body, Flattener, Value
from jaxprof.graph.shardings import sharding_set_by, traced_type
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.pytrees import Skeleton, is_float, shape_dtype_of, split_arrays
from jaxprof.sources.random_arrays import random_parameter
from jaxprof.sources.weights.weight_tree import PARAMETERS, Weights, without_box

_RANDOM_SOURCES = frozenset({"random_bits", "rng_bit_generator", "threefry2x32"})


def fresh_weights(
    initialise: Callable[..., Any], inputs: Inputs, *, outputs_first: bool = False
) -> Weights:
    """`initialise` takes the input arrays and returns the collections.

    `outputs_first` says that a kernel's first axis is its outputs, as in Equinox, not its last.
    """
    skeletons: list[Skeleton] = []

    def leaves(*arrays: Any) -> list[Any]:
        skeleton, found = split_arrays(initialise(*arrays))
        skeletons.append(skeleton)
        return found

    program = internals.trace(leaves, *map(traced_type, inputs.shapes))
    flattener = Flattener()
    body = flattener.flatten(program, [Value(shape) for shape in inputs.shapes])
    (skeleton,) = skeletons
    placed = {value: x for op in body.ops if (x := sharding_set_by(op)) for value in op.outputs}
    shapes = [shape_dtype_of(value.aval) for value in body.outputs]
    shapes = [
        shape.update(sharding=placed[value]) if value in placed else shape
        for value, shape in zip(body.outputs, shapes, strict=True)
    ]

    drawn = _drawn_at_random(body, set())
    replaceable = [
        path[0] == PARAMETERS and is_float(shape)
        for path, shape in zip(skeleton.paths, shapes, strict=True)
    ]
    is_drawn = [replaceable[index] and value in drawn for index, value in enumerate(body.outputs)]
    kept = [value for index, value in enumerate(body.outputs) if not is_drawn[index]]
    mesh = jax.sharding.get_mesh()

    @cache
    def real_values() -> dict[Value, Any]:
        with jax.set_mesh(None if mesh.empty else mesh):
            return _evaluate(body, kept, flattener.constants, inputs)

    def load(index: int) -> Any:
        if not is_drawn[index]:
            real = real_values()[body.outputs[index]]
            # A zero parameter would silence the layers after it, so it is drawn with the rest.
            may_replace = replaceable[index] and any(is_drawn)
            if not may_replace or np.any(real):
                return real
        name = without_box(skeleton.paths[index])[-1]
        return random_parameter(name, shapes[index].shape, index, outputs_first)

    loaders = [partial(load, index) for index in range(len(shapes))]
    origin = "random" if any(is_drawn) else "model"
    return Weights.from_leaves(skeleton, body.outputs, shapes, loaders, origin)


def _drawn_at_random(body: Body, drawn: set[Value]) -> set[Value]:
    """Adds to `drawn` each value of `body` that depends on random bits."""
    for op in body.ops:
        if op.body and op.primitive == "scan":
            drawn.update(v for v, x in zip(op.body.inputs, op.inputs, strict=True) if x in drawn)
            _drawn_at_random(op.body, drawn)
            constant, carried = internals.scan_layout(op.equation)
            carries = zip(op.body.inputs[constant:], op.body.outputs[:carried], strict=False)
            drawn.update(start for start, end in carries if end in drawn)
        if op.body:
            _drawn_at_random(op.body, drawn)
            drawn.update(v for v, x in zip(op.outputs, op.body.outputs, strict=True) if x in drawn)
        elif not drawn.isdisjoint(op.inputs) or any(
            equation.primitive.name in _RANDOM_SOURCES
            for equation in internals.nested_equations(op.equation)
        ):
            drawn.update(op.outputs)
    return drawn


def _evaluate(
    body: Body, wanted: Sequence[Value], constants: dict[Value, Any], inputs: Inputs
) -> dict[Value, Any]:
    known = {value: value.literal for value in wanted if value.literal is not None} | constants
    for op in body.ops:  # Nearly all arrays are zeros or ones, which need no compiler.
        if op.primitive == "broadcast_in_dim" and op.inputs[0].literal is not None:
            (value,) = op.outputs
            known[value] = np.broadcast_to(np.asarray(op.inputs[0].literal), value.shape)

    missing = [value for value in dict.fromkeys(wanted) if value not in known]
    if missing:
        piece = Piece(body.ops, [*body.inputs, *constants], missing)
        arrays = jax.jit(piece.evaluate)(*inputs.data(), *constants.values())
        known.update(zip(missing, arrays, strict=True))
    return known
