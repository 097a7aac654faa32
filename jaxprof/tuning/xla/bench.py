"""Applies a change to a model as the user would, and times it against the original on XLA."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jaxprof.backends.branch_counts import count_branches
from jaxprof.backends.protocol import CaseSpec, CutShort, Progress
from jaxprof.backends.xla.backend import XlaBackend
from jaxprof.backends.xla.compiling.compiler import CompileJob, Executable, compile_one, piece_of
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.memory.memory_check import check_memory
from jaxprof.backends.xla.memory.peak_memory import COMPILE_ERRORS, compile_without_running
from jaxprof.backends.xla.numerics import uses_tf32
from jaxprof.backends.xla.patterns import with_patterns
from jaxprof.backends.xla.profiling.in_model import layer_parts
from jaxprof.backends.xla.profiling.profiled_model import ProfiledModel
from jaxprof.backends.xla.profiling.recorder import ProfilerError
from jaxprof.backends.xla.timing.feed import Feed, place
from jaxprof.backends.xla.timing.stopwatch import Stopwatch, keep_freed_memory
from jaxprof.errors import JaxprofError, OutOfMemory, first_line, is_out_of_memory
from jaxprof.free_memory import release_memory
from jaxprof.graph.counting import CountingModel
from jaxprof.graph.memory import whole_bytes
from jaxprof.graph.ops import Value
from jaxprof.graph.scoped import ScopedModel
from jaxprof.results.profile import Case
from jaxprof.results.sampling import Sampling
from jaxprof.results.tuning import load_module
from jaxprof.runner.new_run import ModelFacts, model_facts, with_this_machine
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.models_of_run import Models
from jaxprof.sources.tracing.call_arguments import donate_arguments
from jaxprof.sources.tracing.carried_state import arrays_of
from jaxprof.sources.tracing.static_case import static_case
from jaxprof.sources.tracing.tracer import TracedModel
from jaxprof.tuning.bench import TURN_S, Effort, Rejected, Trial, Unavailable, in_alternation
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.comparability import Comparability
from jaxprof.tuning.xla.applying_rules import apply_rules
from jaxprof.tuning.xla.outline import (
    DONATE,
    DTYPE,
    PRECISION,
    PREPARE,
    Race,
    RaceResult,
    XlaOutline,
    needs_new_jit,
)
from jaxprof.tuning.xla.outline_builder import RuleTargets, build_outline
from jaxprof.tuning.xla.patching import patch_functions
from jaxprof.tuning.xla.racing import run_race
from jaxprof.tuning.xla.reference import Arrays, Reference, Runnable, measure_reference

_MOST_CALLS_IN_A_TURN = 200
_TRACED_CALLS = 3
_PAIRS_BESIDE_A_RIVAL = 4  # with the original, since the pairs with the rival decide
# A call that is longer than this is timed only once in a turn.
_LONG_CALL_MS = 10_000 * TURN_S
# A model that does not fit is checked at the first batch that does. A batch norm needs two.
_SMALL_BATCHES = (2, 1)


@dataclass(frozen=True)
class _LoadedModel:
    """A compiled model with its arrays."""

    traced: TracedModel
    job: CompileJob
    program: Executable
    given: dict[Value, Any]

    def feed(self) -> Feed:
        return Feed([self.given[value] for value in self.job.piece.inputs], self.job.piece)

    def runnable(self) -> Runnable:
        def run(arrays: Arrays) -> list[Any]:
            feed = Feed([arrays[value] for value in self.job.piece.inputs], self.job.piece)
            return feed.first_outputs(self.program.run)

        return Runnable(self.traced, self.given, run)


@dataclass(frozen=True)
class _Original:
    """What candidates are checked against. It has a smaller batch if the user's does not fit."""

    traced: TracedModel  # before the model was put on a device
    loaded: _LoadedModel
    reference: Reference


