"""Puts a model that is told its mode by an argument into training mode, or finds which it is in."""

import inspect
from collections.abc import Mapping
from typing import Any

from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks import framework_of, written_function
from jaxprof.sources.model import Source, parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES


def with_mode(source: Source, call_args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only a built-in network's argument is known to mean what it says, and by custom, Haiku's."""
    if source.name in BUILT_INS and source.is_backward and "train" in source.parameters:
        return {"train": True, **call_args}
    own = parameters_of(written_function(source.target))
    name = next((name for name in TRAINING_SWITCHES if name in own), None)
    if not name or any(isinstance(each, bool) for each in source.inputs):
        return call_args
    is_needed = source.is_backward or own[name].default is inspect.Parameter.empty
    return (
        {name: source.is_backward == TRAINING_SWITCHES[name], **call_args}
        if is_needed
        else call_args
    )


def switch_of(source: Source, call_args: Mapping[str, Any]) -> tuple[str, bool] | None:
    """The argument that sets the mode, and whether it says training."""
    defaults = {name: each.default for name, each in source.parameters.items()}
    if framework_of(source.target) == "keras":  # Its adapter knows the mode.
        defaults.pop("training", None)
    return _switch_among({**defaults, **_given(source, call_args)})


def is_training(source: Source, call_args: Mapping[str, Any]) -> bool:
    """Whether the user's arguments ask for training, or else --backward does."""
    switch = _switch_among(_given(source, call_args))
    return switch[1] if switch else source.is_backward


def _given(source: Source, call_args: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(source.input_names, source.inputs, strict=False))
    return {**source.constructor_args, **positional, **call_args}


def _switch_among(arguments: Mapping[str, Any]) -> tuple[str, bool] | None:
    for name, when_training in TRAINING_SWITCHES.items():
        if isinstance(arguments.get(name), bool):
            return name, arguments[name] == when_training
    return None
