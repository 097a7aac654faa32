"""Which cases of several runs are compared with each other."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

from jaxprof.errors import RequestError, first_few
from jaxprof.results.choosing import SETTINGS, listed
from jaxprof.results.profile import Case, Profile

LETTERS = string.ascii_uppercase


@dataclass(frozen=True)
class Side:
    letter: str
    profile: Profile
    case: Case


@dataclass(frozen=True)
class Pairing:
    sets: list[list[Side]]  # each begins with its baseline
    left_out: list[Side]


def pair_cases(profiles: Sequence[Profile]) -> Pairing:
    """Cases pair if they agree in all but the settings in which their runs differ outright.

    The cases of a single run are all compared with its first.
    """
    first, *others = profiles
    if len(profiles if others else first.cases) > len(LETTERS):
        fix = "Give fewer runs, or choose cases as in latest@batch=8."
        raise RequestError(f"At most {len(LETTERS)} can be compared at once.", fix)
    if not others:
        return Pairing([[Side(LETTERS[i], first, c) for i, c in enumerate(first.cases)]], [])

    sets = [[Side(LETTERS[0], first, case)] for case in first.cases]
    left_out: list[Side] = []
    for letter, other in zip(LETTERS[1:], others, strict=False):
        partners = _partners(first, other, letter)
        for index, case in enumerate(other.cases):
            side = Side(letter, other, case)
            (sets[partners[index]] if index in partners else left_out).append(side)
    left_out += [sides[0] for sides in sets if len(sides) == 1]
    return Pairing([sides for sides in sets if sides[1:]], left_out)


def _partners(first: Profile, other: Profile, letter: str) -> dict[int, int]:
    """For the index of each of the other's cases, that of the first's."""

    def values(profile: Profile, name: str) -> set[object]:
        return {getattr(case, name) for case in profile.cases}

    shared = [name for name in SETTINGS if values(first, name) & values(other, name)]
    if all(run.job and len(values(run, "program")) == len(run.cases) for run in (first, other)):
        shared = shared[:1]  # One function of a job may have another batch, and the rest not.
    ours, theirs = (
        [tuple(getattr(case, name) for name in shared) for case in profile.cases]
        for profile in (first, other)
    )
    common = set(ours) & set(theirs)
    if common and all(ours.count(key) == theirs.count(key) == 1 for key in common):
        return {theirs.index(key): ours.index(key) for key in common}
    runs = [("A", first), (letter, other)]
    choices = [f"{name} has {listed(profile)}." for name, profile in runs if profile.cases[1:]]
    names = first_few([profile.id or profile.model for _, profile in runs])
    raise RequestError(
        f"It is not clear which cases of {names} to compare.",
        " ".join(["Choose by adding @ and a number or a setting to a run.", *choices]),
    )
