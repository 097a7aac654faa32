"""When --steps has been met. Evaluating, or preparing data, can look like the job's steps."""

import linecache
import re
from collections.abc import Callable, Iterable

from jaxprof.job.functions import Function, Outline

_TRAINS = re.compile(r"grad\(|\.fit\(|\boptax\b")
# How long a function must have been the step, if it has no gradient or not even a matmul.
_WAIT_FOR_TRAINING_S, _WAIT_FOR_A_MODEL_S = 60.0, 2.0


class StepLimit:
    def __init__(self, steps: int, stop: Callable[[], None]) -> None:
        self._steps, self.stop = steps, stop
        self._expects_training: bool | None = None

    def is_met(self, step: Function, now_s: float, files: Callable[[], Iterable[str]]) -> bool:
        """`files` gives those of the user's code that is running."""
        if step.calls < self._steps:
            return False
        outline = step.outline or Outline(has_gradient=True)
        if outline.has_gradient:
            return True
        if self._expects_training is None:
            lines = (line for file in set(files()) for line in linecache.getlines(file))
            self._expects_training = any(map(_TRAINS.search, lines))
        wait_s = _WAIT_FOR_TRAINING_S if self._expects_training else _WAIT_FOR_A_MODEL_S
        is_sure = outline.has_products and not self._expects_training
        return is_sure or now_s - step.first_called_s > wait_s
