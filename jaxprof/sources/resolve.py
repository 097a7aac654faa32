"""Works out what the user gave: a module, a class, a method, a function or a factory."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.graph.shardings import sharding_of
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks.detection import adapter, framework_of
from jaxprof.sources.frameworks.equinox_jit import FilterJit, is_filter_jit
from jaxprof.sources.frameworks.keras_lines import noting_lines
from jaxprof.sources.frameworks.modes import with_mode_argument
from jaxprof.sources.importing import import_target
from jaxprof.sources.model import Source, parameters_of, required_parameters
from jaxprof.sources.model_errors import reporting_model_errors
from jaxprof.sources.pytrees import split_arrays
from jaxprof.sources.weights.weight_args import holds_weights, separate_weights
from jaxprof.sources.weights.weight_tree import PARAMETERS

_TAKE_THEIR_WEIGHTS = ("apply", "init", "stateless_call")


@noting_lines()
def resolve(
    model: Any,
    inputs: Sequence[Any],
    args: Mapping[str, Any],
    call_args: Mapping[str, Any],
    method: str | None,
) -> Source:
    """`inputs` are the caller's, and replace any that a built-in network or a factory has."""
    target = import_target(model) if isinstance(model, str) else model
    name = model if isinstance(model, str) else _name_of(model)
    examples: tuple[Any, ...] = ()
    if isinstance(model, str) and model in BUILT_INS:
        built_in = BUILT_INS[model]
        examples = (jax.ShapeDtypeStruct(built_in.input_shape, built_in.input_dtype),)

    # Keras numbers the names of its layers anew with each instance.
    is_plain_class = inspect.isclass(target) and framework_of(target) in (None, "keras")
    if is_plain_class or _is_factory(target, args):
        with reporting_model_errors(f"Calling {name}"):
            target, args = target(**args), {}
    if isinstance(target, tuple) and target and not framework_of(target):
        target, examples = target[0], target[1:]
    if not (framework_of(target) or callable(target) or method):
        raise RequestError(
            f"{name} gives a {type(target).__name__}, which is not a model.",
            "Name a module, its class, a function of arrays, "
            "or a function that returns one of those or (model, *inputs).",
        )
    if args and not inspect.isclass(target):
        raise RequestError(
            f"--arg is for a constructor or a factory, and {name} is neither.",
            "Use --call-arg for the arguments of the call.",
        )

    source = _source_of(Source(name, target, examples or tuple(inputs), args), call_args, method)
    if examples and inputs:
        return replace(source, inputs=_shard_like_examples(source.inputs, tuple(inputs), name))
    return source


def resolve_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Source:
    """Resolves a call that a job made. The function is no factory, even without arguments."""
    return _source_of(Source(_name_of(function), function, tuple(args)), kwargs, None)


def _source_of(source: Source, call_args: Mapping[str, Any], method: str | None) -> Source:
    if is_filter_jit(source.target):  # The wrapper splits the model, and jaxprof jits anyway.
        wrapper = source.target
        source = replace(source, target=wrapper.__wrapped__, filter_jit=FilterJit.of(wrapper))
    source = _with_given_modules(_with_method(source, method))
    return separate_weights(source, with_mode_argument(source, call_args))


def _shard_like_examples(
    examples: tuple[Any, ...], inputs: tuple[Any, ...], name: str
) -> tuple[Any, ...]:
    """Gives each input the sharding of the example that it replaces, unless any has its own."""
    old, (skeleton, new) = split_arrays(examples)[1], split_arrays(inputs)
    if not any(map(sharding_of, old)) or any(map(sharding_of, new)):
        return inputs
    if [len(x.shape) for x in old] != [len(x.shape) for x in new]:
        raise RequestError(
            f"The inputs of {name} are sharded, and these differ from them in number or in their "
            "axes.",
            "Give one --input like each of its own, or change them in the factory.",
        )

    def shard(array: Any, sharding: Any) -> Any:
        if isinstance(array, jax.ShapeDtypeStruct):
            return array.update(sharding=sharding)
        return jax.device_put(array, sharding) if sharding else array

    with reporting_model_errors(f"Sharding the inputs of {name}"):
        return tuple(skeleton.fill(list(map(shard, new, map(sharding_of, old)))))


def _name_of(model: Any) -> str:
    is_instance = framework_of(model) and not inspect.isclass(model)
    name = None if is_instance else getattr(model, "__name__", None)
    return name if isinstance(name, str) else type(model).__name__


def _is_factory(target: Any, args: Mapping[str, Any]) -> bool:
    """Whether the target is a function that needs no arguments beyond those of --arg."""
    if framework_of(target) or not callable(target):
        return False
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return False
    return not required_parameters(target, args) and all(
        p.kind != p.VAR_POSITIONAL for p in parameters
    )


def _with_method(source: Source, method: str | None) -> Source:
    target, inputs = source.target, source.inputs
    owner = getattr(target, "__self__", None)
    if framework_of(owner) and target.__func__.__name__ not in _TAKE_THEIR_WEIGHTS:
        return replace(source, target=owner, method=target.__func__.__name__)
    if framework_of(target):
        return replace(source, method=method or "__call__")
    if method:
        if not callable(getattr(target, method, None)):
            raise RequestError(
                f"{source.name} has no method '{method}'.",
                f"{did_you_mean(method, dir(target))}Check --method.",
            )
        return replace(source, target=getattr(target, method))
    first = framework_of(inputs[0]) if inputs else None
    if first == "linen" or (first not in (None, "haiku") and not holds_weights(inputs[1:])):
        # As in `loss(model, x)`.
        return replace(source, target=inputs[0], inputs=inputs[1:], method=target)
    return source


def _with_given_modules(source: Source) -> Source:
    """A module that takes another module, as `sampler(network, x)`, becomes a function of both."""
    if not (framework_of(source.target) and any(map(_is_network, source.inputs))):
        return source
    if inspect.isclass(source.target) or framework_of(source.target) == "linen":
        raise RequestError(
            f"An input of {source.name} is a module, whose weights would be taken for data.",
            "Name a function that takes that module and the inputs, and calls the model with them.",
        )
    call = source.call

    def call_with_module(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # A function's parameters name its modules, and so their layers.
    own = parameters_of(getattr(source.target, str(source.method)))
    first = inspect.Parameter(
        "self" if "model" in own else "model", inspect.Parameter.POSITIONAL_ONLY
    )
    call_with_module.__signature__ = inspect.Signature([first, *own.values()])  # type: ignore[attr-defined]
    return replace(
        source, target=call_with_module, inputs=(source.target, *source.inputs), filter_jit=None
    )


def _is_network(value: Any) -> bool:
    """A cache or a batch may be a module too, but cannot be called or has no parameters."""
    framework = framework_of(value)
    if framework not in ("nnx", "equinox") or inspect.isclass(value) or not callable(value):
        return False
    return bool(jax.tree.leaves(adapter(framework).collections_of(value)[PARAMETERS]))
