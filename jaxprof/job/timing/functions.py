"""The job's jitted functions, and which of them is its step."""

import _thread
import linecache
import math
import re
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxprof.graph import internals, primitives
from jaxprof.graph.train_step import holds_gradient
from jaxprof.job.hooks.user_calls import FunctionIdentity, UserCall
from jaxprof.job.serving.model_use import DecodingLoop, ModelUse, decoding_loop, model_use
from jaxprof.job.serving.variants import Arguments, Variants
from jaxprof.job.timing.loop_pace import pace_of
from jaxprof.job.timing.peak_time import time_at_peak_ms
from jaxprof.job.timing.products import flops_by_dtype, live_equations, products_in
from jaxprof.job.timing.step_times import NearbyCalls, Reservoir, StepTimes

_MOST_FUNCTIONS, _OTHERS = 200, "other jitted functions"
_MOST_USES, _IDENTITIES_KEPT = 16, 4
_TRAINS = re.compile(r"grad\(|\.fit\(|\boptax\b")
# How long a function must have been the step, if it has no gradient or not even a matmul.
_WAIT_FOR_TRAINING_S, _WAIT_FOR_A_MODEL_S = 60.0, 2.0


@dataclass(frozen=True)
class JaxprSummary:
    """The few facts of a function's jaxpr that decide how the function is recorded."""

    has_gradient: bool = False
    has_products: bool = False
    has_while: bool = False
    has_branches: bool = False  # a while loop or a cond, so that its calls may differ in work
    longest_scan: int = 0
    operations: int = 0  # in one call, if each while loop runs once
    pace: float = 0.0  # if it has a while loop: about how many a CPU runs in a second
    flops: dict[str, int] | None = None  # of its products, by dtype
    use: ModelUse | None = None  # None unless it has products and no gradient
    decoding_loop: DecodingLoop | None = None

    @classmethod
    def of(cls, program: internals.Program) -> "JaxprSummary":
        equations = program.equations
        nested = [x for each in equations for x in internals.nested_equations(each)]
        names = {each.primitive.name for each in nested}
        has_gradient = any(map(holds_gradient, equations))
        products = list(products_in(live_equations(program)))
        may_serve = bool(products) and not has_gradient
        return cls(
            has_gradient=has_gradient,
            has_products=not names.isdisjoint(primitives.CONTRACTIONS),
            has_while="while" in names,
            has_branches=not names.isdisjoint(("while", "cond")),
            longest_scan=max(
                (x.params["length"] for x in nested if x.primitive.name == "scan"), default=0
            ),
            operations=_count_operations(equations),
            pace=pace_of(program) if "while" in names else 0.0,
            flops=flops_by_dtype(products),
            use=model_use(program, products) if may_serve else None,
            decoding_loop=decoding_loop(program) if may_serve else None,
        )


def _count_operations(equations: Iterable[internals.Equation]) -> int:
    total = 0
    for equation in equations:
        inner = sum(_count_operations(x.equations) for x in internals.inner_programs(equation))
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += repeats * max(inner, 1)
    return total


@dataclass(eq=False)
class JittedFunction:
    name: str
    steps: StepTimes
    thread: int
    summary: JaxprSummary | None = None  # of its first program
    flops_vary: bool = False  # between its programs
    device_kind: str = ""
    devices: int = 0  # that its results are on, in all processes
    calls: int = 0
    first_called_s: float = math.inf
    sampled_s: float = 0.0  # the time in which the sampler found the function running
    # The device's time in the calls whose start and end were both seen: in all, and for each call.
    waited_s: float = 0.0
    last_call_s: float = 0.0
    untraced: Reservoir = field(default_factory=Reservoir)
    traced: Reservoir = field(default_factory=Reservoir)
    nearby: NearbyCalls = field(default_factory=NearbyCalls)
    # Those for the whole job, if the function may serve. Each table starts those above anew.
    all_untraced: Reservoir = field(default_factory=Reservoir)
    all_traced: Reservoir = field(default_factory=Reservoir)
    variants: "Variants[JittedFunction] | None" = None  # if it may both prefill and decode
    prefill_of: "JittedFunction | None" = None
    has_decoding_loop: bool = False
    # Is told of each call's end, whether that was traced, and jaxprof's own time until the call.
    on_end: "Callable[[JittedFunction, float | None, bool, float], None] | None" = None
    # Is told of each call's time, if that was seen, and whether the call was traced.
    on_timed: "Callable[[JittedFunction, float, bool], None] | None" = None

    @property
    def busy_s(self) -> float:
        return max(self.sampled_s, self.waited_s)

    @property
    def call_s(self) -> float:
        """A rough estimate of one call's time."""
        return self.busy_s / max(self.steps.count, 1)

    @property
    def is_likely_step(self) -> bool:
        return self.calls > 1 or bool(self.summary and self.summary.has_gradient)

    @property
    def rank(self) -> tuple[bool, bool, bool, bool]:
        """The higher this is, the more the function looks like the job's step."""
        summary = self.summary or JaxprSummary()
        is_prefill = self.prefill_of and self.prefill_of.calls > self.calls
        is_repeated = self.calls > 1 and not is_prefill
        return summary.has_gradient, self.has_decoding_loop, is_repeated, summary.has_products

    @property
    def decoding_loop(self) -> DecodingLoop | None:
        return self.summary.decoding_loop if self.summary else None

    def add_call_time(self, seconds: float, is_traced: bool) -> None:
        self.waited_s += seconds
        (self.traced if is_traced else self.untraced).add(seconds)
        self.nearby.add(seconds, is_traced)
        if self.summary and self.summary.use:
            (self.all_traced if is_traced else self.all_untraced).add(seconds)
        if on_timed := self.on_timed:
            on_timed(self, seconds, is_traced)

    def is_prefill_of(self, other: "JittedFunction") -> bool:
        if not (self.summary and other.summary) or self.summary.decoding_loop:
            return False
        loop, own = other.summary.decoding_loop, self.summary.use
        decoding = loop.body if loop else other.summary.use
        return bool(own and decoding and own.is_prefill_of(decoding))

    def time_at_peak_ms(self) -> float | None:
        flops = None if self.flops_vary or not self.summary else self.summary.flops
        return time_at_peak_ms(flops, self.device_kind, self.devices)


