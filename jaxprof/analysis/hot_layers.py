"""Which layers are slower straight after a sustained run than they were before it."""

from collections.abc import Iterator
from dataclasses import replace

from jaxprof.results.profile import Case, Row
from jaxprof.results.sampling import Sampling
from jaxprof.results.sustained import Aftermath, SlowerLayer, Sustained
from jaxprof.results.timing import FEWEST_SAMPLES, Timing

# Two measurements of a steady machine, minutes apart, can differ by less than this.
LEAST_SLOWDOWN = 0.1
_LEAST_SHARE = 0.01  # of the model's time
_MOST_SAMPLES = 50
_NOTABLE_RISE_C = 5.0


def sampling_when_hot(cold: Case, sampling: Sampling) -> Sampling | None:
    """One column and a fixed number of samples, before the device cools. None if too few."""
    samples = min(cold.whole_model.samples or 0, _MOST_SAMPLES)
    if samples < FEWEST_SAMPLES:
        return None
    is_traced = cold.tracing is not None
    return replace(sampling, runs=samples, in_model=is_traced, alone=not is_traced, energy=False)


def aftermath(cold: Case, hot: Case) -> Aftermath | None:
    """None if the two were not timed in the same way, or either lost events."""
    if bool(cold.tracing) != bool(hot.tracing) or not (cold.rows_ms and hot.rows_ms):
        return None
    slower = sorted(_slower_layers(cold, hot), key=lambda each: each.before_ms - each.after_ms)
    return Aftermath(cold.model_ms, hot.model_ms, slower)


def _slower_layers(cold: Case, hot: Case) -> Iterator[SlowerLayer]:
    """A layer is slower if its two 95% intervals are apart, and the difference matters."""

    def timing_of(row: Row) -> Timing:
        return row.in_model if cold.tracing else row.alone

    hot_rows = {row.key: row for row in hot.rows}
    for row in (row for row in cold.rows if row.is_layer and row.key in hot_rows):
        before, after = timing_of(row), timing_of(hot_rows[row.key])
        errors = before.error_ms, after.error_ms
        if not (before.median_ms and after.median_ms) or errors[0] is None or errors[1] is None:
            continue
        least_ms = max(errors[0] + errors[1], LEAST_SLOWDOWN * before.median_ms)
        matters = after.median_ms >= _LEAST_SHARE * (hot.rows_ms or 0)
        if matters and after.median_ms - before.median_ms > least_ms:
            is_estimate = bool(row.in_model_estimated or hot_rows[row.key].in_model_estimated)
            yield SlowerLayer(row.label, before.median_ms, after.median_ms, is_estimate)


def ended_hot(run: Sustained) -> bool:
    """Whether the sensors show that the device was throttled at the end, or much warmer."""
    degrees = [each.temperature_c for each in run.periods if each.temperature_c is not None]
    has_risen = bool(degrees) and degrees[-1] - degrees[0] >= _NOTABLE_RISE_C
    return has_risen or bool(run.periods and run.periods[-1].is_throttled)
