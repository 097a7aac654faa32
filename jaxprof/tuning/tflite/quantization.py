"""Each quantisation, with the ranges and the fewest wider layers that keep it within the limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jaxprof.backends.tflite.runtime import has_ranges
from jaxprof.errors import first_few
from jaxprof.results.profile import total
from jaxprof.sources.notation import INPUT_TENSORS, LEAST_ERROR, OUTPUT_TENSORS, PERCENTILE
from jaxprof.tuning.bench import Rejected, Trial, shares_of
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import COMBINING_ENDS, USUAL_STAKE, OutOfTime, Search, Tried, fewest
from jaxprof.tuning.tflite.outline import (
    KEEP_FLOAT,
    KEEP_INT16,
    QUANTIZE,
    RANGES,
    BenchWithData,
    LayerEffects,
    TFLiteOutline,
)

NAME = "quantisation"
# fp16 is no faster on a CPU, and int4 is seldom accurate enough, so those two come last.
_MODES = {
    "int8": "Integer weights and activations have the fastest kernels on most CPUs.",
    "dynamic": "Integer weights, with activations that are scaled as it runs, need no calibration.",
    "fp16": "It halves the file.",
    "int4": "It halves the weights again, which helps large dense layers.",
}
# By how many standard errors a recipe is to be over --min-agreement on the search's examples. One
# that only just passes there fails on the held-out ones half the time. The second is the fallback.
_MARGINS = (1.0, 2.5)
# Converting to and from float costs any layer about this share of the model's time.
_CONVERTING_SHARE = 0.01
# A layer that quantising slows by this share of the model's time stays in float for its speed.
_NOTABLE_LOSS = 0.03


@dataclass(frozen=True)
class _Recipe:
    mode: str
    ranges: str | None
    in_float: tuple[str, ...]
    in_int16: tuple[str, ...]

    @property
    def change(self) -> Change:
        details = [f"{self.ranges} ranges"] if self.ranges else []
        if self.in_float:
            details.append(f"{first_few(self.in_float)} in float")
        if self.in_int16:
            details.append(f"{first_few(self.in_int16)} in 16 bits")
        words = f"{self.mode}, with {', and '.join(details)}" if details else self.mode
        settings = {QUANTIZE: self.mode, RANGES: self.ranges, KEEP_FLOAT: list(self.in_float)}
        return Change(
            words, _MODES[self.mode], settings=settings | {KEEP_INT16: list(self.in_int16)}
        )


def share_at_stake(search: Search[TFLiteOutline]) -> float:
    """A search for agreement is about quantising, which must not be what the time is short for."""
    return USUAL_STAKE if search.limits.min_agreement is None else 1.0


def run(search: Search[TFLiteOutline]) -> None:
    spec, limits = search.outline.spec, search.limits
    if spec.model.tflite_file:
        return search.leave_out("a .tflite file cannot be quantised again")
    if limits.max_error is None and limits.min_agreement is None:
        limit = "--min-agreement, as in 99%, or " if spec.edge.data else ""
        return search.leave_out(f"it changes results, so it needs {limit}--max-error, as in 5%")
    if reason := search.outline.comparability.obstacle_to_lower_precision:
        return search.leave_out(f"its error could not be measured, since {reason}")
    for mode in [spec.quantize] if spec.quantize else _MODES:
        of_mode = _ModeSearch(search, mode)
        try:
            of_mode.run()
        except OutOfTime:
            search.ends_at, ends_at = COMBINING_ENDS, search.ends_at
            try:
                of_mode.attempt_best_so_far()
            finally:
                search.ends_at = ends_at
            raise


class _ModeSearch:
    def __init__(self, search: Search[TFLiteOutline], mode: str) -> None:
        self._search, self._spec = search, search.outline.spec
        edge = self._spec.edge
        self._given = _Recipe(mode, edge.ranges, tuple(edge.keep_float), tuple(edge.keep_int16))
        self._trials: dict[_Recipe, Trial | None] = {}
        self._margins = _MARGINS if search.limits.min_agreement else (0.0,)
        # By layer, the share of the original's time that quantising saves. It may be negative.
        self._savings = shares_of(search.case)

    def run(self) -> None:
        base = self._given
        if not (plain := self._assess(base)):
            return
        effects = LayerEffects(plain.own_errors)
        if self._spec.edge.data:
            timed = self._attempt(base)
            self._note_savings(timed)
            is_enough = self._is_enough(base, self._margins[-1])
            if (is_enough and not self._slowed) or self._is_outrun(timed, self._slowed):
                return
            if not is_enough:
                base = self._with_best_ranges(base)
            try:
                asked = base.change, self._search.limits.min_agreement is not None
                words = f"each layer alone in {base.mode}"
                effects = self._search.ask(words, BenchWithData.layer_effects, asked)
            except Rejected as failure:
                return self._search.leave_out(f"layers in float for {base.mode}: {failure}")
        slowed = [name for name in self._slowed if name in effects.by_layer]
        ranked, count = list(dict.fromkeys([*slowed, *self._rank(effects.by_layer)])), len(slowed)
        if slowed and count == len(ranked):  # That would be the float model.
            return
        for margin in self._margins:
            count = self._fewest(base, ranked, effects, margin, count)
            recipe = self._widened(base, ranked[:count], effects)
            timed = self._attempt(recipe)
            if (
                count
                and base.mode == "int8"
                and self._spec.edge.data
                and margin == self._margins[0]
            ):
                self._try_int16(self._widened(base, ranked[:count], effects, in_int16=True))
            if not self._is_enough(recipe, margin) or self._is_outrun(timed):
                return

    def attempt_best_so_far(self) -> None:
        """A recipe that passed is worth a conversion, though a leaner one might pass too."""
        for margin in (self._margins[0], 0.0):
            passing = [
                x for x, trial in self._trials.items() if trial and self._meets(trial, margin)
            ]
            if passing:
                self._attempt(min(passing, key=lambda x: (bool(x.in_int16), len(x.in_float))))
                return

    def _note_savings(self, tried: Tried | None) -> None:
        if tried and tried.trial and tried.trial.shares and (speedup := tried.candidate.speedup):
            after = tried.trial.shares
            self._savings = {x: y - after.get(x, 0) / speedup for x, y in self._savings.items()}

    @property
    def _slowed(self) -> list[str]:
        """A first convolution, with its three channels, is often faster in float."""
        layers = (row.layer for row in self._search.case.rows if row.is_layer)
        return [name for name in layers if self._savings.get(name, 0) < -_NOTABLE_LOSS]

    def _assess(self, recipe: _Recipe) -> Trial | None:
        if recipe not in self._trials:
            self._trials[recipe] = self._search.assess(recipe.change)
        return self._trials[recipe]

    def _attempt(self, recipe: _Recipe) -> Tried | None:
        """None for the original itself."""
        is_original = recipe == self._given and recipe.mode == self._spec.quantize
        return None if is_original else self._search.attempt(recipe.change)

    def _is_outrun(self, tried: Tried | None, slowed: Sequence[str] = ()) -> bool:
        """Whether a recipe within the limits is faster, even if the `slowed` layers were in float.

        Any other layer in float only adds time.
        """
        if not tried or not tried.trial:
            return bool(tried)
        search = self._search
        passing = [x for x in search.tried if x.trial and not x.miss and x is not tried]
        speeds = [
            x.candidate.speedup or 0
            for x in passing
            if x.trial and x.candidate.experiment == NAME and self._meets(x.trial, _MARGINS[0])
        ]
        if not search.miss_of(search.outline.original):
            speeds.append(1.0)
        least_time = 1 / (tried.candidate.high or math.inf) + sum(
            map(self._savings.__getitem__, slowed)
        )
        return least_time * max(speeds, default=0) > 1

    def _is_enough(self, recipe: _Recipe, margin: float) -> bool:
        trial = self._assess(recipe)
        return bool(trial and self._meets(trial, margin))

    def _meets(self, trial: Trial, margin: float) -> bool:
        limit, quality = self._search.limits.min_agreement, trial.quality
        if not self._search.is_accurate(trial):
            return False
        if not (limit and quality and quality.agreement):
            return True
        wanted = limit + margin * math.sqrt(limit * (1 - limit) / quality.examples)
        return quality.agreement.value >= min(wanted, 1)

    def _loss(self, recipe: _Recipe) -> tuple[float, float]:
        """What recipes are compared by: the examples that disagree, if that is limited."""
        trial = self._assess(recipe)
        if not trial or trial.error is None:
            return math.inf, math.inf
        agreement = trial.quality.agreement if trial.quality else None
        is_limited = self._search.limits.min_agreement
        return 1 - agreement.value if agreement and is_limited else 0, trial.error

    def _with_best_ranges(self, base: _Recipe) -> _Recipe:
        if base.ranges:
            return base
        methods = [name for name in (PERCENTILE, LEAST_ERROR) if has_ranges(base.mode, name)]
        others = [replace(base, ranges=name) for name in methods]
        best = min([base, *others], key=self._loss)
        for recipe in others:
            if trial := self._assess(recipe):
                self._search.list_if_rejected(recipe.change, trial)
        return best

    def _rank(self, effects: Mapping[str, float]) -> list[str]:
        """The layers by the error that each removes. With data, for the time that it then takes."""
        case, costs = self._search.case, dict.fromkeys(effects, 1.0)
        if self._spec.edge.data:
            costs = {
                name: _CONVERTING_SHARE + max(self._savings.get(name, 0), 0) for name in effects
            }
            weights = total(row.params or 0 for row in case.rows)
            if self._search.limits.max_memory is not None and weights:
                for row in (row for row in case.rows if row.layer in costs):
                    costs[row.layer] += (row.params or 0) / weights
        return sorted(filter(effects.get, effects), key=lambda x: -(effects[x] ** 2) / costs[x])

    def _widened(
        self, base: _Recipe, layers: Sequence[str], effects: LayerEffects, in_int16: bool = False
    ) -> _Recipe:
        """An int8 input or output would round what a wider layer beside it takes or gives."""
        order = [row.layer for row in self._search.case.rows]
        wider = tuple(sorted(layers, key=order.index))
        beside = {INPUT_TENSORS: effects.first, OUTPUT_TENSORS: effects.last}
        ends = [end for end, own in beside.items() if base.mode == "int8" and set(own) & set(wider)]
        in_float = tuple(dict.fromkeys([*base.in_float, *(() if in_int16 else wider), *ends]))
        return replace(
            base, in_float=in_float, in_int16=(*base.in_int16, *(wider if in_int16 else ()))
        )

    def _fewest(
        self, base: _Recipe, ranked: Sequence[str], effects: LayerEffects, margin: float, least: int
    ) -> int:
        """How many of the first layers must be in float to be enough, or else to come nearest."""
        recipes: dict[int, _Recipe] = {}

        def is_enough(more: int) -> bool:
            recipes[least + more] = self._widened(base, ranked[: least + more], effects)
            return self._is_enough(recipes[least + more], margin)

        # With every such layer in float, it would be the float model.
        most = len(ranked) - 1 - least
        if is_enough(0) or most < 1:
            return least
        guess = self._guess(recipes[least], [effects.by_layer[x] for x in ranked[least:]])
        if more := fewest(most, is_enough, guess):
            return least + more
        return min(recipes, key=lambda count: self._loss(recipes[count]))

    def _guess(self, recipe: _Recipe, effects: Sequence[float]) -> int:
        """How many more layers must be in float, if their errors are independent.

        The share of examples whose class changes grows about in step with the error.
        """
        allowed, limit = self._search.max_error, self._search.limits.min_agreement
        if limit and (lost := self._loss(recipe)[0]):
            allowed = min(allowed, math.hypot(*effects) * min((1 - limit) / lost, 1))
        counts = range(1, len(effects) + 1)
        return next((n for n in counts if math.hypot(*effects[n:]) <= allowed), 1)

    def _try_int16(self, recipe: _Recipe) -> None:
        """The weights stay in int8, so the file is smaller than with those layers in float."""
        if trial := self._assess(recipe):
            self._search.list_if_rejected(recipe.change, trial)
            if self._search.is_accurate(trial):
                self._attempt(recipe)
