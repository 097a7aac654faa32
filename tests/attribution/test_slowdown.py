"""Untraced times, shared among traced kernels. All times here are made up."""

from collections import Counter

import pytest

from jaxprof.attribution.breakdown import typical_call
from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.slowdown import (
    fit_gaps,
    fit_gaps_and_kernels,
    queued_gaps_ms,
    replayed_ms,
    scale_times,
)
from jaxprof.attribution.tally import Stray, Tally

LONG, SHORT = Stray("long"), Stray("short")
SOURCES = [None, LONG, SHORT]


def call_of(long, short, idle):
    return Tally({LONG: long, SHORT: short}, Counter({LONG: 1, SHORT: 1000}), idle, {})


def test_the_gaps_go_first_and_then_short_kernels_lose_far_more_than_long_ones():
    call = call_of(5.0, 2.0, 3.0)
    assert scale_times(call, fit_gaps_and_kernels(call, SOURCES, 8.0)) == call_of(5.0, 2.0, 1.0)
    fitted = scale_times(call, fit_gaps_and_kernels(call, SOURCES, 5.2))
    assert (fitted.total, fitted.idle) == (pytest.approx(5.2), 0)
    assert fitted.times == pytest.approx({LONG: 5.0, SHORT: 0.2}, abs=0.02)


def test_a_gpus_kernels_are_never_shortened_to_fit():
    call = call_of(5.0, 2.0, 3.0)
    assert scale_times(call, fit_gaps(call, SOURCES, 6.0)) == call_of(5.0, 2.0, 0.0)


def test_a_typical_call_adds_up_to_the_median_though_delays_skew_the_mean():
    calls = [call_of(ms, 1.0, 0.1) for ms in (4, 4, 4, 4, 4, 4, 5, 6, 7, 9)]
    assert typical_call(calls).total == pytest.approx(5.1)
    uneven_gaps = [call_of(4.0, 1.0, idle) for idle in (1, 1, 2, 9, 30)]
    typical = typical_call(uneven_gaps)
    assert (*typical.times.values(), typical.idle) == pytest.approx((4, 1, 2))


@pytest.mark.parametrize(
    ("lengths", "launching_ms", "span_ms"),
    [
        ([1, 1, 1, 1], 1.5, 4),  # The device sets the pace.
        ([1, 1, 1, 1], 30, 31),  # The host does.
        ([1, 1, 1, 20], 15, 35),  # The host does, and then the last kernel runs on.
        ([20, 1, 1, 1], 15, 23),  # The launches hide behind the first kernel.
    ],
)
def test_a_kernel_waits_for_its_launch_and_for_the_one_before(lengths, launching_ms, span_ms):
    events = [
        KernelEvent("k", 1000 * n, 1000 * n + ms, launched=700 * n) for n, ms in enumerate(lengths)
    ]
    assert replayed_ms(events, launching_ms, sum(lengths)) == pytest.approx(span_ms)


def test_only_a_gap_before_a_queued_kernel_is_the_devices_own():
    # The start, end and launch of each kernel. The last two are one CUDA graph.
    times = [(10, 50, 0), (52, 60, 5), (90, 95, 80), (300, 310, 85), (313, 320, 85)]
    events = [KernelEvent("k", *(10**9 * ms for ms in each)) for each in times]
    assert queued_gaps_ms(events) == 2 + 3
