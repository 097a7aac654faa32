"""What is kept of a call, to find its program's layers later."""

import gc
import inspect
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Self

import jax
import numpy as np

from jaxprof.job.jit_callers import Identity, JitCall
from jaxprof.job.lowering import Lowering
from jaxprof.sources.trees import Skeleton, describe, split_arrays

# Keeping less than this alive costs a job nothing that it would notice.
_NOTABLE_BYTES = 2**20
_MOST_OBJECTS = 50_000


@dataclass(frozen=True)
class Arguments:
    """A call's, with only the shapes of its arrays."""

    make_jitted: Callable[[], Any]
    skeleton: Skeleton
    shapes: list[Any]
    identity: Identity
    has_64_bits: bool
    hides_parameters: bool  # Keras passes them in plain lists, beside the optimizer's state.
    is_global: bool  # The function was defined at the top of a module or a class.

    @classmethod
    def of(cls, call: JitCall) -> Self:
        skeleton, arrays = split_arrays((tuple(call.args), dict(call.kwargs)))
        described = {id(array): describe(array) for array in arrays}  # Tied weights stay tied.
        function = call.function
        return cls(
            call.make_jitted,
            skeleton,
            [described[id(array)] for array in arrays],
            call.identity,
            has_64_bits=jax.enable_x64.value,
            hides_parameters=str(getattr(function, "__module__", "")).startswith("keras."),
            is_global=inspect.isfunction(function) and "<locals>" not in function.__qualname__,
        )


@dataclass(frozen=True)
class CapturedProgram:
    function: str
    arguments: Arguments
    lowering: Lowering

    def holds_large_arrays(self) -> bool:
        """Whether keeping it could keep memory that the job frees."""
        return reaches_large_arrays([self.arguments, *self.lowering.constants()])


def reaches_large_arrays(roots: Iterable[Any]) -> bool:
    """Through closures and attributes, but not through modules, which stay alive in any case."""
    queue, seen, size = deque(roots), set[int](), 0
    while queue and len(seen) < _MOST_OBJECTS and size < _NOTABLE_BYTES:
        each = queue.popleft()
        kind = type(each)  # A proxy's `__class__` would run the user's code.
        if id(each) in seen or issubclass(kind, (type, ModuleType, CodeType, FrameType)):
            continue
        seen.add(id(each))
        if issubclass(kind, (np.ndarray, jax.Array, jax.Ref)):
            size += each.size * each.dtype.itemsize
        elif kind is FunctionType:
            queue += [each.__closure__, each.__defaults__, each.__kwdefaults__, each.__dict__]
        else:
            queue += gc.get_referents(each)
    return size >= _NOTABLE_BYTES
