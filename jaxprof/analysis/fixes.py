"""Which of a case's patterns matter, and the fix for each row."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from jaxprof.analysis.kernel_kinds import is_product
from jaxprof.analysis.roofline import FAR_BELOW, LAUNCH, Roofline
from jaxprof.results.patterns import Fix, FixSite, MappedSwitch, Promotion, SavingScan
from jaxprof.results.profile import LAYOUT_ROW, Case, Kernel, Row
from jaxprof.results.timing import FEWEST_SAMPLES, Timing

# The least share of the model's time that a finding is about.
NOTABLE_SHARE = 0.10
# Layers that are alike are left out below both of these: of the model, and of their kind's slowest.
_SLIGHT_SHARE, _SLIGHT_OF_SLOWEST = 0.01, 0.02
# A rule that usually gains less than this, or that fits whole loops and blocks, fits many layers
# that are fast enough. It is named only for layers that reach less than `_FAR_FOR_MODEST`.
_MODEST_GAIN, _FAR_FOR_MODEST = 1.5, 0.15
# Where a device's peaks are unknown, a rule is named only if it usually gains this much.
_SURE_GAIN = 3
# Saved activations matter even if they cost no time, from this part of the memory and this size.
_MOST_OF_MEMORY, _NOTABLE_BYTES = 0.5, 10**7

_Pattern = TypeVar("_Pattern")


@dataclass(frozen=True)
class Stake(Generic[_Pattern]):
    """A pattern, and the time that it takes."""

    pattern: _Pattern
    rows: list[Row]
    time_ms: float
    fixes: list[Fix]  # that may help, the most promising first
    peak_ms: float | None = None  # what the same work would take at the device's peak


@dataclass(frozen=True)
class SlowKind:
    """The sites of one kind that a fix may help, the slowest first."""

    stakes: list[Stake[FixSite]]
    sites: list[FixSite]  # all of the kind, also those that no fix would help

    @property
    def time_ms(self) -> float:
        return sum(stake.time_ms for stake in self.stakes)


class Diagnosis:
    """Each row is put down to one cause, and the specific causes come before the general ones."""

    def __init__(self, case: Case) -> None:
        self._case, self._roofline = case, Roofline(case)
        self._rows = {row.label: row for row in case.rows}
        self._least_ms = NOTABLE_SHARE * (case.rows_ms or 0)
        self.explained: set[str] = set()  # the labels of the rows that have a cause
        self.promotions: list[Stake[Promotion]] = []
        self.switches: list[Stake[MappedSwitch]] = []
        self.scans: list[Stake[SavingScan]] = []
        self.kinds: list[SlowKind] = []
        if case.rows_ms and has_enough_samples(case):
            self.promotions = self._notable(self._promotions())
            self.switches = self._notable(self._switches())
            self.scans = self._scans()
            self.kinds = self._kinds()

    def fixes(self) -> dict[str, Fix]:
        """By the label of each row that has one."""
        sites = [stake for kind in self.kinds for stake in kind.stakes]
        stakes: list[Stake[MappedSwitch] | Stake[SavingScan] | Stake[FixSite]]
        stakes = [*self.scans, *self.switches, *sites]
        return {row.label: each.fixes[0] for each in stakes if each.fixes for row in each.rows}

    def _rows_of(self, labels: Iterable[str], taken: Collection[str] = ()) -> list[Row]:
        return [self._rows[x] for x in labels if x in self._rows and x not in taken]

    def _time_of(self, rows: Iterable[Row]) -> float:
        return sum(fixable_ms(self._case, row) for row in rows)

    def _notable(self, stakes: Iterable[Stake[_Pattern]]) -> list[Stake[_Pattern]]:
        """All of the stakes, the slowest first, if they matter together."""
        found = sorted((x for x in stakes if x.time_ms), key=lambda stake: -stake.time_ms)
        if sum(stake.time_ms for stake in found) < self._least_ms:
            return []
        self.explained.update(row.label for stake in found for row in stake.rows)
        return found

    def _promotions(self) -> Iterator[Stake[Promotion]]:
        taken: set[str] = set()
        for promotion in self._case.patterns.promotions:
            # A layer that widens a small part of its work, such as a norm's mean, is not slowed.
            rows = self._rows_of(promotion.rows, taken)
            rows = [row for row in rows if row.compute_dtype in ("float64", "complex128")]
            taken.update(row.label for row in rows)
            yield Stake(promotion, rows, self._time_of(rows), fixes=[])

    def _switches(self) -> Iterator[Stake[MappedSwitch]]:
        taken: set[str] = set()
        for switch in self._case.patterns.switches:
            rows = self._rows_of(switch.rows, taken)
            taken.update(switch.rows)
            fixes = self._fixes_around(switch.rows, lambda fix: fix.saves_flops)
            yield Stake(switch, rows, self._time_of(rows), fixes)

    def _scans(self) -> list[Stake[SavingScan]]:
        case, stakes = self._case, []
        copies = self._rows[LAYOUT_ROW].kernels if LAYOUT_ROW in self._rows else []
        for scan in sorted(case.patterns.scans, key=lambda scan: -scan.saved_bytes):
            time_ms = sum(kernel.time_ms for kernel in copies if kernel.elements in scan.sizes)
            copies = [kernel for kernel in copies if kernel.elements not in scan.sizes]
            fixes = self._fixes_around(scan.rows, lambda fix: fix.saves_memory)
            stakes.append(Stake(scan, self._rows_of(scan.rows), time_ms, fixes))
        saved = sum(stake.pattern.saved_bytes for stake in stakes)
        # With several devices, the memory is one device's, and the saved bytes are those of all.
        memory = case.memory.total * (case.devices or 1) if case.memory else None
        fills_memory = memory and saved >= max(_MOST_OF_MEMORY * memory, _NOTABLE_BYTES)
        is_slow = sum(stake.time_ms for stake in stakes) >= self._least_ms
        return stakes if is_slow or fills_memory else []

    def _fixes_around(self, labels: Sequence[str], is_wanted: Callable[[Fix], bool]) -> list[Fix]:
        """The wanted fixes of the sites that have mostly the same rows."""
        own, found = set(labels), list[Fix]()
        for site in self._case.patterns.sites:
            if 2 * len(own.intersection(site.rows)) > len(own.union(site.rows)):
                found += filter(is_wanted, site.fixes)
        return _by_promise(found)

    def _kinds(self) -> list[SlowKind]:
        sites: dict[str, list[FixSite]] = defaultdict(list)
        saving = {label for stake in self.scans for label in stake.pattern.rows}
        for site in sorted(self._case.patterns.sites, key=_specific_first):
            if not _is_general(site) or saving.isdisjoint(site.rows):
                sites[site.kind].append(site)
        kinds = []
        for alike in sites.values():
            taken, stakes = set(self.explained), []
            for site in alike:
                if (stake := self._stake_of(site, taken)).fixes:
                    stakes.append(stake)
                    taken.update(site.rows)
            slowest_ms = max((stake.time_ms for stake in stakes), default=0)
            slight_ms = min(
                _SLIGHT_SHARE * (self._case.rows_ms or 0), _SLIGHT_OF_SLOWEST * slowest_ms
            )
            if notable := self._notable(x for x in stakes if x.time_ms >= slight_ms):
                kinds.append(SlowKind(notable, alike))
        return sorted(kinds, key=lambda kind: -kind.time_ms)

    def _stake_of(self, site: FixSite, taken: Collection[str]) -> Stake[FixSite]:
        rows = self._rows_of(site.rows, taken)
        whole_ms = time_ms = self._time_of(rows)
        if not site.has_products and site.has_other_products:
            time_ms = sum(x.time_ms for row in rows for x in row.kernels if _is_light(x))
        peak_ms = self._time_at_peak(rows) if time_ms and time_ms == whole_ms else None
        reached = None if peak_ms is None else peak_ms / time_ms
        fixes = [fix for fix in site.fixes if _may_help(fix, reached)]
        return Stake(site, rows, time_ms, _by_promise(fixes), peak_ms)

    def _time_at_peak(self, rows: Sequence[Row]) -> float | None:
        """The time in the model counts, since a layer may be slow only there, as in a loop."""
        peak_ms = 0.0
        for row in rows:
            if time_ms := fixable_ms(self._case, row):
                timed = replace(row, alone=Timing(median_ms=time_ms), on_floor=None)
                place = self._roofline.place_of(timed)
                if place.share is None:
                    return None
                peak_ms += time_ms if place.bound == LAUNCH else min(place.share, 1) * time_ms
        return peak_ms


def fixable_ms(case: Case, row: Row) -> float:
    """The row's time without its communication, which no rule changes."""
    return (case.time_of(row) or 0) - (row.comm_exposed_ms or 0)


