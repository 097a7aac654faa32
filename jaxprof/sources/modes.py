"""Finds the mode that a model ran in, from what its dropouts and batch norms were told."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jaxprof.sources.model import parameters_of
from jaxprof.sources.notation import TRAINING_SWITCHES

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
    kind = type(layer).__name__
    drops = "Dropout" in kind and _rate_of(layer) != 0
    if not (drops or "BatchNorm" in kind):
        return
    given = {**dict(zip(parameters_of(method), args, strict=False)), **kwargs}
    for source in (given, vars(layer)):
        for name, when_training in TRAINING_SWITCHES.items():
            if isinstance(source.get(name), bool):
                _inference_switches.get([]).append(source[name] != when_training)
                return


def _rate_of(dropout: Any) -> float | None:
    rate = getattr(dropout, "rate", getattr(dropout, "p", None))
    return rate if isinstance(rate, (int, float)) else None
