"""Decides which of a call's positional arguments hold weights, and which are inputs.

Taking weights for an input would get the parameters, the batch and the throughput wrong, so an
argument is judged by its type, by its name and, failing those, by what the function does with it.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import jax

from jaxprof.errors import RequestError
from jaxprof.graph import internals, primitives
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Flattener, Op, Value, nested_ops, primitive_ops
from jaxprof.graph.train_step import takes_gradient, trains
from jaxprof.sources.frameworks.detection import framework_of
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Source, parameters_of, required_parameters
from jaxprof.sources.pytrees import TreePath, is_array, shape_dtype_of, split_arrays
from jaxprof.sources.weights.checkpoints import nest
from jaxprof.sources.weights.weight_tree import PARAMETERS, without_box

_WEIGHTS_NAME = re.compile(
    r"(\w+_)?(params?|parameters|weights?|variables|theta|kernel|bias)|p|ws|w_?\d*", re.IGNORECASE
)
_OPTIMIZER_NAME = re.compile(r"opt(im|imi[sz]er)?_state|momentum|momenta|velocity|velocities")
_HAIKU_STATE_NAME = re.compile(r"(\w+_)?state")
_BIAS_NAME = re.compile(r"bs|b_?\d*")


def separate_weights(source: Source, call_args: Mapping[str, Any]) -> Source:
    function, inputs = source.target, source.inputs
    framework = framework_of(function)
    if framework == "haiku":  # The parameters come first, and then the state.
        leading = range(min(len(inputs) - 1, 2))
        positions = set(takewhile(lambda at: _is_by_module(inputs[at]), leading))
    elif framework:
        has_variables = framework == "linen" and inputs and _is_linen_variables(inputs[0])
        positions = {0} if has_variables else set()
    else:
        positions = {at for at, value in enumerate(inputs) if holds_weights(value)}
        if len(inputs) >= len(required_parameters(function, call_args)):
            named = {at for at in _named_positions(function) if at < len(inputs)}
            if len(named) < len(inputs):
                positions |= named
            if not positions:
                positions = _used_as_kernels(function, inputs, call_args)
        names = dict(enumerate(parameters_of(function)))
        positions |= {at for at, x in enumerate(inputs) if state_collection(names.get(at, ""), x)}
    return with_weights_at(source, positions)


def with_weights_at(source: Source, positions: set[int]) -> Source:
    return replace(
        source,
        inputs=tuple(value for at, value in enumerate(source.inputs) if at not in positions),
        weight_args={at: source.inputs[at] for at in sorted(positions)},
    )


def trained_arguments(
    source: Source, inputs: Inputs, graph: LayerGraph, closes_over_arrays: bool
) -> set[int]:
    """The positions that a function trains, if it takes a gradient and was given no weights.

    An argument that is named like weights is trained. If the function closes over arrays, so is the
    right side of a product that has a gradient. An attack on a model has its picture on the left.
    """
    if not takes_gradient(graph):
        return set()
    named = {at for at in _named_positions(source.target) if at < len(source.inputs)}
    if named or not closes_over_arrays:
        return named
    owners = [int(path[1]) if path[0] == "0" else None for path in inputs.skeleton.paths]
    owner_of = dict(zip(graph.block.inputs, owners, strict=False))
    forward = (op for op in primitive_ops(graph.whole.ops) if not op.is_transposed)
    products = (op for op in forward if op.primitive in primitives.CONTRACTIONS)
    kernels = [op.inputs[1] for op in products if "jvp" in op.transformations]
    found = {owner_of.get(value) for value in kernels if trains(graph, [value])}
    return {at for at in found if at is not None}


def state_collection(name: str, value: Any) -> str | None:
    """The collection of an argument that holds state, rather than parameters or an input."""
    if is_optimizer_state(name, value):
        return "optimizer"
    is_haikus = "haiku" in sys.modules and _HAIKU_STATE_NAME.fullmatch(name)
    is_named = is_haikus or name == "batch_stats"
    return "state" if is_named and _is_by_module(value) and not holds_weights(value) else None


def _is_by_module(value: Any) -> bool:
    """Whether the value maps the names of modules to their arrays, as Haiku's weights do."""
    return isinstance(value, Mapping) and all(isinstance(x, Mapping) for x in value.values())


