"""Keeps the settings of `equinox.filter_jit`, whose wrapper is taken off a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, Self

from jaxprof.graph.jit_calls import JitCall, jit_calls, options_of
from jaxprof.sources.frameworks import is_equinox_wrapper
from jaxprof.sources.trees import split_arrays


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

    def around(self, function: Callable[..., Any], own: int = 0) -> Callable[..., Any]:
        """The function's first `own` arguments are the wrapped object's, and not the caller's."""

        @wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            calls = jit_calls()
            earlier, result = len(calls), function(*args, **kwargs)
            first = args[own : own + 1] if self.donates_first else ()
            rest = (args[:own], args[own + 1 :], kwargs) if self.donates_rest else ()
            donated, results = split_arrays((first, rest))[1], split_arrays(result)[1]
            # It takes the place of those inside it, which do not count.
            calls[earlier:] = [JitCall(donated, results, self.options, wrapper="filter_jit")]
            return result

        return noted
