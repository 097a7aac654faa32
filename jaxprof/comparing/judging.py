"""Gives each row of a later case its verdict against the baseline."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxprof.comparing import evidence
from jaxprof.comparing.changes import ADDED, MATTERS, REMOVED, UNKNOWN, TimeChange
from jaxprof.comparing.differences import is_one_machine
from jaxprof.comparing.evidence import Judgement, KernelPace, Pace, PairedPace, Series
from jaxprof.comparing.grouping import Group
from jaxprof.comparing.matching import Matches
from jaxprof.comparing.pairing import Side
from jaxprof.results.profile import WAITING_ROWS
from jaxprof.results.stats import Estimate
from jaxprof.results.timing import Timing

_AnyPace = Pace | KernelPace | PairedPace


def _took_turns(one: Side, other: Side) -> bool:
    ours, theirs = (side.profile.settings.get(evidence.TURNS_SETTING) for side in (one, other))
    is_same_case = one.case.label == other.case.label and one.profile is not other.profile
    return bool(ours) and ours == theirs and is_same_case


class Judge:
    """Judges one later case against the baseline.

    Parts, which are heavy layers that share a kernel, have only times alone. They are judged among
    themselves, so they have their own totals and their own pace.
    """

    def __init__(
        self,
        sides: Sequence[Side],
        at: int,
        groups: Sequence[Group],
        shown: Sequence[Group],
        parts: dict[Group, list[Group]],
        matches: Matches,
    ) -> None:
        """The machine's pace comes from all `groups`, and what matters from those `shown`."""
        self._at, self._matches, self._cases = at, matches, (sides[0].case, sides[at].case)
        self.basis = evidence.basis_of([case.whole_model for case in self._cases])
        if self.basis == evidence.PROCESSES and _took_turns(sides[0], sides[at]):
            self.basis = evidence.PAIRS
        self._shown_totals = self._totals_of(shown)
        self._part_totals = [case.layers_ms or math.inf for case in self._cases]

        all_parts = [part for own in parts.values() for part in own]
        notable_parts = [part for part in all_parts if self._matters(part, is_part=True)]
        notable_shown = [group for group in shown if self._matters(group, is_part=False)]
        # The chance of a false alarm is shared among this many tests, one being the whole model's.
        self._notable_tests = 1 + len(notable_shown) + len(notable_parts)
        self._all_tests = 1 + len(shown) + len(all_parts)

        before, after = (case.calibration.median_ms for case in self._cases)
        is_one_runtime = len({case.runtime for case in self._cases}) == 1
        self.machine_ratio = after / before if before and after and is_one_runtime else None
        self._pace: _AnyPace | None = None
        self._part_pace: _AnyPace | None = None
        if self.basis == evidence.PAIRS:
            self._pace = self._part_pace = PairedPace()
        elif self.basis != evidence.NO_SAMPLES and is_one_machine(sides[0], sides[at]):
            totals = self._totals_of(groups)
            self._pace = self._pace_of([each for each in groups if self._has_share(each, totals)])
            self._part_pace = self._pace_of(notable_parts)
        self.is_net = self._pace is not None

    def change(self, group: Group, is_part: bool) -> TimeChange:
        ours, theirs = group.rows[0], group.rows[self._at]
        times, matters = (group.times[0], group.times[self._at]), self._matters(group, is_part)
        if not (ours and theirs and (group.is_layer or None not in times)):
            verdict = UNKNOWN
            if ours or theirs:
                verdict = REMOVED if times[0] is not None or not theirs else ADDED
            difference = (times[1] or 0) - (times[0] or 0)
            return TimeChange(verdict, difference_ms=round(difference, 6), matters=matters)
        is_by_shape = any(row.key in self._matches.by_shape for row in theirs)
        pace = self._part_pace if is_part else self._pace
        change = self._judge(times, self._series_of(group), pace, matters)
        return replace(change, matched_by="shape" if is_by_shape else "name")

    def change_of_model(self) -> TimeChange:
        before, after = (case.whole_model for case in self._cases)
        series = self._series([[before], [after]])
        times = before.typical_ms, after.typical_ms
        return self._judge(times, series, self._pace, matters=True, is_whole=True)

    def change_of_sum(self, sums: Sequence[float | None]) -> TimeChange:
        return self._judge((sums[0], sums[self._at]), ({}, {}), None, matters=True)

    def _totals_of(self, groups: Sequence[Group]) -> list[float]:
        return [sum(group.times[side] or 0 for group in groups) for side in (0, self._at)]

    def _pace_of(self, notable: Sequence[Group]) -> Pace | KernelPace | None:
        layers = [self._series_of(group) for group in notable if group.is_layer]
        calibration = self._series([[case.calibration] for case in self._cases])
        return evidence.pace_of(layers, calibration, evidence.MARGINS[self.basis])

    def _matters(self, group: Group, is_part: bool) -> bool:
        if not is_part:
            return self._has_share(group, self._shown_totals)
        is_on_floor = any(row.on_floor for side in (0, self._at) for row in group.rows[side])
        return not is_on_floor and self._has_share(group, self._part_totals)

    def _has_share(self, group: Group, totals: Sequence[float]) -> bool:
        """Whether the group's work takes a notable part of either case's total."""
        if any(row.layer in WAITING_ROWS for side in (0, self._at) for row in group.rows[side]):
            return False
        times = group.times[0], group.times[self._at]
        return any(ms and ms >= MATTERS * whole for ms, whole in zip(times, totals, strict=True))

    def _series_of(self, group: Group) -> tuple[Series, Series]:
        return self._series([group.timings(0), group.timings(self._at)])

    def _series(self, timings: Sequence[Sequence[Timing]]) -> tuple[Series, Series]:
        before, after = (evidence.series_of(each, self.basis) for each in timings)
        return before, after

    def _judge(
        self,
        times: tuple[float | None, float | None],
        series: tuple[Series, Series],
        pace: _AnyPace | None,
        matters: bool,
        is_whole: bool = False,
    ) -> TimeChange:
        before, after = times
        if before is None or after is None:
            return TimeChange(UNKNOWN, matters=matters)
        difference_ms = round(after - before, 6)
        if before and after:
            tests = self._notable_tests if matters else self._all_tests
            # As measured, the ratio that is shown is the one that is judged.
            noise = evidence.log_ratio_of(*series) or Estimate(0)
            raw = replace(noise, value=math.log(after / before))
            net = pace.judge(raw, series, tests, self.basis, is_whole) if pace else None
            found = net or evidence.judge(raw, tests, self.basis)
            if found.verdict == evidence.NOISY:
                found = evidence.beyond_doubt(series, self.machine_ratio if pace else None) or found
            if not pace:  # Nothing was corrected, so there is no second ratio.
                found = replace(found, ratio=after / before)
        elif any(case.tool and not ms for case, ms in zip(self._cases, times, strict=True)):
            # Another tool rounded the time to zero.
            return TimeChange(evidence.NOISY, difference_ms=difference_ms, matters=matters)
        elif matters:
            found = Judgement(evidence.SLOWER if after else evidence.FASTER)
        else:
            found = Judgement(evidence.NOISY if difference_ms else evidence.SAME)
        return TimeChange(
            verdict=found.verdict,
            ratio=after / before if before else None,
            difference_ms=difference_ms,
            net_ratio=found.ratio,
            low=found.low,
            high=found.high,
            single_high=found.single_high,
            matters=matters,
        )
