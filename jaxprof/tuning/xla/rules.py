"""Computes layers another way: each distinct layer with the rule that is fastest for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxprof.errors import plural
from jaxprof.results.tuning import FASTER
from jaxprof.rewriting.rule import Rule
from jaxprof.tuning.bench import Rejected
from jaxprof.tuning.change import ORIGINAL, Change, combination
from jaxprof.tuning.search import Search, Tried
from jaxprof.tuning.xla.outline import PREPARE, Race, RaceResult, RacingBench, RuleSite, XlaOutline

NAME = "rules"
PREPARED_WEIGHTS = Change(
    "prepared weights",
    "Work that depends only on the weights, such as a transpose, a cast or a batch norm's scale, "
    "is done once, ahead of the calls.",
    settings={PREPARE: True},
    rules=["prepared_weights"],
)
# As shares of the model's time, less what is already saved: the least that a layer must take to be
# timed alone, and the least that a rule must save, or could save, to be tried in the whole model.
_LEAST_LAYER, _LEAST_SAVED, _LEAST_UNTIMED = 0.004, 0.015, 0.05
_LEAST_SPEEDUP = 1.1  # of a layer alone
# A rule that other layers have already chosen wins if it is this near, as fewer rules are simpler.
_AS_GOOD = 1.08
_PART_FOR_RACES = 0.5  # of the time that is left for experiments


@dataclass
class _Choices:
    """The layers that one rule won, and the share of the model's time that this should save."""

    sites: list[RuleSite]
    saved: float = 0.0


def share_at_stake(search: Search[XlaOutline]) -> float:
    labels = {label for site in search.outline.rule_sites for label in site.labels}
    return _share_of(search, labels | set(search.outline.layers_with_weights_work))


def run(search: Search[XlaOutline]) -> None:
    outline, count = search.outline, len(search.tried)
    if outline.rules_failure:
        return search.leave_out(f"they could not read the program ({outline.rules_failure})")
    if outline.calling.carried and not search.case.has_backward:
        search.leave_out(
            "weights that share `variables` with a cache cannot be prepared. Tune a function that "
            "takes the two apart"
        )
    if not (outline.rule_sites or outline.layers_with_weights_work):
        return search.leave_out("no rewrite rule applies to the model's operations")
    if search.limits.max_error is None:
        inexact = {x.words for site in outline.rule_sites for x in site.rules if not x.is_exact}
        for words in sorted(inexact):
            search.leave_out(f"more than rounding may differ with {words}, so give --max-error")
    if search.miss_of(outline.original):
        offers = [(site, _allowed(search, site.rules)) for site in outline.rule_sites]
        for rule, sites in _by_rule(search, offers).items():
            if rule.saves_memory:
                search.attempt(_change(search, rule, sites))
    if search.case.out_of_memory:
        return
    parts, untimed = choose_for_each_layer(search, ORIGINAL)
    attempt_together(search, parts)
    for rule, sites in _by_rule(search, untimed).items():
        if sites := [x for x in sites if _share_of(search, x.labels) >= _LEAST_UNTIMED]:
            search.attempt(_change(search, rule, sites))
    if len(search.tried) == count:
        search.leave_out("no rule was faster for a layer with a significant share of the time")


def choose_for_each_layer(
    search: Search[XlaOutline], base: Change
) -> tuple[list[Change], list[tuple[RuleSite, Sequence[Rule]]]]:
    """Times layers alone, with the options of `base`, those that take longest first.

    Gives a change for each rule that won some, and the rules that only the whole model can judge.
    """
    won: dict[Rule, _Choices] = {}
    untimed: list[tuple[RuleSite, Sequence[Rule]]] = []
    failed: set[Rule] = set()
    left, stops_at_s = 1.0, (1 - _PART_FOR_RACES) * search.left_s()
    shares = {site: _share_of(search, site.labels) for site in search.outline.rule_sites}
    for site in sorted(shares, key=lambda site: -shares[site]):
        rules = [rule for rule in _allowed(search, site.rules) if rule.is_timed_alone]
        untimed.append((site, [x for x in _allowed(search, site.rules) if x not in rules]))
        if not rules or shares[site] < _LEAST_LAYER * left:
            continue
        if search.left_s() < stops_at_s:
            search.ran_out_of_time("timing the rules on every layer")
            break
        result = _race(search, site, rules, base)
        for rule in (x for x in rules if x.name in result.failures and x not in failed):
            failed.add(rule)
            failure = Rejected(result.failures[rule.name])
            search.tried.append(search.reject(_change(search, rule, [site]), failure))
        if not result.speedups and not result.failures:
            untimed.append((site, rules))
        elif winner := _winner(rules, result.speedups, won):
            saved_ms = result.saved_ms[winner.name] * site.calls
            saved = min(saved_ms / (search.case.model_ms or saved_ms), shares[site])
            choices = won.setdefault(winner, _Choices([]))
            choices.sites.append(site)
            choices.saved += saved
            left = max(left - saved, 0.05)
    ranked = sorted(won, key=lambda rule: -won[rule].saved)
    worthwhile = [rule for rule in ranked if won[rule].saved >= _LEAST_SAVED * left]
    parts = [_change(search, rule, won[rule].sites) for rule in worthwhile]
    # The layers were timed without their work on the weights, some of which is a rule's own.
    has_work = parts or search.outline.layers_with_weights_work
    if has_work and search.outline.fixed_weights is not None:
        parts.append(PREPARED_WEIGHTS)
    return parts, untimed


