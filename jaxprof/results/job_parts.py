"""Joins the parts that the processes of one job saved."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.results.profile import Profile


def joined(parts: Sequence[Profile]) -> Profile:
    """It is partial while any part is, or is missing."""
    parts = sorted(parts, key=lambda part: part.job[0].process)
    first = parts[0]
    return replace(
        first,
        cases=[case for part in parts for case in part.cases],
        job=[part.job[0] for part in parts],
        partial=len(parts) < first.job[0].processes or any(part.partial for part in parts),
    )
