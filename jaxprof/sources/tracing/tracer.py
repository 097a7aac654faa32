"""Adapts a model to its framework, gives it its weights, and traces it to a layer graph."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxprof.errors import first_few
from jaxprof.graph import internals
from jaxprof.graph.cut import cut
from jaxprof.graph.jit_calls import JitCall, donations, jit_calls
from jaxprof.graph.layers import LayerGraph
from jaxprof.graph.ops import Value
from jaxprof.graph.shardings import mapped_by_pmap, sharding_of, traced_type
from jaxprof.results.profile import Notice
from jaxprof.sources.frameworks import function_model, linen_model, module_paths
from jaxprof.sources.frameworks.detection import adapter, framework_of, imported_base_classes
from jaxprof.sources.frameworks.modes import ModeSwitch, noting_modes
from jaxprof.sources.inputs import Inputs
from jaxprof.sources.model import Model, Source, mode_of
from jaxprof.sources.model_errors import ModelError, reporting_model_errors
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.pytrees import Skeleton, TreePath, nnx_objects_in, split_arrays
from jaxprof.sources.random_arrays import random_input
from jaxprof.sources.tracing import input_checks, input_layout
from jaxprof.sources.tracing.departures import departures
from jaxprof.sources.weights.checkpoints import restore
from jaxprof.sources.weights.weight_tree import PARAMETERS, changed_arrays

# A sweep may keep this much for each of its values.
_LARGE_DATA_BYTES = 4 << 20


@dataclass(frozen=True)
class TracedModel:
    """A model that is ready to measure. Weights and inputs that are made up do not exist yet."""

    source: Source
    variant: Variant
    model: Model
    inputs: Inputs
    graph: LayerGraph
    is_one_example: bool  # the inputs have no batch axis
    warnings: list[Notice]
    output_count: int  # how many of the graph's outputs come before the updated state
    cotangents: int = 0  # how many of the graph's last inputs are cotangents
    is_train_step: bool = False  # the model takes a gradient itself
    unopened_graph: LayerGraph | None = None
    switch: ModeSwitch | None = None
    forward_graph: LayerGraph | None = None  # the model's own, which --backward differentiated
    layers_mode: str | None = None  # the mode of the dropouts and batch norms, if any
    output_skeleton: Skeleton | None = None  # of what the model returns

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def random(self) -> list[str]:
        """Which of "weights" and "inputs" are made up."""
        made_up = ["weights"] if self.model.weights.origin == "random" else []
        is_given = len(self.inputs.originals) == len(self.inputs.arrays)
        return made_up if is_given and not self.inputs.is_placeholder else [*made_up, "inputs"]

    @property
    def holds_weights(self) -> bool:
        """Whether real weights, or large data, are in memory. Random ones are drawn when needed."""
        if self.parameters() and self.model.weights.origin != "random":
            return True
        arrays = [*self.graph.constants.values(), *split_arrays(self.source.inputs)[1]]
        return sum(getattr(each, "nbytes", 0) for each in arrays) > _LARGE_DATA_BYTES

    def unopened(self) -> "TracedModel":
        """The model with each while loop and cond as one layer, for a runtime that hides more."""
        return replace(self, graph=self.unopened_graph or self.graph)

    def parameters(self) -> list[Value]:
        weights = zip(self.model.weights.items, self.graph.block.inputs, strict=False)
        own = [value for weight, value in weights if weight.collection == PARAMETERS]
        constants = self.graph.constants
        return own + [value for value in constants if self.model.is_parameter(constants[value])]

    def parameter_counts(self) -> dict[Value, int]:
        """Each parameter's size. A pmap takes a copy for each device, and one copy is counted."""
        copies = mapped_by_pmap(self.graph.whole.ops)
        return {value: value.size // copies.get(value, 1) for value in self.parameters()}

    def loaders(self) -> dict[Value, Callable[[], Any]]:
        """How to get each array that the graph reads."""
        data = cache(self.inputs.data)

        def load_input(index: int) -> Any:
            return data()[index]

        loaders = [weight.load for weight in self.model.weights.items]
        loaders += [partial(load_input, index) for index in range(len(self.inputs.arrays))]
        block, constants = self.graph.block, self.graph.constants
        cotangents = block.inputs[len(block.inputs) - self.cotangents :]
        loaders += [partial(_cotangent, value, seed) for seed, value in enumerate(cotangents, 1)]
        read = {*self.graph.whole.inputs, *block.outputs}
        given = {v: load for v, load in zip(block.inputs, loaders, strict=True) if v in read}
        return given | {value: partial(_read_constant, constants[value]) for value in constants}


@dataclass(frozen=True)
class Tracer:
    source: Source
    checkpoint: Mapping[TreePath, Any] = field(default_factory=dict)
    origin: str | None = None  # where the weights are from, if they are not the model's own
    advice: str = ""  # for an error that suggests none better

    def trace(self, inputs: Inputs, variant: Variant, vmap: bool = False) -> TracedModel:
        try:
            return self._attempt(inputs, variant, vmap, trace_constructor=True)
        except ModelError as error:
            # A constructor that needs real values, or hides an array in a closure, must really run.
            tracing_errors = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
            if inspect.isclass(self.source.target) and isinstance(error.__cause__, tracing_errors):
                return self._attempt(inputs, variant, vmap, trace_constructor=False)
            # A factory may have set a mesh only while it made the arrays.
            meshes = [x.mesh for x in map(sharding_of, self._given_leaves()) if x]
            if meshes and isinstance(meshes[0], Mesh) and jax.sharding.get_mesh().empty:
                with jax.set_mesh(meshes[0]):
                    return self.trace(inputs, variant, vmap)
            raise

    def _given_leaves(self) -> list[Any]:
        source = self.source
        return jax.tree.leaves((source.inputs, dict(source.weight_args), source.target))

    def _attempt(
        self, inputs: Inputs, variant: Variant, vmap: bool, trace_constructor: bool
    ) -> TracedModel:
        source = replace(self.source, dtype=variant.dtype)
        framework = framework_of(source.target)
        action = input_checks.describe_attempt(source, inputs)
        with reporting_model_errors(
            action, input_checks.layout_advice(source, inputs) or self.advice
        ):
            if framework:
                model = adapter(framework).adapt(source, inputs, trace_constructor)
            else:
                model = function_model.adapt(source)
            if vmap:
                model = adapter("equinox").vmap_model(model, inputs)
            model, warnings = self._with_weights(model, variant)
            try:
                with noting_modes() as inference_switches:
                    program, (output_count, calls, donated, returned) = _trace(model, inputs)
            except Exception as error:
                if not (next_source := model.source_to_retry(error)):
                    raise
                tracer = replace(self, source=next_source)
                return tracer._attempt(inputs, variant, vmap, trace_constructor)
        layers_mode = mode_of(inference_switches)
        model = replace(model, mode=layers_mode or model.mode)

        count, shapes = len(model.weights.items), _shapes_of(model, inputs)
        graph = cut(program, count, source.is_backward, output_count, donated, shapes)
        options = {name: value for call in calls for name, value in call.options.items()}
        graph = replace(graph, compiler_options=options)
        warnings += departures(source, calls, model, graph)
        input_checks.check_pmap(
            graph, replace(variant, batch=None) if inputs.batch_axes else variant
        )
        warnings += input_checks.check_graph(source, inputs, graph)
        inputs = replace(
            inputs, channels_first=input_layout.is_channels_first(graph, inputs.main_shape)
        )
        is_one_example = not vmap and input_layout.is_one_image(graph, inputs.main_shape)
        if is_one_example and framework != "equinox":
            input_checks.refuse_resizing_one_image(source, variant)
        return TracedModel(
            source=source,
            variant=variant,
            model=model,
            inputs=inputs,
            graph=graph,
            is_one_example=is_one_example,
            warnings=warnings,
            output_count=output_count,
            layers_mode=layers_mode,
            output_skeleton=returned,
        )

    def _with_weights(self, model: Model, variant: Variant) -> tuple[Model, list[Notice]]:
        weights, warnings = model.weights, []
        if self.checkpoint:
            weights, missing = restore(weights, self.checkpoint, str(self.origin))
            if missing:
                names = first_few(["/".join((w.collection, *w.path)) for w in missing])
                message = f"{self.origin} has the parameters, but not the state {names}."
                advice = "That state keeps its initial values. Save it too if outputs matter."
                warnings.append(Notice("missing-state", message, advice))
        weights = replace(weights, origin=self.origin or weights.origin)
        if variant.dtype:
            weights = weights.with_dtype(variant.dtype)
        return replace(model, weights=weights), warnings


def _read_constant(constant: Any) -> Any:
    return constant[...] if internals.is_ref(constant) else constant


def _cotangent(value: Value, seed: int) -> Any:
    """Random values, since the sum of a softmax has no gradient. A scalar is taken for a loss."""
    return random_input(value.aval, np.random.default_rng(seed)) if value.shape else 1.0


def _shapes_of(model: Model, inputs: Inputs) -> list[jax.ShapeDtypeStruct]:
    return [*(weight.like for weight in model.weights.items), *inputs.shapes]


def _with_mesh_type(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """An explicit mesh is part of an array's type, which a model may read."""
    mesh, like = jax.sharding.get_abstract_mesh(), traced_type(like)
    if like.sharding or not mesh.explicit_axes:
        return like
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=whole)


class _TraceFacts(NamedTuple):
    output_count: int
    calls: list[JitCall]
    donations: dict[int, int]
    output_skeleton: Skeleton


def _trace(model: Model, inputs: Inputs) -> tuple[internals.Program, _TraceFacts]:
    count, seen = len(model.weights.items), list[_TraceFacts]()

    def forward(*arrays: Any) -> list[Any]:
        arguments = inputs.arguments(arrays[count:])
        with ExitStack() as marks:  # One model may hold modules of several frameworks.
            others = sorted({"keras", "haiku"} & imported_base_classes().keys())
            for framework in (linen_model, module_paths, *map(adapter, others)):
                marks.enter_context(framework.marking_calls(model.on_root))
            output, state = model.apply(arrays[:count], *arguments)
        skeleton, outputs = split_arrays(output)
        # An NNX cache that is passed in is updated in place, and not returned.
        updated = changed_arrays([*arrays, *outputs], nnx_objects_in(arguments))
        results, calls = [*outputs, *state, *updated], jit_calls()
        seen.append(_TraceFacts(len(outputs), calls, donations(calls, arrays, results), skeleton))
        return results

    shapes = list(map(_with_mesh_type, _shapes_of(model, inputs)))
    program = module_paths.with_brief_tags_if_needed(lambda: internals.trace(forward, *shapes))
    if any(internals.is_traced(constant) for constant in program.constants):
        raise jax.errors.UnexpectedTracerError(
            "The model holds a leaked tracer from an earlier trace."
        )
    return program, seen[0]
