"""Whether the original's outputs are fit to check a change against, on any back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# A value past this size is a mask, such as minus infinity in the logits, and not a result.
MASKED = 1e30
NAN_OUTPUTS = "the original's outputs hold NaN"


@dataclass(frozen=True)
class Comparability:
    """Each field is a clause that says what is in the way, or None."""

    for_any_change: str | None = None
    # An output of zeros stays zero at any precision, and so cannot show what is lost.
    for_lower_precision: str | None = None

    @property
    def obstacle_to_lower_precision(self) -> str | None:
        return self.for_any_change or self.for_lower_precision


def comparability_of(outputs: Sequence[Any]) -> Comparability:
    """Takes a flat NumPy array of values for each of the original's outputs."""
    if any((values != values).any() for values in outputs):
        return Comparability(NAN_OUTPUTS)
    results = [values[abs(values) < MASKED] for values in outputs]
    if not any(values.any() for values in results):
        if any(values.size for values in results):
            return Comparability("the original's outputs are all zero")
        kind = "not finite" if any(values.size for values in outputs) else "empty"
        return Comparability(f"the original's outputs are {kind}")
    pairs = zip(outputs, results, strict=True)
    # One zero is a usual value for a metric or a count, but a whole array of them is not.
    if any(not result.any() and (whole.size > 1 or whole.any()) for whole, result in pairs):
        return Comparability(None, "one of the original's outputs is all zero or not finite")
    return Comparability()
