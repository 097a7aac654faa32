"""Tries a search's values on a real model: it traces, compiles and times only the whole."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxprof.backends.protocol import Backend, CaseSpec, Progress
from jaxprof.backends.registry import RUNTIMES
from jaxprof.errors import OutOfMemory, RequestError, RunError, first_line, is_out_of_memory
from jaxprof.free_memory import free_bytes, release_memory
from jaxprof.largest.goal import BATCH, SIZE
from jaxprof.largest.scales import Scale, scale_of
from jaxprof.largest.search import Limit, Reading, Search
from jaxprof.reports import units
from jaxprof.results.largest import Ending, Largest, TriedValue
from jaxprof.results.sampling import FEWEST_ROUNDS, SLOW_BUDGET_S, USUAL_ROUNDS
from jaxprof.results.timing import Timing
from jaxprof.sources.models_of_run import Models
from jaxprof.sources.script_step import JobsCall

if TYPE_CHECKING:
    from jaxprof.sources.tracing.tracer import TracedModel

# For a model with no value of its own: small ones first, then what heads and groups divide.
_FIRST_VALUES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 60, 64, 96, 128, 224, 256, 384, 512, 768, 1024)
# A model whose layers multiply with the value takes minutes to compile at this many.
_MOST_LAYERS = 5000
# The part of the free memory that the arrays of a factory may take.
_FACTORY_SHARE = 0.5
# A time this many times the budget needs one burst. One within the second ratio needs many.
_HOPELESS, _CLOSE = 4, 1.3
_CLOSE_MS, _CLOSE_SAMPLES = 1000, 300


def search_here(
    spec: CaseSpec, goal: Largest, progress: Progress, on_news: Callable[[Largest], None]
) -> None:
    """`on_news` is given all that is known after each value, and last the finished search."""
    model = replace(spec.model, records_files=False)
    with (
        closing(Models(model, [spec.variant])) as models,
        RUNTIMES[spec.runtime].start([spec], models) as backend,
    ):
        backend.connect(spec)
        progress("Tracing", 0.0)
        scale = scale_of(goal.name, spec, models)
        on_news(_Prober(spec, goal, scale, models, backend, progress, on_news).search())
    release_memory()


class _Prober:
    def __init__(
        self,
        spec: CaseSpec,
        goal: Largest,
        scale: Scale,
        models: Models,
        backend: Backend,
        progress: Progress,
        on_news: Callable[[Largest], None],
    ) -> None:
        self._spec, self._goal, self._scale = spec, goal, scale
        self._models, self._backend = models, backend
        self._progress, self._on_news = progress, on_news
        self._tried: dict[int, TriedValue] = {}
        self._rejections: dict[int, RequestError] = {}
        self._checked: tuple[int, CaseSpec] | None = None  # the value that is traced now
        self._ceilings: dict[int, str] = {}  # why a value's `safe_up_to` is what it is
        self._first_layers: int | None = None
        self._first_work: tuple[int, int] | None = None  # a batch, and the size of its products

    def search(self) -> Largest:
        start = self._start()
        search = Search(self, start)
        ending, reason = search.run(), None
        if self._rejections and search.valid.is_fixed():
            raise self._nothing_to_search(start)
        if ending is Ending.MODEL_LIMIT:
            above = min(number for number in self._rejections if number > (search.low or 0))
            reason = self._rejections[above].cause.splitlines()[-1].strip()
        elif ending is Ending.SEARCH_LIMIT:
            reason = self._ceilings.get(search.low or 0, "the search goes no higher")
        return replace(self._so_far(), ending=ending, reason=reason)

    def accepts(self, value: int) -> bool:
        try:
            self._check(value)
        except OutOfMemory:
            return True
        except RequestError as error:
            # A copy, since the traceback would keep the model's arrays.
            self._rejections[value] = RequestError(error.cause, error.fix)
            return False
        return True

    def read(self, value: int) -> Reading:
        goal, shown = self._goal, self._scale.value(value)
        try:
            memory, timing = self._figures(value)
        except OutOfMemory as error:
            reading = Reading(is_out_of_memory=True)
            tried = TriedValue(shown, fits=False, out_of_memory=error.shortage)
        else:
            loads = {}
            if goal.max_memory and memory is not None:
                loads[Limit.MEMORY] = memory / goal.max_memory
            if goal.budget_ms and timing.median_ms is not None:
                loads[Limit.TIME] = timing.median_ms / goal.budget_ms
            reading = Reading(
                loads,
                array_bytes=self._array_bytes(value),
                # For another axis, tracing alone may make large tables.
                is_overshoot_free=goal.name == BATCH and not timing.bursts,
                safe_up_to=self._safe_up_to(value),
            )
            tried = TriedValue(shown, reading.fits, memory, timing.median_ms, timing.error_ms)
        self._tried[value] = tried
        self._on_news(self._so_far())
        return reading

    def _start(self) -> int:
        if start := self._scale.start:
            with suppress(OutOfMemory):
                self._check(start)
            return start
        if start := next(filter(self.accepts, _FIRST_VALUES), None):
            return start
        error, name = self._rejections[_FIRST_VALUES[-1]], self._goal.name
        flag = "--size N" if name == SIZE else f"--arg {name}=N"
        raise RequestError(error.cause, f"{error.fix} To start from a valid {name}, give {flag}.")

    def _nothing_to_search(self, only: int) -> RequestError:
        name, error = self._goal.name, next(iter(self._rejections.values()))
        fix = f"Make it read the {name} from its input's shape, or search on an argument."
        if name not in (BATCH, SIZE):
            fix = f"Write a factory that derives its other sizes, inputs and weights from {name}."
        return RequestError(
            f"The model takes only a {name} of {self._scale.value(only)}, so there is nothing to "
            f"search.\n{error.cause}",
            error.fix if isinstance(self._spec.model.target, JobsCall) else fix,
        )

    def _check(self, value: int) -> CaseSpec:
        """Raises RequestError if the model rejects the value, and OutOfMemory."""
        if self._checked and self._checked[0] == value:
            return self._checked[1]
        spec = replace(self._spec, variant=self._scale.variant(self._spec.variant, value))
        self._checked = None
        self._report(value, "Tracing")
        try:
            self._models.trace_only(spec.variant)
        except (MemoryError, RequestError) as error:
            cause = error.__cause__ or error
            if is_out_of_memory(cause):
                raise OutOfMemory(f"building the model failed: {first_line(cause)}") from None
            raise
        if self._goal.name == BATCH and not spec.model.tflite_file:
            self._check_work_follows(value, spec)
        spec = self._backend.check(spec, lambda stage, _: self._report(value, stage))
        self._checked = value, spec
        return spec

    def _check_work_follows(self, value: int, spec: CaseSpec) -> None:
        """A step may take a whole data set, which grows with axis 0 while its batch does not."""
        from jaxprof.sources.tracing.batch_search import does_not_follow_the_batch, size_of_products

        traced = self._models.traced(spec.variant)
        size = size_of_products(traced)
        self._first_work = self._first_work or (value, size)
        if size and size == self._first_work[1] and value != self._first_work[0]:
            raise does_not_follow_the_batch(traced.name)

    def _figures(self, value: int) -> tuple[int | None, Timing]:
        """A value that needs too much memory is not run, if compiling shows that."""
        spec, goal = self._check(value), self._goal
        if goal.max_memory:
            self._report(value, "Compiling")
            memory = self._backend.compiled_memory(spec)
            if memory is not None and (goal.budget_ms is None or memory > goal.max_memory):
                return memory, Timing()
        self._report(value, "Timing")
        whole = self._backend.measure_whole(spec, self._is_timed_enough)
        if goal.max_memory and whole.memory_bytes is None:
            cause = f"--max-memory needs the model's memory, which {spec.where} does not report."
            raise RunError(cause, "Search with --budget alone.")
        return whole.memory_bytes, whole.timing

    def _is_timed_enough(self, timing: Timing) -> bool:
        if not self._goal.budget_ms:
            return True
        ratio, bursts = (timing.median_ms or 0) / self._goal.budget_ms, len(timing.bursts)
        spent_ms = (timing.mean_ms or 0) * (timing.samples or 0)
        if ratio > _HOPELESS or (bursts >= FEWEST_ROUNDS and spent_ms > 1000 * SLOW_BUDGET_S):
            return True
        if not 1 / _CLOSE < ratio < _CLOSE:
            return bursts >= FEWEST_ROUNDS
        is_long = spent_ms >= _CLOSE_MS or (timing.samples or 0) >= _CLOSE_SAMPLES
        return bursts >= USUAL_ROUNDS and is_long

    def _traced(self) -> "TracedModel | None":
        """The model at the value in hand. A .tflite file has no trace."""
        return next(iter(self._models.all_traced().values()), None)

    def _array_bytes(self, value: int) -> int:
        if not (traced := self._traced()):  # A file's input has at least a byte for each.
            return value
        outputs = (x.nbytes for layer in traced.graph.layers for x in layer.piece.outputs)
        return sum(x.nbytes for x in traced.graph.whole.inputs) + max(outputs, default=0)

    def _safe_up_to(self, value: int) -> float:
        """Some costs come before any figure does: those of building, tracing and compiling."""
        if not (traced := self._traced()):
            return math.inf
        ceilings, layers = {}, len(traced.graph.layers)
        self._first_layers = self._first_layers or layers
        if layers > self._first_layers:
            reason = f"it has {layers:,} layers, and more would take too long to compile"
            ceilings[reason] = value * _MOST_LAYERS / layers
        if self._goal.name not in (BATCH, SIZE) and (free := free_bytes()):
            made = sum(getattr(array, "nbytes", 0) for array in traced.inputs.originals.values())
            if traced.model.weights.origin != "random":  # Random weights are made only for a run.
                made += sum(x.nbytes for x in traced.graph.whole.inputs if x.weights)
            reason = (
                f"building it takes {units.byte_count(made)} of this machine's memory, and a "
                "larger one may not fit. Name the model's class instead of a factory, so that "
                "nothing is allocated"
            )
            # Weights may grow with the value's square.
            ceilings[reason] = value * math.sqrt(_FACTORY_SHARE * free / max(made, 1))
        if not ceilings:
            return math.inf
        self._ceilings[value] = min(ceilings, key=ceilings.__getitem__)
        # Creeping up on a ceiling would only add slow trials.
        return ceiling if (ceiling := min(ceilings.values())) > 1.2 * value else value

    def _so_far(self) -> Largest:
        return replace(
            self._goal,
            tried=[self._tried[number] for number in sorted(self._tried)],
            rejected=list(map(self._scale.value, sorted(self._rejections))),
        )

    def _report(self, value: int, stage: str) -> None:
        # How many values it takes is not known, and is seldom over a dozen.
        done = min(len(self._tried) / 12, 0.9)
        self._progress(f"Trying {self._goal.name} {self._scale.value(value)}: {stage}", done)
