"""Works out how the user calls a traced model, which the lines to paste must repeat."""

import inspect
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxprof.graph import internals
from jaxprof.graph.ops import Value, nested_ops
from jaxprof.sources.inputs import is_state
from jaxprof.sources.model import is_left_to_jaxprof, parameters_of
from jaxprof.sources.pytrees import nnx_objects_in, split_arrays
from jaxprof.sources.tracing.call_arguments import Argument, call_arguments, takes_module
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.sources.weights.weight_tree import PARAMETERS
from jaxprof.tuning.xla.linen_state import LinenState, linen_state
from jaxprof.tuning.xla.lines_to_paste import (
    HOLDS_PARAMS,
    OWN_NAMES,
    CallingConvention,
    Parameter,
    weight_names,
)

# `filter_jit`'s `donate`, by whether it takes the first argument and whether it takes the rest.
_FILTER_DONATE = {(True, True): "all", (False, True): "all-except-first"}


def convention_of(traced: TracedModel) -> CallingConvention:
    arguments, framework = call_arguments(traced), traced.model.framework
    parameters = list(_parameters(traced, arguments))
    has_nnx = framework == "nnx" or any(each.is_nnx for each in parameters)
    filter_donate = None if has_nnx else _filter_donate(traced, arguments)
    ops = nested_ops((traced.forward_graph or traced.graph).whole.ops)
    calls = (frame.call for op in ops for frame in op.frames if frame.call)
    has_embeddings = has_nnx and any(issubclass(x.module_type, _nnx().Embed) for x in calls)
    if traced.cotangents:
        return CallingConvention(
            framework,
            [Parameter("*arguments", is_nnx=has_nnx)],
            function="train_step",
            is_gradient=True,
            filter_donate="none" if filter_donate else None,
        )

    aliases = traced.graph.whole.input_output_aliases
    donated = [
        each for each in arguments if each.position is not None and aliases.keys() & each.values
    ]
    constants = [each for each in arguments if each.position is None and not each.values]
    calling = CallingConvention(
        framework,
        parameters,
        keywords={each.name: repr(each.tree) for each in constants},
        donated=tuple(each.position or 0 for each in donated),
        filter_donate=filter_donate,
        has_embeddings=has_embeddings,
    )
    if held_params(traced):
        calling = _as_module(traced, replace(calling, framework=HOLDS_PARAMS))
    elif framework == "function" or (takes_module(traced) and callable(traced.source.method)):
        calling = _as_function(traced, calling)
    else:
        calling = _as_module(traced, calling)
    return replace(calling, obstacle=_obstacle(traced, calling, arguments, donated))


def held_params(traced: TracedModel) -> list[Value]:
    """The weights of a model that holds its `params` and also takes others, as in Transformers."""
    model = traced.source.target
    is_holder = traced.model.framework == "function" and hasattr(model, "params")
    if not (is_holder and "params" in parameters_of(model)) or traced.model.weights.items:
        return []
    own = set(map(id, jax.tree.leaves(model.params)))
    return [value for value, array in traced.graph.constants.items() if id(array) in own]


def _as_function(traced: TracedModel, calling: CallingConvention) -> CallingConvention:
    """JAX refuses compiler options on an inner jit, and `nnx.jit` copies every weight."""
    function, graph = traced.source.function, traced.graph
    is_nnx_jit = _is_jitted(traced) and any(each.is_nnx for each in calling.parameters)
    is_unwrapped = bool(graph.compiler_options) or is_nnx_jit
    can_unwrap = _is_jitted(traced) and not graph.shardings  # The jit may state the shardings.
    name = traced.source.variable or _name_of(function)
    return replace(
        calling,
        function=name,
        closes_over_weights=any(value in graph.constants for value in traced.parameters()),
        own_name=getattr(function, "__name__", None),
        is_unwrapped=is_unwrapped and can_unwrap,
        parameters=_avoid_names(calling.parameters, {name}),
    )


