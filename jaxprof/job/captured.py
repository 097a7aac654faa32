"""What is kept of a call, to find its program's layers when the job has ended."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax

from jaxprof.job.jax_hooks import Lowering
from jaxprof.job.jit_callers import JitCall
from jaxprof.sources.trees import Skeleton, describe, split_arrays


@dataclass(frozen=True)
class Arguments:
    """A call's, with only the shapes of its arrays."""

    make_jitted: Callable[[], Any]
    skeleton: Skeleton
    shapes: list[Any]
    has_64_bits: bool
    hides_parameters: bool  # Keras passes them in plain lists, beside the optimizer's state.

    @classmethod
    def of(cls, call: JitCall) -> Self:
        skeleton, arrays = split_arrays((tuple(call.args), dict(call.kwargs)))
        described = {id(array): describe(array) for array in arrays}  # Tied weights stay tied.
        shapes = [described[id(array)] for array in arrays]
        is_keras = str(getattr(call.function, "__module__", "")).startswith("keras.")
        return cls(call.make_jitted, skeleton, shapes, jax.enable_x64.value, is_keras)


@dataclass(frozen=True)
class CapturedProgram:
    function: str
    arguments: Arguments
    lowering: Lowering