class XlaBench:
    def __init__(self, spec: CaseSpec, sampling: Sampling, progress: Progress) -> None:
        self._sampling, self._progress = sampling, progress
        with closing(Models(spec.model, [spec.variant])) as models:
            self._backend = XlaBackend([spec], models)
            progress("Tracing", 0.0)
            self._spec, self._facts = self._backend.check(spec, progress), model_facts(models)
            self._traced, self._jax_device = models.traced(spec.variant), models.jax_device
        self._original: _Original | None = None
        self._outline: XlaOutline | None = None
        self._targets = RuleTargets({}, ())
        # The last candidate and its rival, either of which may be the next one's rival.
        self._recent: list[tuple[Change, _LoadedModel]] = []

    def close(self) -> None:
        self._original, self._recent = None, []

    def profile(self, change: Change) -> tuple[Case, ModelFacts]:
        self.close()
        with nullcontext() if change is ORIGINAL else _as_rejection():
            traced = self._changed(change, self._traced)
            with jax.set_mesh(None):
                try:
                    case = self._backend.measured(
                        traced, self._spec, self._sampling, self._progress
                    )
                except OutOfMemory as error:
                    case = self._backend.too_large(traced, self._spec)
                    case = replace(case, out_of_memory=error.shortage)
                except CutShort as cut:
                    raise cut.reason from None
                else:
                    case = with_patterns(case, traced) if change is ORIGINAL else case
        settings = dict(self._facts.settings)
        if PRECISION in change.settings:
            settings[PRECISION] = change.settings[PRECISION]
        return with_this_machine(case), replace(self._facts, settings=settings)

    def prepare(self, can_run: bool) -> XlaOutline:
        keep_freed_memory()
        with _as_rejection():
            self._original = (
                self._load_original(self._traced) if can_run else self._load_at_a_small_batch()
            )
            with self._placed(self._traced) as (traced, device):
                if self._original and can_run:
                    program = self._original.loaded.program
                else:
                    program = compile_without_running(traced, device)
        reference = Reference(Comparability("the original does not fit, even with a small batch"))
        checked_batch = None
        if self._original:
            reference = self._original.reference
            checked_batch = None if can_run else self._original.traced.variant.batch
        original = Trial(_bytes_of(program), 0.0, compile_ms=_compile_ms(program))
        self._outline, self._targets = build_outline(
            self._traced, device, original, reference, checked_batch
        )
        return self._outline

    def _load_original(self, unplaced: TracedModel) -> _Original:
        with self._placed(unplaced) as (traced, device):
            loaded = self._load(traced, device)
            dtype = "tf32" if uses_tf32(traced.graph, device) else static_case(traced).dtype
            return _Original(unplaced, loaded, measure_reference(loaded.runnable(), dtype))

    def _load_at_a_small_batch(self) -> _Original | None:
        shares = self._spec.data_parallel or 1
        for batch in (shares * each for each in _SMALL_BATCHES):
            if batch < (self._traced.inputs.batch or 0):
                with suppress(Rejected), _as_rejection():
                    return self._load_original(
                        self._retrace(replace(self._spec.variant, batch=batch))
                    )
        return None

    def assess(self, change: Change) -> Trial:
        with _as_rejection(), self._placed(self._changed(change, self._traced)) as (traced, device):
            _check_options(change, device)
            program = compile_without_running(traced, device)
            return Trial(_bytes_of(program, traced if PREPARE in change.settings else None))

    def race(self, race: Race) -> RaceResult:
        options = {**self._traced.graph.compiler_options, **race.compiler_options}
        site = self._targets.sites[race.layer, race.shape]
        with _as_rejection(), self._placed(self._traced) as (_, device):
            race = replace(race, compiler_options=options)
            weights = sum(x.nbytes for x in self._traced.graph.whole.inputs if x.weights)
            return run_race(site, race, device.without_mesh, weights)

    def trial(self, change: Change, effort: Effort) -> Trial:
        assert self._outline
        calling, original = self._outline.calling, self._original
        if calling.obstacle and needs_new_jit(calling, change):
            raise Unavailable(calling.obstacle)
        if not original:  # There is nothing to time or to check the change against.
            return self.assess(change)
        self._recent = [pair for pair in self._recent if pair[0] == effort.rival]
        release_memory()
        with _as_rejection(), self._placed(self._changed(change, original.traced)) as placed:
            traced, device = placed
            _check_options(change, device)
            changed = self._load(traced, device, original.loaded)
            programs = changed.program.lowered, original.loaded.program.lowered
            if (change.edits or change.settings) and len({x.as_text() for x in programs}) == 1:
                raise Unavailable("it changes nothing in this model")
            counts = _count_branches(changed, device)
            error = original.reference.error_of(changed.runnable())
            if original.traced is self._traced:
                size = _bytes_of(changed.program, traced if PREPARE in change.settings else None)
                trial = Trial(size, error, compile_ms=_compile_ms(changed.program))
                if error is None or math.isinf(error):
                    return trial
                trial = self._add_times(trial, original.loaded, changed, counts, device, effort)
                self._recent.append((change, changed))
                return trial
        return replace(self.assess(change), error=error)

    def _add_times(
        self,
        trial: Trial,
        original: _LoadedModel,
        changed: _LoadedModel,
        counts: Any,
        device: Device,
        effort: Effort,
    ) -> Trial:
        before, after = (partial(self._turn, x.program, x.feed()) for x in (original, changed))
        if effort.rival:
            rival = self._load_rival(effort.rival, original)
            turn = partial(self._turn, rival.program, rival.feed())
            trial = replace(trial, rival_pairs_ms=in_alternation(turn, after, effort))
            effort = replace(effort, pairs=min(effort.pairs, _PAIRS_BESIDE_A_RIVAL), seconds=0)
        trial = replace(trial, pairs_ms=in_alternation(before, after, effort))
        if effort.wants_layers and self._sampling.in_model:
            with suppress(ProfilerError):
                return replace(trial, shares=self._shares(changed, counts, device))
        return trial

    def _load_rival(self, change: Change, original: _LoadedModel) -> _LoadedModel:
        if not self._recent:
            with self._placed(self._changed(change, self._traced)) as (traced, device):
                self._recent.append((change, self._load(traced, device, original)))
        return self._recent[0][1]

    def _retrace(self, variant: Variant) -> TracedModel:
        with closing(Models(self._spec.model, [variant])) as models:
            models.jax_device = self._jax_device
            return models.traced(variant)

    def _changed(self, change: Change, original: TracedModel) -> TracedModel:
        traced, settings = original, change.settings
        if change.edits or settings.keys() & {DTYPE, PRECISION}:
            variant = replace(original.variant, dtype=settings.get(DTYPE, original.variant.dtype))
            with ExitStack() as changes:
                changes.enter_context(patch_functions(change.edits))
                if PRECISION in settings:
                    changes.enter_context(jax.default_matmul_precision(settings[PRECISION]))
                traced = self._retrace(variant)
            if _weight_paths(traced) != _weight_paths(original):
                raise Rejected("it would rename weights, so your checkpoints would not load")
            if len(traced.graph.block.outputs) != len(original.graph.block.outputs):
                raise Rejected("it would change what the model returns, or the state that it keeps")
        if DONATE in settings:
            traced = donate_arguments(traced, settings[DONATE])
        if change.rules:
            traced = self._with_rules(change, traced)
        options = {**traced.graph.compiler_options, **change.compiler_options}
        return replace(traced, graph=replace(traced.graph, compiler_options=options))

    def _with_rules(self, change: Change, traced: TracedModel) -> TracedModel:
        assert self._outline
        module = load_module(self._outline.advice(change).module)
        places = self._targets.fixed_weights if PREPARE in change.settings else ()
        inputs, loaders = arrays_of(traced.graph), traced.loaders()
        loaded = self._original.loaded.given if self._original else {}

        def load(value: Value) -> Any:
            return loaded[value] if value in loaded else loaders[value]()

        with self._placed(self._traced):
            return apply_rules(traced, module, {inputs[at] for at in places}, load)

    @contextmanager
    def _placed(self, traced: TracedModel) -> Iterator[tuple[TracedModel, Device]]:
        placed = self._backend.placed(traced, self._spec, self._progress)
        with jax.set_mesh(None), placed as found, jax.default_device(found[1].jax_device):
            yield found

    def _load(
        self, traced: TracedModel, device: Device, like: _LoadedModel | None = None
    ) -> _LoadedModel:
        """The model shares the arrays of `like`, so that only the change sets the two apart."""
        graph = traced.graph
        job = CompileJob(graph.whole, ScopedModel(graph), graph.compiler_options, is_cached=False)
        program = compile_one(job, device)
        known = {}
        if like:
            pairs = zip(arrays_of(graph), arrays_of(like.traced.graph), strict=False)
            known = {a: like.given[b] for a, b in pairs if b in like.given and a.shape == b.shape}
        shared = sum(x.nbytes for x, array in known.items() if x.aval.dtype == array.dtype)
        check_memory(
            graph, device, {graph.whole: program.memory} if program.memory else {}, False, shared
        )
        given = {
            value: place(known[value] if value in known else load(), value, device)
            for value, load in traced.loaders().items()
        }
        return _LoadedModel(traced, job, program, given)

    def _turn(self, program: Executable, feed: Feed) -> list[float]:
        """A first call finds the other model's arrays in the caches. That slows a short call."""
        stopwatch = Stopwatch(program, self._sampling)
        stopwatch.burst(feed, 1)
        (first_ms,) = stopwatch.bursts[0].samples_ms
        if first_ms < _LONG_CALL_MS:
            stopwatch.burst(feed, min(math.ceil(1000 * TURN_S / first_ms), _MOST_CALLS_IN_A_TURN))
        return stopwatch.bursts[-1].samples_ms

    def _shares(self, model: _LoadedModel, counts: Any, device: Device) -> dict[str, float]:
        graph = model.traced.graph
        profiled = ProfiledModel(
            graph, counts, model.job, model.program, model.feed(), device, self._sampling
        )
        profiled.turn(_TRACED_CALLS, 0)
        found = layer_parts(graph, profiled.calls.kernels(), counts)
        times: dict[str, float] = {}
        labelled = [*((x.label, part) for x, part in found.layers.items()), *found.brackets.items()]
        for label, part in labelled:
            times[label] = times.get(label, 0.0) + (part.time_ms or 0.0)
        return {label: ms / sum(times.values()) for label, ms in times.items() if ms}


