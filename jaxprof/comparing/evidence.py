"""Whether a time really changed. See "How `compare` judges" in docs/method.md."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jaxprof.results.stats import Estimate, ratio_interval, trimmed_mean
from jaxprof.results.timing import Timing

FASTER, SLOWER, SAME, NOISY = "faster", "slower", "no detectable change", "too noisy to tell"
PROCESSES, ROUNDS, NO_SAMPLES = "processes", "rounds", "no samples"
PAIRS, FEWEST_PAIRS = "pairs of processes", 3
# Two runs whose processes took turns have the same value of this setting.
TURNS_SETTING = "turns"

# What an interval is widened by, for the differences between processes that its samples cannot
# show: where the arrays lie in memory, and which cores the threads got.
MARGINS = {PAIRS: 0.005, PROCESSES: 0.03, ROUNDS: 0.08, NO_SAMPLES: 0.25}
# An interval that reaches further than this from 1 could hide a change that matters.
WIDEST_SAME = 0.25
# The calibration kernel and a model can differ by this much in how they feel a busy machine.
_CALIBRATION_MARGIN = 0.3
# With fewer layers, their median would move with the one that changed.
_FEWEST_PACERS = 4
# No noise makes every round this many times as long.
_BEYOND_NOISE = 2.0

# The logarithm of a time, in each round or each process.
Series = dict[tuple[int, int], float]


def _exceeds(log_ratio: Estimate, margin: float) -> bool:
    """Whether a ratio differs from 1 by more than its noise and the margin together."""
    return abs(log_ratio.value) > log_ratio.half_width() + math.log1p(margin)


def basis_of(timings: Sequence[Timing]) -> str:
    """What noise is judged from. Takes the timing of each side's whole model."""
    if all(timing.processes > 2 for timing in timings):
        return PROCESSES
    return ROUNDS if all(timing.bursts for timing in timings) else NO_SAMPLES


def series_of(timings: Sequence[Timing], basis: str) -> Series:
    """The series of these timings' sum. A round's samples are not independent, so count as one."""
    parts = [timing.bursts for timing in timings if timing.bursts]
    medians: dict[tuple[int, int], list[float]] = defaultdict(list)
    for bursts in parts:
        for burst in bursts:
            if burst.samples_ms:
                medians[burst.process, burst.round].append(statistics.median(burst.samples_ms))
    sums = {key: sum(times) for key, times in medians.items() if len(times) == len(parts)}
    by_round = {key: math.log(ms) for key, ms in sums.items() if ms > 0}
    if basis != PROCESSES:
        return by_round
    by_process: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (process, _), value in by_round.items():
        by_process[process, 0].append(value)
    return {key: trimmed_mean(values).value for key, values in by_process.items()}


def log_ratio_of(before: Series, after: Series) -> Estimate | None:
    if not (before and after):
        return None
    return trimmed_mean(list(after.values())) - trimmed_mean(list(before.values()))


def paired_log_ratio(before: Series, after: Series) -> Estimate | None:
    """Each pair of processes is one observation, made of the rounds that its two sides shared."""
    by_pair: dict[int, list[float]] = defaultdict(list)
    for (process, _), difference in _subtract(after, before).items():
        by_pair[process].append(difference)
    if len(pairs := list(map(trimmed_mean, by_pair.values()))) < 2:
        return None
    # A few pairs may agree by luck more closely than their own rounds allow.
    between = statistics.variance(pair.value for pair in pairs)
    variance = max(between, statistics.median(pair.variance or 0 for pair in pairs)) / len(pairs)
    return Estimate(statistics.fmean(pair.value for pair in pairs), variance, len(pairs) - 1)


@dataclass(frozen=True)
class PairedPace:
    """Both sides met the same machine in each round, so its speed cancels."""

    def judge(
        self, raw: Estimate, series: tuple[Series, Series], tests: int, basis: str, is_whole: bool
    ) -> "Judgement | None":
        """The model has half of the chance of a false alarm, and the rows share the other half."""
        if paired := paired_log_ratio(*series):
            return judge(paired, 2 if is_whole else 2 * tests, basis)
        return judge(raw, tests, ROUNDS)  # Only one pair has this time, as for a layer alone.


def _subtract(series: Series, pace: Series) -> Series:
    return {key: value - pace[key] for key, value in series.items() if key in pace}


@dataclass(frozen=True)
class Pace:
    """How fast each side's machine was in each round, so that its speed can be taken out."""

    before: Series
    after: Series
    # The part of the change in all layers that may be the model's, and whether it clearly is.
    shared: Estimate
    is_clear: bool = True
    # That change as measured, and relative to the calibration kernel.
    readings: tuple[float, ...] = ()

    def judge(
        self, raw: Estimate, series: tuple[Series, Series], tests: int, basis: str, is_whole: bool
    ) -> "Judgement | None":
        own = log_ratio_of(_subtract(series[0], self.before), _subtract(series[1], self.after))
        if own is None:
            return None
        if self.is_clear:
            return judge(own + self.shared, tests, basis)
        found = judge(own + self.shared if is_whole else own, tests, basis)
        # A layer also stands out from the others if they all changed and it did not.
        margin, rivals = math.log1p(MARGINS[basis]), [own.value + each for each in self.readings]
        is_doubtful = {
            SLOWER: max(rivals) < margin,
            FASTER: min(rivals) > -margin,
            SAME: abs(self.shared.value) > margin,
        }
        return replace(found, verdict=NOISY) if is_doubtful.get(found.verdict) else found