@dataclass
class _Origin:
    """How a function was first reached."""

    function: JittedFunction
    callers: Hashable
    seen_at: float
    identities: deque[FunctionIdentity] = field(
        default_factory=lambda: deque(maxlen=_IDENTITIES_KEPT)
    )


class JittedFunctions:
    def __init__(self) -> None:
        self.by_name: dict[str, JittedFunction] = {}
        self.step: JittedFunction | None = None
        self.takes_gradient = False  # in any of its programs
        self._origins: dict[Hashable, list[_Origin]] = {}
        self._names: Counter[str] = Counter()
        self._summaries: weakref.WeakKeyDictionary[Any, JaxprSummary] = weakref.WeakKeyDictionary()

    def of_call(
        self, call: UserCall, callers: Callable[[], Hashable], began_s: float
    ) -> JittedFunction:
        """One piece of code may be jitted for several uses, or anew for one.

        A call is of a known use if it has the same callers, and was jitted since they last came.
        """
        origins = self._origins.get(call.key, [])
        for origin in origins:
            if any(map(call.identity.matches, origin.identities)):
                return origin.function
        if len(self.by_name) >= _MOST_FUNCTIONS and not origins:
            return self.named(_OTHERS, began_s)
        own = callers()
        same_use = (x for x in origins if x.callers == own and call.jitted_at > x.seen_at)
        found = next(same_use, None)
        if found is None and len(origins) >= _MOST_USES:
            found = origins[-1]
        elif found is None:
            found = _Origin(self._new(call.name, began_s), own, time.monotonic())
            self._origins[call.key] = [*origins, found]
        found.identities.append(call.identity)
        return found.function

    def named(self, name: str, began_s: float) -> JittedFunction:
        """The record of a function that is known only by its name."""
        if name not in self._origins:
            self._origins[name] = [_Origin(self._new(name, began_s), None, 0.0)]
        return self._origins[name][0].function

    def _new(self, name: str, began_s: float) -> JittedFunction:
        function = JittedFunction(self.unique(name), StepTimes(began_s), _thread.get_ident())
        self.by_name[function.name] = function
        return function

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def summary_of(self, jaxpr: Any) -> JaxprSummary:
        if jaxpr not in self._summaries:
            self._summaries[jaxpr] = JaxprSummary.of(internals.as_program(jaxpr))
        return self._summaries[jaxpr]

    def note_program(self, function: JittedFunction, jaxpr: Any) -> None:
        summary = self.summary_of(jaxpr)
        function.summary = function.summary or summary
        self.takes_gradient |= summary.has_gradient
        function.flops_vary |= summary.flops != function.summary.flops

    def variant(
        self, function: JittedFunction, jaxpr: Any, arguments: Arguments | None, began_s: float
    ) -> JittedFunction:
        """The record for this program: the function's own, unless that prefills and decodes."""
        summary = self.summary_of(jaxpr)
        if not (summary.use and summary.use.state) or summary.decoding_loop or self.takes_gradient:
            return function
        function.variants = function.variants or Variants(function, summary.use)
        return function.variants.of_program(
            summary.use, arguments, lambda: self._new(function.name, began_s)
        )

    def is_or_will_be_step(self, function: JittedFunction) -> bool:
        """A function whose first call failed has not been counted."""
        step = self.step
        return function.is_likely_step and (
            step is None or step is function or function.rank > step.rank
        )

    def count_call(self, function: JittedFunction, now_s: float, result: Any = None) -> None:
        function.calls += 1
        if function.calls == 1:
            function.first_called_s = now_s
            if devices := list(result.sharding.device_set) if result is not None else []:
                function.device_kind, function.devices = devices[0].device_kind, len(devices)
        step = self.step
        # A new step must be well ahead, or two functions as long would keep changing places.
        if step is None or (
            function is not step and (function.rank, function.busy_s) > (step.rank, 2 * step.busy_s)
        ):
            self.step = function


class StepLimit:
    """Says when --steps has been met. Evaluating, or preparing data, can look like the steps."""

    def __init__(
        self,
        steps: int,
        functions: JittedFunctions,
        now_s: Callable[[], float],
        files: Callable[[], Iterable[str]],
    ) -> None:
        """`files` gives the files of the user's code that is running."""
        self._steps, self._functions, self._now_s, self._files = steps, functions, now_s, files
        self._expects_training: bool | None = None

    def is_met(self, step: JittedFunction) -> bool:
        if step is not self._functions.step or step.calls < self._steps:
            return False
        summary = step.summary or JaxprSummary(has_gradient=True)
        if summary.has_gradient:
            return True
        if self._expects_training is None:
            lines = (line for file in set(self._files()) for line in linecache.getlines(file))
            self._expects_training = any(map(_TRAINS.search, lines))
        waited_s = self._now_s() - step.first_called_s
        if self._expects_training:
            return waited_s > _WAIT_FOR_TRAINING_S
        return summary.has_products or waited_s > _WAIT_FOR_A_MODEL_S