open_bench = XlaBench


@contextmanager
def _as_rejection() -> Iterator[None]:
    try:
        yield
    except (JaxprofError, SyntaxError, TypeError, *COMPILE_ERRORS) as error:
        said = error.cause.splitlines()[0] if isinstance(error, JaxprofError) else first_line(error)
        what = "it ran out of memory" if is_out_of_memory(error) else "it failed"
        raise Rejected(f"{what}: {said:.300}".rstrip(".")) from None


def _bytes_of(program: Executable, prepared: TracedModel | None = None) -> int | None:
    """With prepared weights, those that the program no longer reads are still in memory."""
    if not program.memory:
        return None
    if not prepared:
        return program.memory.total
    graph = prepared.graph
    sources = {weight for value in graph.whole.inputs for weight in value.weights}
    size = graph.shardings.device_bytes if graph.shardings else whole_bytes
    return program.memory.total + sum(map(size, sources.difference(graph.whole.inputs)))


def _compile_ms(program: Executable) -> float | None:
    return None if program.from_cache else program.compile_ms


def _check_options(change: Change, device: Device) -> None:
    for name, value in change.compiler_options.items():
        try:
            compile_one(
                CompileJob(piece_of(lambda x: x + 1, ()), options={name: value}, is_local=True),
                device,
            )
        except RuntimeError as error:
            if "INVALID_ARGUMENT" in str(error):
                raise Unavailable(f"the XLA of jax {jax.__version__} lacks it") from None


def _weight_paths(traced: TracedModel) -> list[object]:
    return [(each.collection, each.path) for each in traced.model.weights.items]


def _count_branches(model: _LoadedModel, device: Device) -> Any:
    """How often each branch runs. Counting also stops a while loop that would never end."""
    graph = model.traced.graph
    if not (counting := CountingModel(graph)).branches:
        return {}
    counter = compile_one(CompileJob(counting.piece, counting, graph.compiler_options), device)
    return count_branches(graph, counting, counter.run, model.feed().given)
