"""What a table, `convert` and `tune` say of a model's outputs on --data."""

import math
from collections.abc import Iterator

from jaxprof.errors import plural
from jaxprof.reports import units
from jaxprof.results.quality import Estimate, Quality


def percent(share: float) -> str:
    """A share that is below 100% never shows as that."""
    return units.percent(share if share == 1 else min(share, 0.999))


def with_interval(share: Estimate, label: str = "95% interval ") -> str:
    return f"{percent(share.value)} ({label}{percent(share.low)} to {percent(share.high)})"


def _cosine(cosine: Estimate) -> str:
    """With enough digits to show its distance from 1."""
    digits = min(max(1 - math.floor(math.log10(max(1 - cosine.value, 1e-9))), 3), 6)
    value, low, high = (f"{x:.{digits}f}" for x in (cosine.value, cosine.low, cosine.high))
    return f"{value} (95% interval {low} to {high})"


def totals(quality: Quality | None) -> Iterator[tuple[str, str]]:
    if not quality:
        return
    text = f"{plural(quality.examples, 'example')} of {quality.data}"
    if quality.is_held_out:
        text += " that the search did not see"
    text += ", on this machine's CPU"
    if quality.calibrated:
        which = "all" if quality.calibrated == quality.examples else f"{quality.calibrated:,}"
        text += f"; int8 was also calibrated on {which} of them, so the result may be optimistic"
    yield "Evaluated on", text
    if quality.agreement:
        yield "Agreement", f"{with_interval(quality.agreement)} with the float model's top class"
    if quality.changed:
        yield "Class changed", f"most clearly for {', '.join(quality.changed)}"
    if quality.accuracy:
        text = with_interval(quality.accuracy)
        if quality.float_accuracy:
            text += f", against {with_interval(quality.float_accuracy, '')} in float"
        if quality.labelled < quality.examples:
            text += f"; of the {quality.labelled:,} with labels"
        yield "Accuracy", f"{text}; classes by {quality.labels}" if quality.labels else text
    elif quality.no_accuracy:
        yield "Accuracy", f"unknown, since {quality.no_accuracy}"
    if quality.cosine:
        yield "Cosine", f"{_cosine(quality.cosine)} with the float model's output, on average"
    if worst := quality.worst:
        how = "is not finite" if worst.error is None else f"has {units.error(worst.error)} error"
        bound = f"at most {units.error(quality.share_worse)} of such examples are worse"
        yield "Worst example", f"{worst.name} {how}; {bound}, with 95% confidence"


def cards(quality: Quality | None) -> Iterator[tuple[str, str, str]]:
    if not quality:
        return
    for title, share in (("Agreement", quality.agreement), ("Accuracy", quality.accuracy)):
        if share:
            interval = f"95% interval {percent(share.low)} to {percent(share.high)}"
            yield title, percent(share.value), interval


def summary(quality: Quality | None) -> Iterator[str]:
    if quality and quality.agreement:
        yield f"agreement {with_interval(quality.agreement, '')}"
    if quality and quality.accuracy:
        yield f"accuracy {with_interval(quality.accuracy, '')}"
    if quality and quality.cosine:
        yield f"cosine {_cosine(quality.cosine).replace('95% interval ', '')}"
    if quality and quality.worst:
        yield f"worst example {quality.worst.name}"
    if quality and quality.calibrated:
        yield f"calibrated on {quality.calibrated:,} of the {quality.examples:,} examples evaluated"
