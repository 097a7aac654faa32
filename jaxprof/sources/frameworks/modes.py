"""Training or inference: sets a model's mode by an argument, and finds the mode that it ran in.

The mode that a model ran in shows in what its dropouts and batch norms were told.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.frameworks.detection import framework_of, written_function
from jaxprof.sources.model import Source, parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES

_RATES = ("rate", "p", "dropout_rate", "stddev")
_inference_switches: ContextVar[list[bool]] = ContextVar("inference_switches")


class ModeSwitch(NamedTuple):
    """The argument that sets a model's mode."""

    name: str
    is_training: bool


@contextmanager
def noting_modes() -> Iterator[list[bool]]:
    """Gives, for each dropout or batch norm called in the block, whether it ran inference."""
    switches: list[bool] = []
    token = _inference_switches.set(switches)
    try:
        yield switches
    finally:
        _inference_switches.reset(token)


def note_mode(
    layer: Any, method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """`method` is bound to the layer. An argument of the call overrides the layer's attribute."""
    if not _has_modes(layer):
        return
    given = {**dict(zip(parameters_of(method), args, strict=False)), **kwargs}
    switches = (
        source[name] != when_training
        for source in (given, vars(layer))
        for name, when_training in TRAINING_SWITCHES.items()
        if isinstance(source.get(name), bool)
    )
    if (is_inference := next(switches, None)) is not None:
        uses_the_batch = given.get("test_local_stats") is True  # Haiku's argument
        _inference_switches.get([]).append(is_inference and not uses_the_batch)


def _has_modes(layer: Any) -> bool:
    kind, settings = type(layer).__name__, vars(layer)
    if "BatchNorm" in kind:  # Frozen by Keras, a batch norm always uses its running statistics.
        return settings.get("_trainable") is not False
    rates = [settings[name] for name in _RATES if isinstance(settings.get(name), (int, float))]
    if "Attention" in kind:
        return any(rates)
    return ("Dropout" in kind or "Noise" in kind) and (any(rates) or not rates)


def with_mode_argument(source: Source, call_args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the argument that sets the mode, where --backward or the function needs one.

    Only a built-in network's argument is known to mean what it says, and by custom, Haiku's.
    """
    if source.name in BUILT_INS and source.is_backward and "train" in source.parameters:
        return {"train": True, **call_args}
    own = parameters_of(written_function(source.target))
    name = next((name for name in TRAINING_SWITCHES if name in own), None)
    if not name or any(isinstance(each, bool) for each in source.inputs):
        return call_args
    if source.is_backward or own[name].default is inspect.Parameter.empty:
        return {name: source.is_backward == TRAINING_SWITCHES[name], **call_args}
    return call_args


def switch_of(source: Source, call_args: Mapping[str, Any]) -> ModeSwitch | None:
    """The argument that sets the mode, whether it was given or has its default."""
    defaults = {name: each.default for name, each in source.parameters.items()}
    if framework_of(source.target) == "keras":  # Keras's adapter knows the mode.
        defaults.pop("training", None)
    return _switch_among({**defaults, **_given_arguments(source, call_args)})


def is_training(source: Source, call_args: Mapping[str, Any]) -> bool:
    """Whether the user's arguments ask for training, or else --backward does."""
    switch = _switch_among(_given_arguments(source, call_args))
    return switch.is_training if switch else source.is_backward


def _given_arguments(source: Source, call_args: Mapping[str, Any]) -> dict[str, Any]:
    positional = dict(zip(source.input_names, source.inputs, strict=False))
    return {**source.constructor_args, **positional, **call_args}


def _switch_among(arguments: Mapping[str, Any]) -> ModeSwitch | None:
    for name, when_training in TRAINING_SWITCHES.items():
        if isinstance(arguments.get(name), bool):
            return ModeSwitch(name, is_training=arguments[name] == when_training)
    return None
