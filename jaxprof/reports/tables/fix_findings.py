"""Sentences that name a cause of lost time in the program, and what to try."""

from collections.abc import Iterator, Sequence

from jaxprof.analysis.fixes import Diagnosis, SlowKind, Stake, fixable_ms
from jaxprof.analysis.roofline import FAR_BELOW
from jaxprof.errors import first_few, plural
from jaxprof.reports import units
from jaxprof.reports.sheet import Finding
from jaxprof.results.patterns import Fix, FixSite, MappedSwitch, Promotion, SavingScan
from jaxprof.results.profile import BACKWARD, Case, Row, total

_MOST_KINDS, _MOST_FIXES, _MOST_NAMED = 3, 2, 3
# From this ratio of a layer's time in the model to its time alone, the ratio is worth saying.
_MUCH_SLOWER = 3


def fix_findings(case: Case, diagnosis: Diagnosis) -> Iterator[tuple[str, Finding]]:
    """Each finding with its topic, which is the same for the like findings of other cases."""
    if diagnosis.promotions:
        yield "promotion", _promotion(case, diagnosis.promotions)
    if diagnosis.switches:
        yield "switch", _switch(case, diagnosis.switches)
    for kind in diagnosis.kinds[:_MOST_KINDS]:
        yield f"site of a {kind.stakes[0].pattern.kind}", _slow_kind(case, kind)
    if diagnosis.scans:
        yield "saving scan", _saving_scan(case, diagnosis.scans)


def _slow_kind(case: Case, kind: SlowKind) -> Finding:
    sites = [stake.pattern for stake in kind.stakes]
    rows = _slowest_first(case, kind)
    places = _places(case, sites)
    count, of_all = len(places), len(_places(case, kind.sites))
    subject = f"The {sites[0].kind if count == 1 else plural(count, sites[0].kind)}"
    if count < of_all:
        subject = f"{count} of the {plural(of_all, sites[0].kind)}"
    takes = "takes" if count == 1 else "take"
    if any(site.has_products and site.has_other_products for site in sites):
        takes += " up to"
    text = f"{subject} {takes} {_part_of_model(case, kind.time_ms)}"
    if {row.direction for row in rows} > {BACKWARD}:
        text += " in both passes"
    peak_ms = total(stake.peak_ms for stake in kind.stakes)
    if peak_ms is not None and peak_ms < FAR_BELOW * kind.time_ms:
        text += f", at {units.share_of_peak(peak_ms / kind.time_ms)} of the peak"
    text += f": {_name_places(places, rows)}."
    if sites[0].has_products:
        text += _slower_in_loop(rows, kind.time_ms)
    best = [stake.fixes[0] for stake in kind.stakes]
    return _with_fixes(case, kind.time_ms, text, [*best, *kind.stakes[0].fixes])


def _slowest_first(case: Case, kind: SlowKind) -> list[Row]:
    """A row may also hold work that is no part of the pattern, which does not count."""
    times = [
        (min(fixable_ms(case, row), stake.time_ms), row)
        for stake in kind.stakes
        for row in stake.rows
    ]
    return [row for _, row in sorted(times, key=lambda pair: -pair[0])]


def _places(case: Case, sites: Sequence[FixSite]) -> list[set[str]]:
    """The labels of each place's rows. A place's backward pass is not another place."""
    rows = {row.label: row for row in case.rows}
    places = [[rows[x] for x in place if x in rows] for site in sites for place in site.places]
    forward = [place for place in places if any(row.direction != BACKWARD for row in place)]
    found = [{row.label for row in place} for place in forward]
    by_layer = {row.layer: own for own, place in zip(found, forward, strict=True) for row in place}
    for place in places:
        if place and all(row.direction == BACKWARD for row in place):
            if place[0].layer not in by_layer:
                found.append(by_layer.setdefault(place[0].layer, set()))
            by_layer[place[0].layer].update(row.label for row in place)
    return found


