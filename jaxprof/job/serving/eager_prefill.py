"""A prefill outside any jit, as in Transformers' `generate`: a run of eager operations.

Operations are known by their compiles, so a prefill compiled before `record` began is not found.
One that the script spreads over several lines is timed from the line of its first matmul.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from jaxprof.graph.jit_calls import JAX_FOLDER
from jaxprof.job.serving.model_use import Shape, flops_by_operand
from jaxprof.job.timing.products import Product

_CONTROL_FLOW = str(Path(JAX_FOLDER, "lax", "control_flow"))
# Finding an operation's line takes some microseconds, which a job that never decodes is spared.
_OPERATIONS_TO_FOLLOW = 20_000
_MOST_SHAPES = 1000


@dataclass
class _Run:
    """Eager operations in a row, all under one call in the user's code."""

    call: tuple[int, int] | None
    start_s: float
    has_product: bool = False


class EagerPrefill:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self.products: dict[Shape, int] = {}  # as `flops_by_operand` has them
        self.operations_left = 0
        self._is_users, self._users_files = is_users, dict[str, bool]()
        self._product_shapes: set[Shape] = set()
        self._run = _Run(None, 0.0)
        self._first_product_s: float | None = None  # when that product's run began
        self._ended_s = 0.0
        self._last_result: Callable[[], Any] = lambda: None
        self._compiled_s = 0.0  # when the last compile before `_ended_s` ended

    def note_products(self, products: Sequence[Product], results: Sequence[Any]) -> None:
        """An eager operation is being compiled. Its later calls are known by their results."""
        if products and len(self.products) < _MOST_SHAPES:
            if not self.products:
                self.operations_left = _OPERATIONS_TO_FOLLOW
            for shape, flops in flops_by_operand(products).items():
                self.products[shape] = max(self.products.get(shape, 0), flops)
            self._product_shapes.update(getattr(each.aval, "shape", ()) for each in results)

    def on_operation(self, result: Any, frame: FrameType, now_s: float, compiled_s: float) -> None:
        self.operations_left -= 1
        call, is_of_a_loop = self._users_call(frame)
        if is_of_a_loop or result is None:  # A loop converts its carry after it has been traced.
            return
        if call != self._run.call:
            self._run = _Run(call, now_s)
        if result.shape in self._product_shapes:
            self._run.has_product = True
            self._first_product_s = self._first_product_s or self._run.start_s
        self._ended_s, self._compiled_s, self._last_result = now_s, compiled_s, weakref.ref(result)

    def on_sample(self, now_s: float, is_running: Callable[[Any], bool]) -> None:
        """The device may go on long after Python has dispatched the last operation."""
        if is_running(self._last_result()):
            self._ended_s = now_s

    def take(self, frame: FrameType, is_first: bool) -> tuple[float, bool] | None:
        """For the loop that is being called in `frame`: its prefill's time, and if that compiled.

        The first request cannot be told from the model's set-up, unless one call makes all of it.
        """
        start_s = None if is_first else self._first_product_s
        if self._run.has_product and self._run.call == self._users_call(frame)[0]:
            start_s = self._run.start_s
        self._run, self._first_product_s, self._last_result = _Run(None, 0.0), None, lambda: None
        self.operations_left = _OPERATIONS_TO_FOLLOW
        return None if start_s is None else (self._ended_s - start_s, self._compiled_s > start_s)

    def _users_call(self, top: FrameType) -> tuple[tuple[int, int] | None, bool]:
        frame: FrameType | None = top
        is_of_a_loop = False
        while frame:
            file = frame.f_code.co_filename
            if (is_users := self._users_files.get(file)) is None:
                is_users = self._users_files[file] = self._is_users(file)
            if is_users:
                return (id(frame.f_code), frame.f_lasti), is_of_a_loop
            is_of_a_loop = is_of_a_loop or file.startswith(_CONTROL_FLOW)
            frame = frame.f_back
        return None, is_of_a_loop
