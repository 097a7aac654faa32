"""`--sort peak` puts the layers that are furthest below the roofline first."""

from dataclasses import replace

from support.commands import jaxprof as command
from support.runs import row, run_of, saved, small_run, steady

from jaxprof.results.resources import Bandwidth, Peaks


def test_rows_are_ranked_by_their_share_of_the_peak_and_show_it():
    work = {"unknown": None, "good": 80_000_000, "poor": 5_000_000}
    rows = [
        row(at, name, steady(1), flops=flops, compute_dtype="float32")
        for at, (name, flops) in enumerate(work.items())
    ]
    run = run_of(rows, peaks=Peaks({"float32": 1e11}, [Bandwidth(2**20, 1e10)]))
    ranked = command("show", saved(run, "run.json"), "--sort=peak", "--format=csv").rows
    shares = [(each["layer"], each["roofline_share"]) for each in ranked]
    assert shares == [("poor", "0.05"), ("good", "0.8"), ("unknown", "")]
    shown = run.render(sort="peak", top=1)
    assert "Of peak" in shown and " 5% " in shown and "not sorted" not in shown
    both = replace(run, cases=[*run.cases, replace(run.cases[0], batch=4)])
    assert "batch 4 of peak" in both.render(sort="peak")


def test_a_run_without_peaks_says_so():
    file = saved(small_run(), "run.json")
    shown = command("show", file, "--sort=peak").out
    assert "not sorted by their share of the peak" in shown and "Of peak" not in shown
    assert "not sorted" in command("show", file, "--sort=peak", "--format=csv").err
