"""Each quantisation, with the fewest layers in float that keep it within --max-error."""

import math
from collections.abc import Mapping, Sequence

from jaxprof.errors import first_few
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search, fewest
from jaxprof.tuning.tflite.outline import KEEP_FLOAT, QUANTIZE, TFLiteOutline

NAME = "quantisation"
# fp16 is no faster on a CPU, and int4 is seldom accurate enough, so those two come last.
_MODES = {
    "int8": "Integer weights and activations have the fastest kernels on most CPUs.",
    "dynamic": "Integer weights, with activations that are scaled as it runs, need no calibration.",
    "fp16": "It halves the file.",
    "int4": "It halves the weights again, which helps large dense layers.",
}


def run(search: Search[TFLiteOutline]) -> None:
    spec = search.outline.spec
    if spec.model.tflite_file:
        return search.leave_out("a .tflite file cannot be quantised again")
    if search.limits.max_error is None:
        return search.leave_out("it changes results, so it needs --max-error, as in 5%")
    if reason := search.outline.comparability.obstacle_to_lower_precision:
        return search.leave_out(f"its error could not be measured, since {reason}")
    for mode in [spec.quantize] if spec.quantize else _MODES:
        change = _within_limit(search, mode)
        if change is None:
            continue
        keeps_the_same = change.settings[KEEP_FLOAT] == list(spec.edge.keep_float)
        if not (mode == spec.quantize and keeps_the_same):
            search.attempt(change)


def _change(mode: str, kept: Sequence[str]) -> Change:
    words = f"{mode}, with {first_few(kept)} in float" if kept else mode
    return Change(words, _MODES[mode], settings={QUANTIZE: mode, KEEP_FLOAT: list(kept)})


def _within_limit(search: Search[TFLiteOutline], mode: str) -> Change | None:
    """The mode with the fewest float layers that meets --max-error, or else comes nearest."""
    given = list(search.outline.spec.edge.keep_float)
    if not (plain := search.assess(_change(mode, given))):
        return None
    own, errors = plain.own_errors, {0: math.inf if plain.error is None else plain.error}
    worst = sorted((name for name in own if own[name]), key=lambda name: -own[name])
    order = [row.layer for row in search.case.rows]

    def keeping(count: int) -> Change:
        return _change(mode, [*given, *sorted(worst[:count], key=order.index)])

    def is_enough(count: int) -> bool:
        trial = search.assess(keeping(count))
        errors[count] = math.inf if not trial or trial.error is None else trial.error
        return errors[count] <= search.max_error

    # With every such layer in float, it would be the float model.
    if errors[0] <= search.max_error or len(worst) <= 1:
        return keeping(0)
    count = fewest(len(worst) - 1, is_enough, _guess(own, worst, search.max_error))
    return keeping(count or min(errors, key=errors.__getitem__))


def _guess(own: Mapping[str, float], worst: Sequence[str], limit: float) -> int:
    """How many of the worst layers must stay float, if the layers' errors are independent."""
    counts = range(1, len(worst) + 1)
    return next(n for n in counts if math.hypot(*(own[name] for name in worst[n:])) <= limit)