def is_optimizer_state(name: str, value: Any) -> bool:
    def is_optax(node: Any) -> bool:
        return type(node).__module__.startswith("optax")

    is_named = bool(_OPTIMIZER_NAME.fullmatch(name)) and not holds_weights(value)
    nodes = jax.tree.leaves(value, is_leaf=is_optax)
    return is_named or (bool(nodes) and all(map(is_optax, nodes)))


def holds_weights(value: Any) -> bool:
    """Whether a value is, or contains, a module, Flax's variables or a training state."""

    def is_holder(node: Any) -> bool:
        if isinstance(node, Mapping):
            return PARAMETERS in node
        is_nnx_variable = type(node).__module__.startswith("flax.nnx") and hasattr(
            node, "get_metadata"
        )
        return (
            is_nnx_variable or hasattr(node, PARAMETERS) or framework_of(node) in ("nnx", "equinox")
        )

    return any(map(is_holder, jax.tree.leaves(value, is_leaf=is_holder)))


def from_checkpoint(
    source: Source, arrays: Mapping[TreePath, Any], call_args: Mapping[str, Any]
) -> list[Source]:
    """For a function that lacks its weights: the ways in which a checkpoint could supply them."""
    function = source.target
    if framework_of(function) or source.weight_args:
        return [source]
    names = required_parameters(function, call_args)
    positions = [at for at in _named_positions(function) if at < len(names)]
    if not positions or len(source.inputs) >= len(names):
        return [source]
    if not arrays:
        raise RequestError(
            f"{source.name} takes its weights as '{names[positions[0]]}', and none were given.",
            "Use --weights, or name a function that returns (function, weights, *inputs).",
        )

    tree = nest(
        {path: x for path, x in arrays.items() if path[:1] not in (("step",), ("opt_state",))}
    )
    if len(positions) > 1:
        if not isinstance(tree, dict) or any(names[at] not in tree for at in positions):
            wanted = ", ".join(names[at] for at in positions)
            raise RequestError(f"The weights lack one of: {wanted}.", "Save each under its name.")
        return [replace(source, weight_args={at: tree[names[at]] for at in positions})]
    inner = [
        tree[key]
        for key in (PARAMETERS, names[positions[0]])
        if isinstance(tree, dict) and key in tree
    ]
    return [replace(source, weight_args={positions[0]: each}) for each in (tree, *inner[:1])]


def _is_linen_variables(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    leaf_names = {without_box(path)[-1] for path in split_arrays(value)[0].paths}
    return PARAMETERS in value or "kernel" in leaf_names


def _named_positions(function: Callable[..., Any]) -> list[int]:
    names = [
        name
        for name, parameter in parameters_of(function).items()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    positions = [index for index, name in enumerate(names) if _WEIGHTS_NAME.fullmatch(name)]
    if positions:  # `b` is a bias beside `w`, but not in `matmul(a, b)`.
        positions += [index for index, name in enumerate(names) if _BIAS_NAME.fullmatch(name)]
    return sorted(positions)


def _used_as_kernels(
    function: Callable[..., Any], inputs: Sequence[Any], call_args: Mapping[str, Any]
) -> set[int]:
    """The pytree arguments in which a matmul or a convolution finds its kernel."""
    skeleton, arrays = split_arrays(tuple(inputs))
    owners = [int(path[0]) for path in skeleton.paths]
    if len(set(owners)) < 2 or all(is_array(inputs[at]) for at in owners):
        return set()
    try:
        program = internals.trace(
            lambda *leaves: split_arrays(function(*skeleton.fill(leaves), **call_args))[1],
            *map(shape_dtype_of, arrays),
        )
    except Exception:  # The real trace follows, and reports the error.
        return set()
    values = [
        Value(shape_dtype_of(x)) if is_array(inputs[at]) else Value.weight(shape_dtype_of(x))
        for at, x in zip(owners, arrays, strict=True)
    ]
    owner_of = dict(zip(values, owners, strict=True))
    ops = nested_ops(Flattener().flatten(program, values).ops)
    forward = (op for op in ops if not op.is_transposed)  # A gradient multiplies by the data.
    found = {owner_of[leaf] for op in forward for leaf in _kernel_of(op) if leaf in owner_of}
    return found if found != set(owners) else set()


def _kernel_of(op: Op) -> Iterator[Value]:
    if op.primitive not in primitives.CONTRACTIONS:
        return
    left, right = op.inputs
    if op.primitive != "dot_general":
        yield from right.weights
    elif not op.equation.params["dimension_numbers"][1][0]:  # Attention over a cache is batched.
        yield from right.weights or left.weights