def _as_module(traced: TracedModel, calling: CallingConvention) -> CallingConvention:
    source, model, framework = traced.source, traced.model, calling.framework
    keywords, has_state = dict(calling.keywords), False
    method = source.method if isinstance(source.method, str) else _name_of(source.method)
    has_own_state = any(each.collection != PARAMETERS for each in model.weights.items)
    state, updates_state = (
        linen_state(traced),
        len(traced.graph.block.outputs) > traced.output_count,
    )
    if framework == "linen":
        keywords |= _linen_keywords(traced, state)
        if keywords.get("mutable") == "False":
            del keywords["mutable"]
        if isinstance(source.method, str) and method != "__call__":
            method = json.dumps(method)
    elif framework == "nnx":
        # The user's own model may be in a mode that updates state that the trace only read.
        has_state = has_own_state or updates_state
        keywords |= dict.fromkeys(model.rngs, "nnx.Rngs(key)")
    elif framework == "equinox":
        has_state = is_left_to_jaxprof("state", source, traced.inputs) and has_own_state
        keywords |= dict.fromkeys(model.rngs, "key")
        if has_state:
            keywords["state"] = "state"
    elif framework == "haiku":
        has_state = isinstance(source.target, sys.modules["haiku"].TransformedWithState)

    parameters = calling.parameters
    if all(each == Parameter(each.name) for each in parameters):
        parameters = [Parameter("*inputs")]
    taken = set(weight_names(framework, has_state))
    if model.rngs:
        taken.add("key")
    if not takes_module(traced):
        taken.add("model")
    return replace(
        calling,
        parameters=_avoid_names(parameters, taken),
        method=method,
        keywords=keywords,
        is_mapped=_is_mapped(traced),
        has_state=has_state,
        updates_state=updates_state,
        carried=state.carried,
        makes_state=state.is_made_by_first_call,
        rngs=model.rngs,
        takes_rng=framework == "haiku" and "rng" in parameters_of(source.target.apply),
    )


def _linen_keywords(traced: TracedModel, state: LinenState) -> dict[str, str]:
    model, keywords = traced.model, {}
    if state.mutable:
        keywords["mutable"] = "True" if state.mutable is True else json.dumps(state.mutable)
    if model.rngs:
        streams = json.dumps(list(model.rngs))
        keywords["rngs"] = f"dict(zip({streams}, jax.random.split(key, {len(model.rngs)})))"
    return keywords


def _is_mapped(traced: TracedModel) -> bool:
    is_method = isinstance(traced.source.method, str)
    return traced.model.framework == "equinox" and is_method and not traced.is_one_example


def _parameters(traced: TracedModel, arguments: Sequence[Argument]) -> Iterator[Parameter]:
    inputs = traced.graph.block.inputs[len(traced.model.weights.items) :]
    examples = {inputs[at] for at in traced.inputs.examples}
    updates_in_place = (
        len((traced.forward_graph or traced.graph).block.outputs) > traced.output_count
    )
    is_pure = isinstance(traced.source.function, type(jax.jit(abs)))
    for each in arguments:
        if each.position is None and not each.values:
            continue
        objects = nnx_objects_in(each.tree)
        is_model = each.position == 0 and takes_module(traced) and traced.model.framework == "nnx"
        has_modules = is_model or any(isinstance(x, _nnx().Pytree) for x in objects)
        is_nnx = not is_pure and (has_modules or (bool(objects) and updates_in_place))
        yield Parameter(
            each.name,
            keyword=each.name if each.position is None else None,
            is_static=not (each.values or is_nnx or _can_be_traced(traced, arguments, each)),
            is_mapped=not _is_mapped(traced) or not examples.isdisjoint(each.values),
            is_nnx=is_nnx,
            is_equinox_state=is_state(each.tree),
        )