@dataclass(frozen=True)
class KernelPace:
    """The calibration kernel's change, for a model with too few layers to have a typical one."""

    machine: Estimate

    def judge(
        self, raw: Estimate, series: tuple[Series, Series], tests: int, basis: str, is_whole: bool
    ) -> "Judgement":
        own = raw - self.machine
        net, measured = judge(own, tests, basis), judge(raw, tests, basis)
        is_clear = _exceeds(own, _CALIBRATION_MARGIN)
        is_backed = net.verdict in (measured.verdict, SAME) or is_clear
        return net if is_backed else replace(net, verdict=NOISY)


def pace_of(
    layers: Sequence[tuple[Series, Series]], calibration: tuple[Series, Series], margin: float
) -> Pace | KernelPace | None:
    """How the machine's speed changed. `layers` has each layer that matters, before and after.

    The typical layer follows the machine's speed more closely than the calibration kernel does, but
    only that kernel tells a slower machine from a model that is slower throughout.
    """
    machine = log_ratio_of(*calibration)
    layers = [pair for pair in layers if all(pair)]
    if machine is None or machine.variance is None:
        return None
    if len(layers) < _FEWEST_PACERS:
        return KernelPace(machine)

    usual = [statistics.median(before.values()) for before, _ in layers]
    before, after = (_typical([pair[side] for pair in layers], usual) for side in (0, 1))
    raw = log_ratio_of(before, after)
    net = log_ratio_of(_subtract(before, calibration[0]), _subtract(after, calibration[1]))
    if raw is None or net is None:
        return None
    points_one_way = raw.value * net.value > 0
    smaller = min(raw, net, key=lambda each: abs(each.value))
    if points_one_way and _exceeds(raw, margin) and _exceeds(net, margin):
        return Pace(before, after, shared=smaller)
    if _exceeds(net, _CALIBRATION_MARGIN):  # The machine's change hid the model's.
        return Pace(before, after, shared=net)
    shared = smaller if points_one_way else Estimate(0, variance=0)
    return Pace(before, after, shared, is_clear=False, readings=(raw.value, net.value))


def _typical(layers: Sequence[Series], usual: Sequence[float]) -> Series:
    """In each round, the median over the layers of how far each is from its usual time."""
    offsets: Mapping[tuple[int, int], list[float]] = defaultdict(list)
    for series, own in zip(layers, usual, strict=True):
        for key, value in series.items():
            offsets[key].append(value - own)
    return {
        key: statistics.median(each) for key, each in offsets.items() if len(each) == len(layers)
    }


@dataclass(frozen=True)
class Judgement:
    verdict: str
    ratio: float | None = None  # without the machine's part
    low: float | None = None
    high: float | None = None
    single_high: float | None = None  # `high`, if this were the only test


def judge(log_ratio: Estimate, tests: int, basis: str) -> Judgement:
    if log_ratio.variance is None:  # Only a change far past any usual noise can then be told.
        verdict = NOISY
        if _exceeds(log_ratio, MARGINS[NO_SAMPLES]):
            verdict = SLOWER if log_ratio.value > 0 else FASTER
        return Judgement(verdict, math.exp(log_ratio.value))
    ratio, low, high = ratio_interval(log_ratio, MARGINS[basis], tests)
    if low > 1:
        verdict = SLOWER
    elif high < 1:
        verdict = FASTER
    else:
        verdict = SAME if max(high, 1 / low) <= 1 + WIDEST_SAME else NOISY
    return Judgement(verdict, ratio, low, high, ratio_interval(log_ratio, MARGINS[basis]).high)


def beyond_doubt(series: tuple[Series, Series], machine_ratio: float | None) -> Judgement | None:
    """A few scattered rounds give an interval so wide that it would hide any change. But noise does
    not make every round of one side twice as long as every round of the other.
    """
    if not all(series):
        return None
    before, after = (sorted(each.values()) for each in series)
    machine = math.log(machine_ratio or 1)
    low, high = after[0] - before[-1] - max(machine, 0), after[-1] - before[0] - min(machine, 0)
    if low < math.log(_BEYOND_NOISE) and high > -math.log(_BEYOND_NOISE):
        return None
    middle = statistics.median(after) - statistics.median(before) - machine
    return Judgement(SLOWER if low > 0 else FASTER, math.exp(middle), math.exp(low), math.exp(high))
