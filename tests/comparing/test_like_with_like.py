"""What leads a comparison, and which figures it refuses to hold against each other."""

import csv
from dataclasses import replace

from support.commands import jaxprof as command
from support.runs import noisy_run, saved

import jaxprof
from jaxprof.results.resources import Deployment, Memory

TIMES = dict.fromkeys("abcde", 1.0)


def records(comparison):
    return list(csv.DictReader(comparison.render("csv").splitlines()))


def test_copies_that_only_one_side_makes_can_be_the_largest_change():
    comparison = jaxprof.compare("published:googlenet-boda")
    assert records(comparison)[0]["layer"] == "(layout)"
    assert "Changed most in B: (layout) -11.1 ms (only in A); conv2" in comparison.render()


def test_a_wait_leads_only_if_the_model_changed_with_it():
    before = noisy_run(TIMES | {"(idle)": 1.0}, drift=0)
    after = noisy_run(TIMES | {"a": 2.0, "(idle)": 5.0}, drift=0)
    assert "Changed most in B: (idle) +" in jaxprof.compare(before, after).render()
    same = replace(after.cases[0], whole_model=before.cases[0].whole_model)
    assert (
        "Changed most in B: a +" in jaxprof.compare(before, replace(after, cases=[same])).render()
    )


def test_buffers_are_not_compared_with_a_whole_process():
    xla = noisy_run(TIMES, memory=Memory(1_000_000, 1_000_000, 3_000_000))
    process = Deployment("litert", 1000, memory_peak_bytes=43_000_000)
    lite = noisy_run(TIMES, runtime="tflite", deployment=process)
    comparison = jaxprof.compare(xla, lite)
    text = " ".join(comparison.render().split())
    assert "Memory, A to B" not in text and "Memory is not compared" in text
    assert "XLA's buffers A 5.00 MB; B -" in text and "process's peak A -; B 43.0 MB" in text
    model = records(comparison)[-1]
    assert model["base_memory_bytes"] == model["memory_bytes"] == ""
    gated = command(
        "compare", saved(xla, "a.json"), saved(lite, "b.json"), "--fail-memory-above=5%"
    )
    assert gated.code == 2 and "cannot compare XLA's buffers in A" in gated.err

    larger = noisy_run(TIMES, memory=Memory(1_000_000, 1_000_000, 8_000_000))
    assert "Memory, A to B: 5.00 MB to 10.0 MB (+100%)" in jaxprof.compare(xla, larger).render()


def test_no_ratio_is_corrected_across_runtimes():
    """Few and scattered rounds get their verdict from their extremes."""

    def scattered(scale, factors, **fields):
        run = noisy_run(TIMES, **fields)
        whole = run.cases[0].whole_model
        bursts = [
            replace(burst, samples_ms=[scale * factor] * 3)
            for burst, factor in zip(whole.bursts, factors, strict=False)
        ]
        return replace(run, cases=[replace(run.cases[0], whole_model=type(whole).of(bursts))])

    comparison = jaxprof.compare(scattered(10, [1, 4]), scattered(1, [1, 1.1], runtime="tflite"))
    change = comparison.tables[0].model.changes[0]
    assert change.verdict == "faster" and change.net_ratio == change.ratio
    assert "correct" not in comparison.render()
