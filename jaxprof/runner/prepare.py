"""Loads a request's model and traces it, once for each batch, size and dtype."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax

from jaxprof.errors import RequestError, first_few
from jaxprof.graph import internals
from jaxprof.graph.cut import cut
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.results.profile import Notice
from jaxprof.runner import input_checks
from jaxprof.runner.request import Request, Variant
from jaxprof.sources import checkpoints, function_model
from jaxprof.sources.failures import ModelError, users_code
from jaxprof.sources.frameworks import adapter, framework_of
from jaxprof.sources.inputs import Inputs, read_input
from jaxprof.sources.model import Model, Source
from jaxprof.sources.resolve import resolve
from jaxprof.sources.restore import restore
from jaxprof.sources.trees import TreePath, split_arrays
from jaxprof.sources.weights import PARAMETERS


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to measure. Its weights and inputs are not in memory yet."""

    name: str
    variant: Variant
    model: Model
    inputs: Inputs
    graph: LayerGraph
    has_batch_axis: bool
    warnings: list[Notice]

    def parameters(self) -> list[Value]:
        weights = zip(self.model.weights.items, self.graph.block.inputs, strict=False)
        own = [value for weight, value in weights if weight.collection == PARAMETERS]
        constants = self.graph.constants
        return own + [value for value in constants if self.model.is_parameter(constants[value])]

    def loaders(self) -> dict[Value, Callable[[], Any]]:
        """How to get each array that the graph reads."""
        data = cache(self.inputs.data)
        loaders = [weight.load for weight in self.model.weights.items]
        loaders += [partial(lambda i: data()[i], i) for i in range(len(self.inputs.arrays))]
        block, constants = self.graph.block, self.graph.constants
        read = {*self.graph.whole.inputs, *block.outputs}
        given = {v: load for v, load in zip(block.inputs, loaders, strict=True) if v in read}
        return given | {value: partial(constants.__getitem__, value) for value in constants}


def prepare(request: Request) -> list[Prepared]:
    given = [*request.inputs, *map(read_input, request.input_texts)]
    checkpoint = _read_weights(request)
    source = resolve(request.model, given, request.args, request.call_args, request.method)
    origin = str(request.weights) if request.weights_are_a_path else "given"
    if checkpoint and not framework_of(source.target) and not source.weight_args:
        # Nothing but the checkpoint says what a function's `params` argument looks like.
        positions = function_model.weight_positions(source.target)[:1]
        source = replace(source, weight_args=dict.fromkeys(positions, checkpoints.nest(checkpoint)))
    inputs = Inputs.of(source.inputs, request.call_args)
    input_checks.check_present(source, inputs)

    preparer = _Preparer(source, checkpoint, origin)
    return [preparer.prepare(inputs, variant) for variant in request.variants()]


def _read_weights(request: Request) -> dict[TreePath, Any]:
    if request.weights is None:
        return {}
    if request.weights_are_a_path:
        return checkpoints.read_checkpoint(Path(request.weights).expanduser())
    if arrays := checkpoints.flatten_weights(request.weights):
        return arrays
    raise RequestError("`weights` holds no arrays.", "Give a path, or a tree of arrays.")


@dataclass(frozen=True)
class _Preparer:
    source: Source
    checkpoint: Mapping[TreePath, Any]
    checkpoint_name: str

    def prepare(self, inputs: Inputs, variant: Variant) -> Prepared:
        if variant.dtype == "float64" and not jax.config.values["jax_enable_x64"]:
            raise RequestError("JAX is set to 32 bits, not float64.", "Set JAX_ENABLE_X64=1.")
        if variant.dtype:
            inputs = inputs.with_dtype(variant.dtype)
        if framework_of(self.source.target) == "equinox" and isinstance(self.source.method, str):
            return self._prepare_equinox(inputs, variant)
        return self._traced(_resized(inputs, variant), variant)

    def _prepare_equinox(self, inputs: Inputs, variant: Variant) -> Prepared:
        """An Equinox model takes one example. Inputs that it rejects may have a batch axis."""
        try:
            example = inputs
            if variant.size:
                example = inputs.with_batch_axis().with_size(variant.size).without_batch_axis()
            if variant.batch is None:
                return replace(self._traced(example, variant), has_batch_axis=False)
            return self._traced(_resized(inputs.with_batch_axis(), variant), variant, vmap=True)
        except RequestError as as_one_example:
            if len(inputs.main_shape) < 2:
                raise
            try:
                return self._traced(_resized(inputs, variant), variant, vmap=True)
            except RequestError:
                raise as_one_example from as_one_example.__cause__

    def _traced(self, inputs: Inputs, variant: Variant, vmap: bool = False) -> Prepared:
        try:
            return self._attempt(inputs, variant, vmap, trace_constructor=True)
        except ModelError as error:
            # A constructor that needs real values, or hides an array in a closure, must really run.
            tracing_errors = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
            if inspect.isclass(self.source.target) and isinstance(error.__cause__, tracing_errors):
                return self._attempt(inputs, variant, vmap, trace_constructor=False)
            raise

    def _attempt(
        self, inputs: Inputs, variant: Variant, vmap: bool, trace_constructor: bool
    ) -> Prepared:
        source, framework = self.source, framework_of(self.source.target)
        with users_code(*input_checks.describe_attempt(source, inputs)):
            if framework:
                model = adapter(framework).adapt(source, inputs, trace_constructor)
            else:
                model = function_model.adapt(source)
            if vmap:
                model = adapter("equinox").vmapped(model, inputs)
            model, warnings = self._with_weights(model, variant)
            program = _trace(model, inputs)

        graph = cut(program, len(model.weights.items))
        warnings += input_checks.check_graph(source, inputs, graph)
        has_batch_axis = variant.batch is not None or len(inputs.main_shape) > 1
        return Prepared(source.name, variant, model, inputs, graph, has_batch_axis, warnings)

    def _with_weights(self, model: Model, variant: Variant) -> tuple[Model, list[Notice]]:
        weights, warnings = model.weights, []
        if self.checkpoint:
            weights, missing = restore(weights, self.checkpoint, self.checkpoint_name)
            if missing:
                names = first_few(["/".join((w.collection, *w.path)) for w in missing])
                message = f"{self.checkpoint_name} has the parameters, but not the state {names}."
                advice = "That state keeps its initial values. Save it too if outputs matter."
                warnings.append(Notice("missing-state", message, advice))
        if variant.dtype:
            weights = weights.with_dtype(variant.dtype)
        return replace(model, weights=weights), warnings


def _resized(inputs: Inputs, variant: Variant) -> Inputs:
    inputs = inputs.with_size(variant.size) if variant.size else inputs
    return inputs.with_batch(variant.batch) if variant.batch else inputs


def _trace(model: Model, inputs: Inputs) -> internals.Program:
    count = len(model.weights.items)

    def forward(*arrays: Any) -> list[Any]:
        return split_arrays(model.apply(arrays[:count], *inputs.arguments(arrays[count:])))[1]

    program = internals.trace(forward, *(w.like for w in model.weights.items), *inputs.shapes)
    if any(isinstance(constant, jax.core.Tracer) for constant in program.constants):
        raise jax.errors.UnexpectedTracerError("The model holds an array from an earlier trace.")
    return program
