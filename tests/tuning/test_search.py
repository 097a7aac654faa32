"""What `tune` makes of its trials. A bench of made-up times stands in for the device."""

import csv
import io
import json
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
from support.runs import small_run

from jaxprof.errors import RequestError
from jaxprof.request import parse_request
from jaxprof.results.timing import Burst, Timing
from jaxprof.runner.new_run import ModelFacts
from jaxprof.runner.plan import plan
from jaxprof.tuning import session
from jaxprof.tuning.bench import Advice, Effort, Rejected, Trial, in_alternation
from jaxprof.tuning.change import Change, combination
from jaxprof.tuning.comparability import Comparability
from jaxprof.tuning.options import Limits
from jaxprof.tuning.registry import TUNERS
from jaxprof.tuning.search import fewest
from jaxprof.tuning.source_code import Edit
from jaxprof.workers.worker import WorkerOverdue

EDIT = Edit(None, 0, 1, "x")


@dataclass
class MadeUp:
    """The bench, its outline and the one experiment. Each option has (speed-up, error, MB)."""

    effects: dict
    noise: float = 0.0
    lucky: str | None = None  # faster by half, but only the first time
    timed: list = field(default_factory=list)
    generator: random.Random = field(default_factory=lambda: random.Random(0))
    NAME, rounding, original, random = "made up", 1e-4, Trial(100 * 10**6, 0.0), ("weights",)
    comparability, checked_batch = Comparability(), None

    def run(self, search):
        for name in self.effects:
            search.attempt(Change(name, compiler_options={name: 1}))

    def profile(self, change):
        return small_run().cases[0], ModelFacts("net", {})

    def prepare(self, can_run):
        return self

    def advice(self, change):
        return Advice(f"options = {dict(change.compiler_options)}\n")

    def trial(self, change, effort):
        speedup, error, memory = 1.0, 0.0, 100
        for name in change.compiler_options:
            if isinstance(effect := self.effects[name], BaseException):
                raise effect
            speedup, memory = speedup * effect[0], memory + effect[2]
            error = None if None in (error, effect[1]) else error + effect[1]
        speedup *= 1.5 if change.words == self.lucky and change.words not in self.timed else 1
        self.timed.append(change.words)

        def turn(ms):
            return lambda: [ms * self.generator.lognormvariate(0, self.noise)]

        return Trial(memory * 10**6, error, in_alternation(turn(10), turn(10 / speedup), effort))

    def close(self):
        pass


@pytest.fixture
def tune(monkeypatch):
    def tuned(bench, **limits):
        tuner = SimpleNamespace(
            open_bench=lambda *_: bench, experiment=lambda name: bench, experiments=["one"]
        )
        monkeypatch.setitem(TUNERS, "xla", tuner)
        (spec,) = plan(parse_request(abs))
        return session.run_search(spec, Limits(**limits), lambda *_: None)[0]

    return tuned


def test_those_that_help_are_combined_and_the_combination_is_timed_again(tune):
    effects = {"a": (1.5, 0, 0), "b": (1.2, 0, 0), "slow": (0.7, 0, 0), "wrong": (9, 0.5, 0)}
    bench = MadeUp({"broken": Rejected("it failed: no"), **effects})
    result = tune(bench)
    assert result.best.change == "a; b" and bench.timed[-2:] == ["a; b", "a; b"]
    assert result.best.speedup == pytest.approx(1.8) and result.best.low < 1.8 < result.best.high
    assert [(each.change, each.verdict) for each in result.candidates] == [
        *(("a; b", "faster"), ("a", "faster"), ("b", "faster"), ("slow", "slower")),
        *(("wrong", "rejected"), ("broken", "rejected")),
    ]
    text = result.render()
    assert "#5 rejected: its error is more than rounding explains, 1e-4." in text
    assert "#6 rejected: it failed: no." in text and "* From synthetic weights" in text
    assert "\noptions = {'a': 1, 'b': 1}\n" in text and "```python" in result.render("md")
    best = json.loads(result.render("json"))["best"]
    assert best.keys() >= {
        "change",
        "keep_float",
        "speedup",
        "low",
        "high",
        "error",
        "memory_bytes",
    }
    assert best["compiler_options"] == {"a": 1, "b": 1}
    rows = list(csv.DictReader(io.StringIO(result.render("csv"))))
    assert [row["best"] for row in rows] == ["true", *["false"] * 5] and not rows[-1]["speedup"]


