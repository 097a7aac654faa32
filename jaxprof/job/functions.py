"""The job's jitted functions, and which of them is its step."""

import _thread
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from jaxprof.graph import internals, primitives
from jaxprof.graph.train_step import holds_gradient
from jaxprof.job.jit_callers import Identity, JitCall
from jaxprof.job.step_times import Sample, StepTimes

_MOST_FUNCTIONS, _OTHERS = 200, "other jitted functions"
_MOST_USES, _IDENTITIES_KEPT = 16, 4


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


@dataclass
class _Origin:
    """How a function was first reached."""

    function: Function
    callers: Hashable
    seen_at: float
    identities: deque[Identity] = field(default_factory=lambda: deque(maxlen=_IDENTITIES_KEPT))


class Functions:
    def __init__(self) -> None:
        self.by_name: dict[str, Function] = {}
        self.step: Function | None = None
        self._origins: dict[Hashable, list[_Origin]] = {}
        self._names: Counter[str] = Counter()

    def of_call(self, call: JitCall, callers: Callable[[], Hashable], began_s: float) -> Function:
        """One piece of code may be jitted for several uses, or anew for one.

        It is the same use if it comes from the same callers, and was jitted since they last came.
        """
        origins = self._origins.get(call.key, [])
        for origin in origins:
            if any(map(call.identity.matches, origin.identities)):
                return origin.function
        if len(self.by_name) >= _MOST_FUNCTIONS and not origins:
            return self.named(_OTHERS, began_s)
        own = callers()
        again = [x for x in origins if x.callers == own and call.jitted_at > x.seen_at]
        if not (again := again or origins[_MOST_USES - 1 :]):
            again = [_Origin(self._new(call.name, began_s), own, time.monotonic())]
            self._origins[call.key] = origins + again
        again[0].identities.append(call.identity)
        return again[0].function

    def named(self, name: str, began_s: float) -> Function:
        """For one that is known only by its name."""
        if name not in self._origins:
            self._origins[name] = [_Origin(self._new(name, began_s), None, 0.0)]
        return self._origins[name][0].function

    def _new(self, name: str, began_s: float) -> Function:
        function = Function(self.unique(name), StepTimes(began_s), _thread.get_ident())
        self.by_name[function.name] = function
        return function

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