def attempt_together(
    search: Search[XlaOutline], parts: Sequence[Change], base: Tried | None = None
) -> None:
    """All parts at once reach the gain soonest. One at a time, they show which is at fault."""

    def helps(change: Change) -> bool:
        if not base:
            return search.attempt(change).candidate.verdict == FASTER
        both = base.change.plus(change)
        return bool(both and search.improves(search.attempt(both, rival=base), base))

    if parts and not helps(combination(parts)):
        for part in parts:
            helps(part)


def _race(
    search: Search[XlaOutline], site: RuleSite, rules: Sequence[Rule], base: Change
) -> RaceResult:
    race = Race(site.layer, site.shape, [rule.name for rule in rules], base.compiler_options)
    try:
        return search.ask(f"rules on {site.labels[0]}", RacingBench.race, race)
    except Rejected as failure:  # A crash does not say whose it was.
        return RaceResult(failures=dict.fromkeys(race.rules, str(failure)))


def _winner(
    rules: Sequence[Rule], speedups: Mapping[str, float], won: Mapping[Rule, Any]
) -> Rule | None:
    faster = [rule for rule in rules if speedups.get(rule.name, 0) >= _LEAST_SPEEDUP]
    return max(faster, key=lambda x: speedups[x.name] * (_AS_GOOD if x in won else 1), default=None)


def _allowed(search: Search[XlaOutline], rules: Sequence[Rule]) -> list[Rule]:
    return [rule for rule in rules if rule.is_exact or search.limits.max_error is not None]


def _by_rule(
    search: Search[XlaOutline], offers: Sequence[tuple[RuleSite, Sequence[Rule]]]
) -> dict[Rule, list[RuleSite]]:
    """Each rule with the sites that it is offered for, those that could save most first."""
    found: dict[Rule, list[RuleSite]] = {}
    for site, rules in offers:
        for rule in rules:
            found.setdefault(rule, []).append(site)

    def could_save(rule: Rule) -> float:
        labels = {label for site in found[rule] for label in site.labels}
        return _share_of(search, labels) * (1 - 1 / rule.usual_gain)

    return {rule: found[rule] for rule in sorted(found, key=could_save, reverse=True)}


def _change(search: Search[XlaOutline], rule: Rule, sites: Sequence[RuleSite]) -> Change:
    count, kinds = sum(site.count for site in sites), {site.kind for site in sites}
    where = plural(count, kinds.pop() if len(kinds) == 1 else "operation")
    settings: dict[str, Any] = {site.setting: rule.name for site in sites}
    if rule.needs_prepared_weights:
        settings[PREPARE] = True
    options = search.outline.options_to_keep_barriers() if rule.keeps_barriers else {}
    needs = " It needs a compiler option that keeps XLA's barriers." if options else ""
    return Change(
        f"{rule.words} for {where}",
        f"{rule.reason}{needs} To do this by hand: {rule.by_hand[0].lower()}{rule.by_hand[1:]}",
        compiler_options=options,
        settings=settings,
        is_for_memory=rule.saves_memory and search.limits.max_memory is not None,
        rules=[rule.name],
    )


def _share_of(search: Search[XlaOutline], labels: Collection[str]) -> float:
    """A fused layer's time may be in another's row, so its time alone counts if that is more."""
    case = search.case
    rows = (row for row in case.rows if row.label in labels)
    time_ms = sum(max(case.time_of(row) or 0, row.alone.typical_ms or 0) for row in rows)
    return min(time_ms / case.model_ms, 1.0) if case.model_ms and case.rows_ms else 1.0


def best_of_rules(search: Search[XlaOutline]) -> Tried | None:
    """The fastest change so far that has rules and meets the limits."""
    found = [x for x in search.tried if x.change.rules and x.candidate.verdict == FASTER]
    return max(found, key=lambda each: each.candidate.speedup or 0, default=None)