def test_a_part_that_adds_nothing_is_left_out_of_the_winner(tune):
    class AllAtOnce(MadeUp):
        def run(self, search):
            search.attempt(combination(Change(x, compiler_options={x: 1}) for x in self.effects))

    effects = {"idle": (1, 0, 0), "a": (3, 0, 0), "harmful": (0.8, 0, 0), "b": (1.2, 0, 0)}
    best = tune(AllAtOnce(effects)).best
    assert best.change == "a; b" and best.speedup == pytest.approx(3.6)


def test_a_part_that_won_by_luck_is_timed_again_and_left_out(tune):
    class LuckyPairs(MadeUp):
        def run(self, search):
            base = search.attempt(Change("a", compiler_options={"a": 1}))
            search.attempt(base.change.plus(Change("idle", compiler_options={"idle": 1})), base)

        def trial(self, change, effort):
            luck = 1.1 if change.words == "a; idle" else 1
            trial = super().trial(change, effort)
            pairs = [(before, after / luck) for before, after in trial.pairs_ms]
            return replace(trial, pairs_ms=pairs, rival_pairs_ms=[(luck, 1)] * 6)

    result = tune(LuckyPairs({"a": (3, 0, 0), "idle": (1, 0, 0)}))
    assert [each.change for each in result.candidates] == ["a", "a; idle"]
    assert result.best.change == "a"


@pytest.mark.parametrize(
    ("wants_module", "rule_speedup", "winner"),
    [(True, 1.9, "rule"), (True, 1.2, "edit"), (False, 2.1, "edit"), (False, 3, "rule")],
)
def test_of_two_alike_the_handier_wins(tune, wants_module, rule_speedup, winner):
    class Rivals(MadeUp):
        def run(self, search):
            clash = {"unroll": 1}, {"unroll": 2}
            search.attempt(Change("rule", None, {"rule": 1}, settings=clash[0], rules=["r"]))
            search.attempt(Change("edit", None, {"edit": 1}, [EDIT], settings=clash[1]))

    bench = Rivals({"rule": (rule_speedup, 0, 0), "edit": (2, 0, 0)})
    assert tune(bench, wants_module=wants_module).best.change == winner


@pytest.mark.parametrize(("page_faults", "processes"), [(0, 1), (10**6, 3)])
def test_a_model_whose_buffers_fault_is_searched_and_confirmed_in_new_processes(
    tune, page_faults, processes
):
    class Faulting(MadeUp):
        closed = 0

        def profile(self, change):
            case, facts = super().profile(change)
            burst = Burst(process=0, round=0, samples_ms=[10.0] * 5, page_faults=page_faults)
            return replace(case, whole_model=Timing.of([burst])), facts

        def close(self):
            self.closed += 1

    assert tune(bench := Faulting({"a": (2, 0, 0)})).best and bench.closed == processes


def test_a_lucky_winner_does_not_survive_its_second_timing(tune):
    result = tune(MadeUp({"a": (1, 0, 0), "b": (1, 0, 0)}, lucky="b"))
    assert result.best is None and result.meets_limits and "Nothing helped" in result.render()
    assert [each.verdict for each in result.candidates] == ["no clear gain"] * 2
    assert json.loads(result.render("json"))["best"] is None


def test_noise_alone_is_seldom_recommended(tune):
    bench = MadeUp(dict.fromkeys("abcdefgh", (1, 0, 0)), noise=0.15)
    assert sum(tune(bench).best is not None for _ in range(100)) <= 5