def _can_be_traced(traced: TracedModel, arguments: Sequence[Argument], given: Argument) -> bool:
    """A Python number that is static, such as a learning rate, would compile for each value."""
    leaves = jax.tree.leaves(given.tree)
    if not leaves or any(type(leaf) not in (int, float) for leaf in leaves):
        return not leaves
    inputs = [each for each in arguments if each.position is not None and not each.holds_weights]

    def call(weights: Any, arrays: Any, number: Any) -> Any:
        args, kwargs = traced.inputs.arguments(arrays)
        args = tuple(number if each is given else x for each, x in zip(inputs, args, strict=True))
        return split_arrays(traced.model.apply(weights, args, kwargs))[1]

    weights = [each.like for each in traced.model.weights.items]
    try:
        program = internals.trace(call, weights, traced.inputs.shapes, given.tree)
    except Exception:  # The model needs the number's value, in any of the ways that Python can.
        return False
    # As the bound of a `fori_loop`, a traced number would give another kind of loop.
    measured = [op.equation for op in (traced.forward_graph or traced.graph).whole.ops]
    return _while_loops(program.equations) == _while_loops(measured)


def _while_loops(equations: Sequence[internals.Equation]) -> int:
    nested = (inner for each in equations for inner in internals.nested_equations(each))
    return sum(each.primitive.name == "while" for each in nested)


def _filter_donate(traced: TracedModel, arguments: Sequence[Argument]) -> str | None:
    """The `donate` to give Equinox's `filter_jit`, or None if `jax.jit` can take the call."""
    source = traced.source
    if own := source.filter_jit:
        return _FILTER_DONATE.get((own.donates_first, own.donates_rest), "none")
    if traced.model.framework == "equinox" and not takes_module(traced):
        return "none"
    is_mixed = any(each.values and _python_leaves(each) for each in arguments)
    return "none" if is_mixed and "equinox" in sys.modules and not _is_jitted(traced) else None


def _obstacle(
    traced: TracedModel,
    calling: CallingConvention,
    arguments: Sequence[Argument],
    donated: list[Argument],
) -> str | None:
    """Why a new jit around the call would not be the program that was measured, if it would not."""
    if traced.source.is_inner_jit:
        return "its NNX wrapper holds or converts its arguments; a plain nnx.jit does not"
    is_own_jit = bool(calling.function) and _is_jitted(traced)
    # A constant that is donated is a `jax.Ref`, which any jit updates in place.
    given_away = traced.graph.whole.input_output_aliases.keys() - traced.graph.constants.keys()
    if traced.graph.compiler_options and not calling.is_unwrapped:
        return "the model's own jit has compiler options, so another jit cannot go around it"
    covered = {value for each in donated for value in each.values}
    is_whole = is_own_jit or (bool(calling.function) and covered <= given_away)
    is_kept = is_whole and given_away <= covered
    if calling.filter_donate:
        is_kept = is_own_jit
    if given_away and not is_kept:
        return "a jit inside the model donates arrays, which a jit around it would not"
    plain = [each for each in arguments if not nnx_objects_in(each.tree) and each.values]
    leaves = [leaf for each in plain for leaf in _python_leaves(each)]
    if not calling.filter_donate and not all(isinstance(x, int | float) for x in leaves):
        return "an argument mixes arrays with other objects, so jit cannot take it"
    return None


def _python_leaves(argument: Argument) -> list[Any]:
    return list(split_arrays(argument.tree)[0].static_leaves.values())


def _is_jitted(traced: TracedModel) -> bool:
    return hasattr(traced.source.function, "lower") or traced.source.filter_jit is not None


def _name_of(function: Any) -> str:
    """The module's variable that holds the function: `step = jax.jit(train_step)` is `step`."""
    if inspect.ismethod(function):
        return f"model.{function.__name__}"
    written = inspect.unwrap(function)
    variables = getattr(written, "__globals__", {})
    own = getattr(written, "__name__", "")
    name = next((name for name, value in variables.items() if value is function), own)
    return name if name.isidentifier() else "function"


def _avoid_names(parameters: Sequence[Parameter], taken: set[str]) -> list[Parameter]:
    """Adds an underscore to each name that the lines to paste need for something else."""
    return [
        replace(each, name=f"{each.name}_") if each.name in OWN_NAMES | taken else each
        for each in parameters
    ]


def _nnx() -> Any:
    return sys.modules["flax.nnx"]
