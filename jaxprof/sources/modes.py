"""Finds the mode that a model ran in, from what its dropouts and batch norms were told."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jaxprof.sources.model import parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES

_RATES = ("rate", "p", "dropout_rate", "stddev")
_inference_switches: ContextVar[list[bool]] = ContextVar("inference_switches")


@contextmanager
def noting_modes() -> Iterator[list[bool]]:
    """Gives, for each such layer that is called in the block, whether it was in inference mode."""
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
        uses_the_batch = given.get("test_local_stats") is True  # Haiku's
        _inference_switches.get([]).append(is_inference and not uses_the_batch)


def _has_modes(layer: Any) -> bool:
    kind, settings = type(layer).__name__, vars(layer)
    if "BatchNorm" in kind:  # One that Keras has frozen always uses its running statistics.
        return settings.get("_trainable") is not False
    rates = [settings[name] for name in _RATES if isinstance(settings.get(name), (int, float))]
    if "Attention" in kind:
        return any(rates)
    return ("Dropout" in kind or "Noise" in kind) and (any(rates) or not rates)
