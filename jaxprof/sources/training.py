"""Puts a model that is told its mode by an argument into training mode, or finds which it is in."""

import inspect
from collections.abc import Mapping
from typing import Any

from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks import framework_of
from jaxprof.sources.model import Source, parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES


def with_training_on(source: Source, call_args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only a built-in network's argument is known to mean what it says."""
    has_switch = source.name in BUILT_INS and "train" in _defaults(source)
    return {"train": True, **call_args} if has_switch else call_args


def switch_of(source: Source, call_args: Mapping[str, Any]) -> tuple[str, bool] | None:
    """The argument that sets the mode, and whether it says training."""
    given = {**_defaults(source), **source.constructor_args, **call_args}
    for name, when_training in TRAINING_SWITCHES.items():
        if isinstance(given.get(name), bool):
            return name, given[name] == when_training
    return None


def _defaults(source: Source) -> dict[str, Any]:
    target, method = source.target, source.method
    if framework_of(target):
        owner = target if inspect.isclass(target) else type(target)
        target = getattr(owner, method, None) if isinstance(method, str) else method
    return {name: parameter.default for name, parameter in parameters_of(target).items()}
