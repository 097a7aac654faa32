"""How a converted model does on the user's examples, and the intervals of those figures."""

import math
from dataclasses import dataclass, field

_TAIL = 0.025  # on each side of a 95% interval


@dataclass(frozen=True)
class Estimate:
    """A figure from a sample, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class WorstExample:
    name: str
    error: float | None  # of its first output, as in `Quality`; None if that is not finite


@dataclass(frozen=True)
class Quality:
    """A model's outputs on --data, against the float model's and the labels. None is unknown."""

    data: str  # the file or folder
    examples: int
    agreement: Estimate | None = None  # the share whose top class is the float model's
    accuracy: Estimate | None = None
    float_accuracy: Estimate | None = None
    labelled: int = 0  # the examples that the accuracies are of
    labels: str | None = None  # where the classes' numbers came from
    no_accuracy: str | None = None  # why labels that the data seems to have could not be used
    cosine: Estimate | None = None  # the mean similarity of the first output to the float model's
    error: float | None = None  # the RMS of the difference over the RMS of the float model's values
    is_finite: bool = True  # False if an output is NaN or infinite where the float model's is not
    worst: WorstExample | None = None
    # A few examples whose class changed, from the one that the float model was surest of.
    changed: list[str] = field(default_factory=list)
    calibrated: int = 0  # how many of the examples int8 was also calibrated on
    is_held_out: bool = False  # `tune` chose the model without these examples.

    @property
    def share_worse(self) -> float:
        """With 95% confidence, at most this share of such examples is worse than the worst here."""
        return float(1 - (2 * _TAIL) ** (1 / max(self.examples, 1)))


def share_estimate(hits: float, count: int) -> Estimate:
    """The Clopper-Pearson interval. An example may count in part, which leaves it on the wide side.

    SciPy's `binomtest` takes only whole counts.
    """
    from scipy.special import betaincinv

    hits = min(max(hits, 0), count)
    low = float(betaincinv(hits, count - hits + 1, _TAIL)) if hits > 0 else 0.0
    high = float(betaincinv(hits + 1, count - hits, 1 - _TAIL)) if hits < count else 1.0
    return Estimate(hits / count, low, high)


def mean_estimate(count: int, total: float, squares: float, least: float, most: float) -> Estimate:
    """Student's interval for a mean, from the sums of values that lie between two bounds."""
    from scipy.special import stdtrit

    mean, half_width = total / count, math.inf
    if count > 1:
        variance = max(squares - count * mean**2, 0) / (count - 1)
        half_width = float(stdtrit(count - 1, 1 - _TAIL)) * math.sqrt(variance / count)
    return Estimate(*(min(max(mean + x, least), most) for x in (0, -half_width, half_width)))


def examples_to_support(share: float) -> int:
    """The fewest examples for which the interval can lie at or above a share that is below 1."""
    return math.ceil(math.log(_TAIL) / math.log(share))