def _name_places(places: Sequence[set[str]], rows: Sequence[Row]) -> str:
    """Names each place by the first of `rows` that it has, so the list agrees with the count."""
    names: list[str] = []
    unnamed = list(places)
    for row in rows:
        others = [place for place in unnamed if row.label not in place]
        if len(others) < len(unnamed) and len(names) < _MOST_NAMED:
            names.append(row.label)
            unnamed = others
    return ", ".join(names) + (f" and {len(unnamed)} more" if unnamed else "")


def _slower_in_loop(rows: Sequence[Row], time_ms: float) -> str:
    alone_ms = total(row.alone_ms for row in rows)
    is_in_loop = all((row.calls or 0) > 1 for row in rows)
    if not (is_in_loop and alone_ms and time_ms > _MUCH_SLOWER * alone_ms):
        return ""
    return f" That is {time_ms / alone_ms:.0f} times as long in the loop as alone."


def _promotion(case: Case, stakes: Sequence[Stake[Promotion]]) -> Finding:
    first, time_ms = stakes[0].pattern, sum(stake.time_ms for stake in stakes)
    count = sum(len(stake.rows) for stake in stakes)
    what = f"its {first.dtype} weights" if first.is_of_weights else first.dtype
    text = f"{first.row}{_at(first.source)} promotes {what} to float64"
    if others := [stake.pattern.row for stake in stakes[1:]]:
        text += f", as {'does' if len(others) == 1 else 'do'} {first_few(others)}"
    rows = "row that then computes" if count == 1 else f"{count} rows that then compute"
    text += f". The {rows} in float64 {'takes' if count == 1 else 'take'} "
    advice = "use a Python number in place of a NumPy one there, or cast the other operand"
    if first.is_of_weights:
        advice = "cast that layer's input"
    text += f"{_part_of_model(case, time_ms)}. If that is not meant, {advice} to {first.dtype}."
    return Finding(time_ms / (case.rows_ms or 1), text)


def _switch(case: Case, stakes: Sequence[Stake[MappedSwitch]]) -> Finding:
    first, time_ms = stakes[0].pattern, sum(stake.time_ms for stake in stakes)
    subject = f"all {first.branches} branches of the switch"
    if first.branches == 2:
        subject = "both branches of the cond"
    others = f", as do those of {len(stakes) - 1} more" if len(stakes) > 1 else ""
    text = (
        f"Under vmap, {subject}{_at(first.source)} run for every example{others}. "
        f"They take {_part_of_model(case, time_ms)}."
    )
    if not stakes[0].fixes:
        text += " With `jax.lax.map` in place of `vmap`, only the chosen branch runs."
    return _with_fixes(case, time_ms, text, stakes[0].fixes)


def _saving_scan(case: Case, stakes: Sequence[Stake[SavingScan]]) -> Finding:
    time_ms = sum(stake.time_ms for stake in stakes)
    saved = units.byte_count(sum(stake.pattern.saved_bytes for stake in stakes))
    verb = f"and {len(stakes) - 1} more save" if len(stakes) > 1 else "saves"
    text = (
        f"The scan{_at(stakes[0].pattern.source)} {verb} {saved} of activations for the backward "
        "pass"
    )
    if time_ms >= 0.01 * (case.rows_ms or 0):
        text += f", and copying them takes {_part_of_model(case, time_ms)}, in (layout)"
    text += "."
    if not stakes[0].fixes:
        text += " With `jax.checkpoint` on the scan's body, they are computed again instead."
    return _with_fixes(case, time_ms, text, stakes[0].fixes)


def _with_fixes(case: Case, time_ms: float, text: str, fixes: Sequence[Fix]) -> Finding:
    share = time_ms / (case.rows_ms or 1)
    if not fixes:
        return Finding(share, text)
    words = dict.fromkeys(x.words if x.is_exact else f"{x.words} (with --max-error)" for x in fixes)
    by_hand = fixes[0].by_hand[:1].lower() + fixes[0].by_hand[1:]
    return Finding(share, text, ", or ".join(list(words)[:_MOST_FIXES]), f"By hand: {by_hand}")


def _part_of_model(case: Case, time_ms: float) -> str:
    return f"{time_ms / (case.rows_ms or 1):.0%} ({units.duration(time_ms)})"


def _at(source: str | None) -> str:
    return f" at {source}" if source else ""