def test_a_memory_limit_is_met_even_at_a_cost_in_time(tune):
    bench = MadeUp({"fast": (1.5, 0, 0), "small": (0.5, 0, -50), "less": (1, 0, -10)})
    best = tune(bench, max_memory=55 * 10**6).best
    assert (best.change, best.verdict, best.memory_bytes) == ("small; fast", "slower", 50 * 10**6)


def test_a_limit_that_nothing_meets_gives_the_nearest(tune):
    result = tune(MadeUp({"small": (1, 0, -50), "less": (1, 0, -10)}), max_memory=10**6)
    assert not result.meets_limits and result.best is None
    assert result.nearest.memory_bytes == 40 * 10**6 and "Nothing meets" in result.render()


def test_an_interrupt_keeps_the_table_and_recommends_nothing(tune):
    result = tune(MadeUp({"a": (2, 0, 0), "b": KeyboardInterrupt(), "c": (3, 0, 0)}))
    assert result.partial and result.best is None
    assert [each.change for each in result.candidates] == ["a"]


@pytest.mark.parametrize("error", [None, float("nan")])
def test_a_change_that_could_not_be_checked_passes_no_limit(tune, error):
    effects = {"unchecked": (3, error, -90), "checked": (1.2, 0, 0)}
    result = tune(MadeUp(effects), max_error=0.5)
    assert result.best.change == "checked" and "not be checked" in result.candidates[1].reason
    result = tune(MadeUp(effects), max_error=0.5, max_memory=50 * 10**6)
    assert (result.best, result.nearest, result.meets_limits) == (None, None, False)


@pytest.mark.parametrize(
    ("effects", "limits"),
    [
        ({"a": (2, 0, 0)}, {"seconds": 1e-9}),
        ({"a": (2, 0, -50)}, {"seconds": 1e-9, "max_memory": 60 * 10**6}),
        ({"same": (1, 0, 0), "stopped": WorkerOverdue("it hung")}, {"seconds": 20}),
    ],
)
def test_a_search_that_ran_out_of_time_is_inconclusive_and_says_what_to_give(tune, effects, limits):
    result = tune(MadeUp(effects), **limits)
    text, found = result.render(), json.loads(result.render("json"))
    assert "inconclusive: it ran out of time. Give it --time 2m." in text
    assert "Not tried, made up: --time" in text
    assert "Nothing helped" not in text and "Nothing meets" not in text
    assert found["inconclusive"] and found["suggested_time_s"] == 120


def test_a_change_that_was_found_before_the_time_ran_out_is_still_recommended(tune):
    result = tune(MadeUp({"a": (2, 0, 0), "stopped": WorkerOverdue("it hung")}), seconds=20)
    assert result.best.change == "a" and "may have been missed: it ran out" in result.render()


@pytest.mark.parametrize("effects", [{}, {"broken": Rejected("it failed: no")}])
def test_a_search_that_could_try_nothing_is_inconclusive(tune, effects):
    text = tune(MadeUp(effects)).render()
    assert "inconclusive: no change could be tried" in text and "Nothing helped" not in text


def test_each_goes_first_in_every_other_pair():
    calls = []
    turns = (lambda name=name: calls.append(name) or [1.0] for name in "AB")
    in_alternation(*turns, Effort(4, 0))
    assert "".join(calls) == "ABBAABBA"


@pytest.mark.parametrize("guess", [1, 5, 40])
def test_the_fewest_that_are_enough(guess):
    found = [fewest(12, lambda count, least=least: count >= least, guess) for least in range(1, 14)]
    assert found == [*range(1, 13), None]


def test_limits_as_people_type_them():
    assert (
        Limits.of("1%", "16 GiB", "2m") == Limits.of(0.01, 2**34, 120) == Limits(0.01, 2**34, 120)
    )
    assert Limits.of(1e-5, "1.5gb", None) == Limits(1e-5, 1_500_000_000)
    for given in [("5", None, None), ("-1%", None, None), (None, "lots", None), (None, None, "0s")]:
        with pytest.raises(RequestError, match="--"):
            Limits.of(*given)
