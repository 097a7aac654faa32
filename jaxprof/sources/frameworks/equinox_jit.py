"""Keeps the settings of `equinox.filter_jit`, whose wrapper is taken off a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, Self

from jaxprof.graph.jit_calls import JitCall, jit_calls, options_of
from jaxprof.sources.frameworks.detection import is_equinox_wrapper
from jaxprof.sources.pytrees import split_arrays


def is_filter_jit(target: object) -> bool:
    return is_equinox_wrapper(type(target)) and type(target).__name__ == "_JitWrapper"


@dataclass(frozen=True)
class FilterJit:
    donates_first: bool
    donates_rest: bool
    options: Mapping[str, Any]

    @classmethod
    def of(cls, wrapper: Any) -> Self:
        return cls(wrapper.donate_first, wrapper.donate_rest, options_of(wrapper._cached))

    def wrap(self, function: Callable[..., Any], own_args: int = 0) -> Callable[..., Any]:
        """Makes each call of the function count as a jit call with these settings.

        The first `own_args` arguments belong to the wrapped object, and not to the caller.
        """

        @wraps(function)
        def noting_call(*args: Any, **kwargs: Any) -> Any:
            calls = jit_calls()
            earlier, result = len(calls), function(*args, **kwargs)
            first = args[own_args : own_args + 1] if self.donates_first else ()
            rest = (args[:own_args], args[own_args + 1 :], kwargs) if self.donates_rest else ()
            donated, results = split_arrays((first, rest))[1], split_arrays(result)[1]
            # This call replaces the jit calls inside it, whose settings do not count.
            calls[earlier:] = [JitCall(donated, results, self.options, wrapper="filter_jit")]
            return result

        return noting_call