def has_enough_samples(case: Case) -> bool:
    return (case.whole_model.samples or FEWEST_SAMPLES) >= FEWEST_SAMPLES


def with_fixes(case: Case) -> Case:
    """A case from a CSV has no patterns, and keeps the fixes that the file names."""
    if not case.patterns.sites:
        return case
    names = {label: fix.name for label, fix in Diagnosis(case).fixes().items()}
    return replace(case, rows=[replace(row, fix=names.get(row.label)) for row in case.rows])


def _is_light(kernel: Kernel) -> bool:
    return bool(kernel.launches) and not (is_product(kernel) or kernel.collective)


def _is_modest(fix: Fix) -> bool:
    return fix.usual_gain < _MODEST_GAIN or not (fix.is_timed_alone or fix.saves_flops)


def _may_help(fix: Fix, reached: float | None) -> bool:
    """`reached` is the part of the device's peak that the rows reach."""
    if fix.saves_flops:
        return True
    if reached is None:
        return fix.usual_gain >= _SURE_GAIN
    return reached < (_FAR_FOR_MODEST if _is_modest(fix) else FAR_BELOW)


def _by_promise(fixes: Iterable[Fix]) -> list[Fix]:
    return sorted(dict.fromkeys(fixes), key=lambda fix: (not fix.is_exact, -fix.usual_gain))


def _is_general(site: FixSite) -> bool:
    """Whether the site is a whole loop or block, which may hold other sites."""
    return not any(fix.is_timed_alone or fix.saves_flops for fix in site.fixes)


def _specific_first(site: FixSite) -> tuple[bool, float]:
    return _is_general(site), -max((fix.usual_gain for fix in site.fixes), default=0)
