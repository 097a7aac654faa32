"""Rewrites layers by tune's rules before they are converted."""

from collections.abc import Sequence

from jaxprof.errors import first_few
from jaxprof.results.tuning import FASTER
from jaxprof.rewriting.rule import Rule
from jaxprof.tuning.bench import shares_of
from jaxprof.tuning.change import Change
from jaxprof.tuning.search import Search, Tried
from jaxprof.tuning.tflite.outline import RULE_PREFIX, TFLiteOutline

NAME = "rules"
# Each try costs a conversion, so a rule's layers must take this share of the model's time.
_LEAST_SHARE = 0.05
_LEAST_SPEEDUP = 1.1  # of one place, for the rule to be tried there alone
_Places = Sequence[Sequence[str]]  # for each place that a rule fits, its layers


def share_at_stake(search: Search[TFLiteOutline]) -> float:
    return max((_could_save(search, rule) for rule in search.outline.rule_places), default=0.0)


def run(search: Search[TFLiteOutline]) -> None:
    outline = search.outline
    if outline.spec.model.tflite_file:
        return search.leave_out("a .tflite file cannot be rewritten")
    if outline.spec.edge.rules:
        return search.leave_out("--rule has chosen them")
    rules = [
        rule for rule, own in outline.rule_places.items() if _share(search, own) >= _LEAST_SHARE
    ]
    if not rules:
        return search.leave_out("no rule applies to a layer with a significant share of the time")
    for rule in sorted(rules, key=lambda rule: -_could_save(search, rule)):
        places = outline.rule_places[rule]
        everywhere = search.attempt(_change(rule, places, is_everywhere=True))
        gaining = [place for place in places if _gains(search, everywhere, place)]
        if len(gaining) < len(places) and _share(search, gaining) >= _LEAST_SHARE:
            rival = everywhere if everywhere.candidate.verdict == FASTER else None
            search.attempt(_change(rule, gaining, is_everywhere=False), rival)


def _gains(search: Search[TFLiteOutline], tried: Tried, layers: Sequence[str]) -> bool:
    if not (tried.trial and tried.trial.shares and tried.candidate.speedup):
        return False
    after = sum(tried.trial.shares.get(name, 0) for name in layers) / tried.candidate.speedup
    return _LEAST_SPEEDUP * after < _share(search, [layers])


def _share(search: Search[TFLiteOutline], places: _Places) -> float:
    shares = shares_of(search.case)
    return sum(shares.get(name, 0) for name in {name for place in places for name in place})


def _could_save(search: Search[TFLiteOutline], rule: Rule) -> float:
    return _share(search, search.outline.rule_places[rule]) * (1 - 1 / rule.usual_gain)


def _change(rule: Rule, places: _Places, is_everywhere: bool) -> Change:
    """Each layer is a setting too, so that two rules for one layer are never combined."""
    layers = list(dict.fromkeys(name for place in places for name in place))
    texts = [rule.name] if is_everywhere else [f"{rule.name}:{place[0]}" for place in places]
    settings: dict[str, object] = {f"rewritten {name}": rule.name for name in layers}
    settings[RULE_PREFIX + rule.name] = list(dict.fromkeys(texts))
    why = f"To do this by hand: {rule.by_hand[0].lower()}{rule.by_hand[1:]}"
    return Change(f"{rule.words} for {first_few(layers)}", why, settings=settings)
