"""A sustained run's schedule, figures and words, with calls whose times are known."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support.commands import jaxprof as command
from support.runs import row, run_of, saved, small_run, steady, timing
from support.sustained import heating, log_of

import jaxprof
from jaxprof.analysis.hot_layers import aftermath
from jaxprof.analysis.views import View
from jaxprof.backends.sustained import CpuReadings
from jaxprof.hosts.replies import ClockSpeed, Condition, SensorReading
from jaxprof.importers.formats import import_text
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen


def run_with(log, after=None):
    run = small_run()
    return replace(run, cases=[log.added_to(run.cases[0], after)])


def words(run):
    return " ".join(run.render().split())


def test_a_stall_counts_for_each_input_that_it_held_up_and_the_schedule_stays():
    starts = []

    def seconds(now):
        starts.append(now)
        return 1.03 if len(starts) == 51 else 0.01

    run = run_with(log_of(seconds, rate=10, duration_s=30))
    found = run.cases[0].sustained
    # Input 50 ends at 6.03 s. 51 to 59 are dropped, and 60 starts at once and is in time.
    assert starts[49:53] == pytest.approx([4.9, 5.0, 6.03, 6.1])
    assert (found.calls.samples, found.missed, found.dropped) == (291, 10, 9)
    assert (found.calls.p99_ms, found.calls.max_ms) == (pytest.approx(10, rel=0.003), 1030)
    waits = [1030, *range(940, 39, -100), *[10] * 289]
    assert found.responses.p99_ms == pytest.approx(np.percentile(waits, 99), rel=0.003)
    assert "10 of 300 (3.3%): 1 late call and 9 dropped inputs" in words(run)
    (failure,) = jaxprof.compare(run, budget="50ms").failures
    assert "ms (p99, from when an input is due), and the budget is 50.0 ms" in failure


def test_a_model_that_is_too_slow_misses_every_deadline_and_still_ends_in_time():
    found = run_with(log_of(lambda now: 0.25, rate=10, duration_s=10)).cases[0].sustained
    assert found.missed == found.responses.samples == 100 and found.duration_s < 10.5


def test_an_hour_is_small_and_keeps_its_quantiles_and_its_longest_call():
    rng, times_ms = random.Random(0), []

    def seconds(now):
        times_ms.append(rng.lognormvariate(4, 0.7))
        return times_ms[-1] / 1000

    run = run_with(log_of(seconds, None, 3600, heating(600)))
    found = jaxprof.load(saved(run, "hour.json")).cases[0].sustained
    assert len(run.render("json")) < 300_000 and len(found.periods) == 600
    assert sum(each.calls for each in found.periods) == found.calls.samples == len(times_ms)
    quantiles = found.calls.median_ms, found.calls.p99_ms
    assert quantiles == pytest.approx(np.percentile(times_ms, [50, 99]), rel=0.0026)
    assert found.calls.max_ms == pytest.approx(max(times_ms), abs=1e-5) and found.missed is None


def test_throttling_has_its_start_its_cost_and_its_curves():
    run = run_with(log_of(lambda now: 0.02 if now < 240 else 0.0401, 30, 600, heating(240)))
    shown = words(run)
    assert "began at 4 min, at 85.0 °C, by thermal throttling; 60% of the run" in shown
    assert re.search(r"median call 20.0 ms to 40.1 ms \(\+10[01]%\); p99 20.0 ms to 40.1 ms", shown)
    assert "missed while it lasted, and 0 before" in shown
    assert f"Median call {'▁' * 16}{'█' * 24} 20.0 ms to 40.1 ms" in shown
    assert render_profile(run, "table", View(), Screen(80, unicode=False)).isascii()

    lines = [
        command("show", saved(x, "run.json"), "--format=csv").rows[0]
        for x in (run, import_text(run.render("csv"), "run.csv"))
    ]
    names = "model_p99_ms", "model_max_ms", "missed_deadlines", "throttled_at_s"
    for line in lines:
        assert [float(line[x]) for x in names] == pytest.approx([40.1, 40.1, 10800, 240], rel=0.003)
    assert "Throttling began at 4 min" in " ".join(command("show", "run.json").out.split())


def test_what_no_sensor_and_too_few_calls_can_show_is_unknown():
    run = run_with(log_of(lambda now: 0.01, 10, 9.9))
    shown = words(run)
    assert "p99 needs 100 samples" in shown and "Throttling unknown" in shown
    assert "no sensor could be read: CPU clock, Temperature, Power, Memory" in shown
    assert command("show", saved(run, "run.json"), "--format=csv").rows[0]["model_p99_ms"] == ""
    done = command("compare", "run.json", "--budget=1s")
    assert done.code == 2 and "needs 100 calls, and this run has 99" in done.err
    hot = run_with(log_of(lambda now: 0.01, 10, 20, lambda s: replace(heating(1)(9), at_s=s)))
    assert "began before the run" in words(hot) and "Its cost unknown" in words(hot)


@pytest.mark.parametrize(("count", "p99"), [(99, ""), (100, "99.01")])
def test_any_run_has_the_models_p99_once_it_has_the_samples(count, p99):
    run = run_of([row(0, "a", steady(1))], whole_model=timing(*range(1, count + 1)))
    (line,) = command("show", saved(run, "run.json"), "--format=csv").rows
    assert (line["model_p99_ms"], line["model_max_ms"]) == (p99, str(count))
    assert line["missed_deadlines"] == ""
    assert ("p99 99.0 ms, longest 100 ms" if p99 else "p99 needs 100 samples") in words(run)


def test_only_a_layer_that_is_clearly_slower_is_named_and_heat_only_if_a_sensor_shows_it():
    def case_of(**times):
        return run_of([row(i, *each) for i, each in enumerate(times.items())]).cases[0]

    cold = case_of(conv=steady(4), same=steady(4), noisy=steady(4), tiny=steady(0.01))
    hot = case_of(conv=steady(8), same=steady(4.2), noisy=timing(3, 4, 5, 9, 12), tiny=steady(0.03))
    found = aftermath(cold, hot)
    assert [each.layer for each in found.slower] == ["conv"]
    heated, unread = (
        words(run_with(log_of(lambda now: 0.1, 5, 20, x), found)) for x in (heating(9), None)
    )
    assert "slower when hot" in heated and "conv 4.00 ms 8.00 ms +100%" in heated
    assert "when hot" not in unread and "other work on it may be the cause" in unread


def test_an_event_throttles_only_its_reading_and_a_lowered_limit_all_until_it_is_raised():
    readings = CpuReadings()

    def causes(most_khz, events):
        state = Condition([ClockSpeed(None, 500, most_khz)], None, None, {"over-current": events})
        return readings.of(SensorReading(1, state, None, None, None)).slowed_by

    found = [causes(*each) for each in [(900, 7), (900, 8), (600, 8), (600, 8), (900, 8)]]
    assert found == [[], ["over-current"], *[["a lowered clock limit"]] * 2, []]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--rate=0", "--rate cannot be '0'"),
        ("--rate=nan", "--rate cannot be 'nan'"),
        ("--rate=1e6", "back to back"),
        ("--duration=10ms", "as in 90s or 5m"),
        ("--duration=999h", "up to 168h"),
        ("--duration=1m --repeat=2", "cannot be combined with --repeat"),
        ("--rate=30 --largest=batch --budget=1s", "cannot be combined with --largest"),
        ("--rate=30 --against=HEAD", "cannot be combined with --against"),
        ("--rate=30 --duration=3s --budget=1s", "Give --duration 4s or more"),
        ("--rate=30 --budget=0ms", "--budget cannot be 0"),
    ],
)
def test_a_run_that_cannot_be_made_or_judged_is_refused_at_once(options, said):
    done = command("layers", "squeezenet", *options.split())
    assert done.code == 2 and said in done.err, done.err
