"""A sum that lacks a part says so, and an interval stays within what can be."""

import csv
from dataclasses import replace

from support.runs import row, run_of, steady, timing, traced_run

from jaxprof.analysis.difference import interval
from jaxprof.analysis.views import View
from jaxprof.reports.page.data import page_data
from jaxprof.results.resources import Peaks, Power


def run_with(flops, **fields):
    known = {"flops": 4_000_000, "compute_dtype": "float32"}
    rows = [
        row(0, "block/a", steady(1), **known),
        row(1, "block/b", steady(1), **known | {"flops": flops}),
        row(2, "block/a", steady(1), direction="backward", **known),
    ]
    peaks, power = Peaks({"float32": 1e10}), Power("sensor", 1.0, 2.0)
    return run_of(rows, peaks=peaks, power=power, **fields)


def text_of(run, **options):
    return " ".join(run.render(**options).split())


def test_totals_and_their_rates_say_at_least_only_if_a_row_lacks_its_flops():
    text = text_of(run_with(None), columns="time,flops,flop_rate", depth=1)
    assert "block forward 2.00 ms at least 4.00M" in text
    assert "alone; at least 4.00M FLOPs Backward 1.00 ms alone; 4.00M FLOPs" in text
    assert "Achieved at least 1.00 GFLOP/s: at least 8.00M FLOPs" in text
    assert "at least 0.500 GFLOP/s per watt" in text and "MFU at least 10.0%" in text
    assert "at least" not in text_of(run_with(5), columns="time,flops,flop_rate", depth=1)


def test_cards_sweeps_and_the_csv_say_so_too():
    run = run_with(None)
    cards = {x[0]: x[1] for x in page_data([run], View())["runs"][0]["cases"][0]["cards"]}
    assert (cards["FLOPs"], cards["MFU"]) == ("at least 8.00M", "at least 10.0%")
    cases = [replace(run.cases[0], sweep={"width": width}) for width in "12"]
    sweep = text_of(replace(run, cases=cases))
    assert "MFU at least 10.0%" in sweep and "at least 8.00M FLOPs" in sweep
    (block, _) = csv.DictReader(run.render("csv", depth=1).splitlines())
    assert (block["flops"], block["mfu_at_least"]) == ("", "true")


def test_the_interval_of_the_difference_ends_at_minus_100_percent():
    run = traced_run(whole_model=timing(1, 2, 8, 90, 400))
    low, high = interval(run.cases[0])
    assert low == -1 and high > 1 and "interval -100.0% to" in text_of(run)
