"""What the file from `tune --emit` gains, against the targets, fixes by hand, and its own claim.

Each benchmark tunes a model once, in an empty cache, and takes all its figures from that.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from benchmarks.figure import Figure, folders, known
from benchmarks.processes import command
from benchmarks.tuned_models import (
    DECODING,
    MOBILENET_BACKWARD,
    Failed,
    Model,
    Tuned,
    model_named,
    slow_files,
    time_without_jaxprof,
    tune,
)
from benchmarks.without_jaxprof.job import BY_HAND, ORIGINAL, TUNED, Timing
from jaxprof.sources.catalog import BUILT_INS

_LEAST_GAINS = {"mobilenetv2": 6, MOBILENET_BACKWARD: 4, DECODING: 2}
# Newer releases are faster to begin with, which leaves less to gain.
_LEAST_MEAN = 1.8 if Version(version("jax")) < Version("0.11") else 1.6
_LEAST_OF_BY_HAND, _MOST_OFF_CLAIM, _MOST_TIMES_LAYERS = 0.8, 0.1, 10
_SAVE_MEMORY = ("equinox_donation", "function_blocks", "long_attention", "scan_gradient")


@dataclass(frozen=True)
class _Outcome:
    model: Model
    tuned: Tuned
    timings: dict[str, Timing]  # empty if there was nothing to time
    folder: Path

    @property
    def gain(self) -> float:
        return self.timings[TUNED].gain if self.tuned.best else 1.0


def tune_networks(*names: str) -> Iterator[Figure]:
    gains: dict[str, float] = {}

    def figures(outcome: _Outcome) -> Iterator[Figure]:
        gains[outcome.model.name] = outcome.gain
        yield from _gain_figures(outcome)
        if outcome.model.name == "mobilenetv2":
            yield _against_layers(outcome)

    yield from _tune_each(names or BUILT_INS, figures)
    if gains.keys() == BUILT_INS.keys():
        name = f"The geometric mean of the {len(gains)} networks' gains"
        mean = statistics.geometric_mean(gains.values())
        yield Figure(name, mean, _LEAST_MEAN, f"jax {version('jax')}", is_minimum=True)


def tune_backward() -> Iterator[Figure]:
    """As `tune_networks`, for MobileNetV2's gradient step."""
    return _tune_each([MOBILENET_BACKWARD], _gain_figures)


def tune_decoding() -> Iterator[Figure]:
    """As `tune_networks`, for distilgpt2's decoding step with its trained weights."""
    return _tune_each([DECODING], _gain_figures)


def tune_slow_models(*names: str) -> Iterator[Figure]:
    """As `tune_networks`, with each model's fix by hand timed in the same script."""
    return _tune_each(names or slow_files(), _against_by_hand, with_fix=True)


def _tune_each(
    names: Iterable[str], figures: Callable[[_Outcome], Iterator[Figure]], with_fix: bool = False
) -> Iterator[Figure]:
    """A model that fails gets a row that says so, and the others are still measured."""
    for model in list(map(model_named, names)):
        for folder in folders(1):
            try:
                tuned = tune(model, folder)
                job = replace(tuned.job, fix_by_hand=model.name if with_fix else None)
                timings = time_without_jaxprof(job, folder) if tuned.best or with_fix else {}
            except Failed as failure:
                yield Figure(f"`{model.name}`: gain", math.nan, 1, str(failure), is_minimum=True)
            else:
                yield from figures(_Outcome(model, tuned, timings, folder))


def _gain_figures(outcome: _Outcome) -> Iterator[Figure]:
    name = outcome.model.name
    target = _LEAST_GAINS.get(name, 1)
    yield Figure(f"`{name}`: gain", outcome.gain, target, _what_won(outcome), is_minimum=True)
    yield from _against_claim(outcome)


def _what_won(outcome: _Outcome) -> str:
    best, took = outcome.tuned.best, f"tuned in {outcome.tuned.seconds:.0f} s"
    if not best:
        return f"nothing helped; {took}"
    before, after = (outcome.timings[name].ms for name in (ORIGINAL, TUNED))
    return f"{before:.3g} ms to {after:.3g} ms, with {best['change']}; {took}"


def _against_claim(outcome: _Outcome) -> Iterator[Figure]:
    if claim := outcome.tuned.best and outcome.tuned.best["speedup"]:
        name = f"`{outcome.model.name}`: the gain against the claim"
        detail = f"claimed {claim:.2f}, and gave {outcome.gain:.2f}"
        yield Figure(name, abs(outcome.gain / claim - 1), _MOST_OFF_CLAIM, detail)


def _against_layers(outcome: _Outcome) -> Figure:
    name, tune_s = outcome.model.name, outcome.tuned.seconds
    for folder in folders(1):
        layers_s = command("layers", name, folder=folder).seconds
    label = f"`tune {name}` / `layers {name}`, both cold"
    detail = f"{tune_s:.0f} s / {layers_s:.1f} s"
    return Figure(label, tune_s / layers_s, _MOST_TIMES_LAYERS, detail)


def _against_by_hand(outcome: _Outcome) -> Iterator[Figure]:
    name, timings = outcome.model.name, outcome.timings
    by_hand = timings[BY_HAND]
    detail = f"{outcome.gain:.2f} / {by_hand.gain:.2f}; {_what_won(outcome)}"
    label = f"`{name}`: gain / gain by hand"
    yield Figure(label, outcome.gain / by_hand.gain, _LEAST_OF_BY_HAND, detail, is_minimum=True)
    if name in _SAVE_MEMORY:
        before, ours, theirs = (
            known(each.memory_bytes) / 1e6
            for each in (timings[ORIGINAL], timings.get(TUNED, timings[ORIGINAL]), by_hand)
        )
        label = f"`{name}`: gain in memory / that by hand"
        detail = f"{before:.1f} MB to {ours:.1f} MB, and to {theirs:.1f} MB by hand"
        yield Figure(label, theirs / ours, _LEAST_OF_BY_HAND, detail, is_minimum=True)
    if name == "float64":
        yield _named_promotion(outcome)
    yield from _against_claim(outcome)


def _named_promotion(outcome: _Outcome) -> Figure:
    """Float32 gives other results, so no rule may make this fix. The table must name it."""
    table = command("layers", *outcome.model.arguments, folder=outcome.folder).output
    findings = re.findall(r"promotes .*? to float64", " ".join(table.split()))
    label = f"`{outcome.model.name}`: findings that name the promotion"
    return Figure(label, len(findings), 1, "; ".join(findings), is_minimum=True)
