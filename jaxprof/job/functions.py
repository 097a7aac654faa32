"""The job's jitted functions, and which of them is its step."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from jaxprof.graph import internals, primitives
from jaxprof.graph.train_step import holds_gradient
from jaxprof.job.step_times import Sample, StepTimes

_MOST_FUNCTIONS, _OTHERS = 200, "other jitted functions"


@dataclass(frozen=True)
class Outline:
    """What a function's jaxpr says of it."""

    has_gradient: bool = False
    has_products: bool = False
    has_while: bool = False
    operations: int = 0  # in one call, if each while loop runs once

    @classmethod
    def of(cls, program: internals.Program) -> "Outline":
        equations = program.equations
        names = {x.primitive.name for each in equations for x in internals.nested_equations(each)}
        has_products = not names.isdisjoint(primitives.CONTRACTIONS)
        return cls(
            any(map(holds_gradient, equations)), has_products, "while" in names, _count(equations)
        )


def _count(equations: Iterable[internals.Equation]) -> int:
    return sum(
        max(sum(_count(inner.equations) for inner in internals.inner_programs(each)), 1)
        * (each.params["length"] if each.primitive.name == "scan" else 1)
        for each in equations
    )


@dataclass(eq=False)
class Function:
    name: str
    steps: StepTimes
    thread: int
    outline: Outline | None = None
    calls: int = 0
    first_called_s: float = math.inf
    sampled_s: float = 0.0
    waited_s: float = 0.0  # on the device, in the calls whose start and end were both seen
    untraced: Sample = field(default_factory=Sample)  # of those calls
    traced: Sample = field(default_factory=Sample)

    @property
    def busy_s(self) -> float:
        return max(self.sampled_s, self.waited_s)

    @property
    def call_s(self) -> float:
        """Roughly."""
        return self.busy_s / max(self.steps.count, 1)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """How much it looks like a step."""
        outline = self.outline or Outline()
        return outline.has_gradient, self.calls > 1, outline.has_products


class Functions:
    def __init__(self) -> None:
        self.by_name: dict[str, Function] = {}
        self.step: Function | None = None
        self._by_key: dict[Hashable, Function] = {}
        self._names: Counter[str] = Counter()

    def named(self, key: Hashable, name: str, thread: int, now_s: float) -> Function:
        if key not in self._by_key and len(self._by_key) >= _MOST_FUNCTIONS:
            key = name = _OTHERS
        if key not in self._by_key:
            function = Function(self.unique(name), StepTimes(now_s), thread)
            self._by_key[key] = self.by_name[function.name] = function
        return self._by_key[key]

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def count_call(self, function: Function, now_s: float) -> None:
        function.calls += 1
        if function.calls == 1:
            function.first_called_s = now_s
        step = self.step
        # It must be well ahead, or two that take as long would keep changing places.
        if step is None or (
            function is not step and (function.rank, function.busy_s) > (step.rank, 2 * step.busy_s)
        ):
            self.step = function
