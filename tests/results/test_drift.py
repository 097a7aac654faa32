"""Rows against the model on a machine that drifts. All times here are made up."""

import random
from dataclasses import replace

import pytest
from support.runs import row, steady

from jaxprof.analysis.difference import interval
from jaxprof.attribution.tracing_slowdown import without_cost_of_events
from jaxprof.results.drift import without_drift
from jaxprof.results.pooling import pool_cases
from jaxprof.results.profile import CALL_ROW, Case, Kernel, Row, Tracing
from jaxprof.results.sampling import Sampling
from jaxprof.results.timing import Burst, Timing

CALL_MS = 0.5


def in_rounds(samples):
    return Timing.of(
        [Burst(0, n, samples[10 * n : 10 * n + 10]) for n in range(len(samples) // 10)]
    )


def drifting_case(seed, bias=1.0):
    """A model of 10 ms, on a machine that is 40% slower for about half of the time."""
    rng, is_slow, calls = random.Random(seed), False, []
    for _ in range(100):
        is_slow ^= rng.random() < 0.07
        calls.append((14 if is_slow else 10) * rng.lognormvariate(0, 0.02))
    traced = [bias * each - CALL_MS for each in calls[1::2]]
    rows = []
    for index, share in enumerate((0.25, 0.75)):
        own = in_rounds([share * each for each in traced])
        times = {"in_model_ms": own.median_ms, "kernels": [Kernel("k", "dot", own.median_ms)]}
        rows.append(row(index, f"layer{index}", Timing(), in_model=own, **times))
    rows.append(Row(2, CALL_ROW, "dispatch", in_model_ms=CALL_MS, in_model=steady(CALL_MS)))
    tracing = Tracing(50, in_rounds(calls[1::2]), is_paired=True)
    return Case(rows, whole_model=in_rounds(calls[::2]), tracing=tracing)


@pytest.mark.parametrize("bias", [0.9, 1.0, 1.04])
def test_drift_cancels_and_an_error_of_the_rows_stays(bias):
    measured = [drifting_case(seed, bias) for seed in range(200)]
    assert max(abs(1 + case.excess - bias) for case in measured) > 0.1
    cases = list(map(without_drift, measured))
    assert max(abs(1 + case.excess - bias) for case in cases) < 0.02
    bounds = list(map(interval, cases))
    assert sum(low <= bias - 1 <= high for low, high in bounds) >= 180
    assert bias == 1 or sum(low <= 0 <= high for low, high in bounds) < 10


def test_shares_samples_and_the_call_stay_as_measured():
    measured = max(map(drifting_case, range(50)), key=lambda case: abs(case.excess))
    first, second, call = (case := without_drift(measured)).rows
    assert second.in_model_ms == pytest.approx(3 * first.in_model_ms)
    assert first.kernels[0].time_ms == first.in_model_ms != measured.rows[0].in_model_ms
    assert first.in_model == measured.rows[0].in_model and call == measured.rows[2]
    assert without_drift(case).in_model_ms == pytest.approx(case.in_model_ms)


def test_calls_that_were_not_paired_are_left_alone():
    case = drifting_case(0)
    case = replace(case, tracing=replace(case.tracing, is_paired=False))
    assert without_drift(case) is case


def test_processes_are_paired_each_with_itself():
    pooled = pool_cases([without_drift(drifting_case(seed, 1.04)) for seed in range(4)])
    assert without_drift(pooled).excess == pytest.approx(0.04, abs=0.005)


@pytest.mark.parametrize(("most_ms", "excess"), [(2.0, 0), (0.5, 0.2)])
def test_only_what_a_profiler_can_add_to_its_events_is_taken_out(most_ms, excess):
    case = without_cost_of_events(without_drift(drifting_case(0, bias=1.2)), most_ms)
    assert case.excess == pytest.approx(excess, abs=0.01)
    assert bool(case.rows[0].in_model_estimated) == (excess == 0)


def test_sampling_goes_on_while_the_pairs_disagree():
    rng, untraced = random.Random(0), in_rounds([10.0] * 50).bursts
    noisy = in_rounds([10 * rng.lognormvariate(0, 0.2) for _ in range(50)]).bursts
    assert Sampling().is_done(4, untraced, [], untraced)
    assert not Sampling().is_done(4, untraced, [], noisy)
    assert Sampling().is_done(11, untraced, [], noisy)
    assert Sampling(runs=50).is_done(4, untraced, [], noisy)
