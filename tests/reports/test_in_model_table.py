import csv
import io
import random
from dataclasses import replace

import pytest
from rich.cells import cell_len
from support.runs import row, run_of, steady, timing, traced_run

import jaxprof
from jaxprof.analysis.difference import interval
from jaxprof.analysis.views import View
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen
from jaxprof.results.profile import Case, Kernel, Tracing
from jaxprof.results.timing import Timing


def records(run, **view):
    rows = csv.DictReader(io.StringIO(run.render("csv", **view)))
    return {row["layer"]: row for row in rows}


def with_row(index, tracing=None, **fields):
    (case,) = traced_run().cases
    rows = [replace(row, **fields) if row.index == index else row for row in case.rows]
    return run_of(rows, tracing=tracing or case.tracing)


def messages(run):
    return {warning.code: warning.message for warning in run.cases[0].warnings}


def test_a_mark_is_explained_only_where_its_column_is_shown():
    run = with_row(0, alone=steady(0.001))
    assert "\n* " in run.render(columns="time,alone")
    assert "\n* " not in run.render(columns="time")


def test_the_whole_table_with_its_kernels():
    text = render_profile(traced_run(), "table", View(kernels=True), Screen(76, unicode=False))
    assert text.splitlines()[4:] == [
        "# Layer                        FLOPs In model Spread   Alone Share",
        "----------------------------------------------------------------------------",
        "0 stem                         2.00k  1.00 ms     0% 5.00 ms 13.2% ###",
        "    > conv.1                          1.00 ms                13.2%",
        "1 fire2/left                   2.00k  3.00 ms     0% 2.00 ms 39.5% #########",
        "    > conv.2 x2 [gemm]                2.50 ms                32.9%",
        "    > fusion.1 with fire2/relu         500 us                 6.6%",
        "2 fire2/relu                   2.00k        -      - 1.00 ms     - > #1",
        "3 fire2/right                  2.00k  2.00 ms     0% 4.00 ms 26.3% ######",
        "    > conv.3                          2.00 ms                26.3%",
        "4 (layout)                         -  1.00 ms     0%       - 13.2% ###",
        "    > copy.1 for stem                 1.00 ms                13.2%",
        "5 (other)                          -     0 us      -       -  0.0%",
        "6 (idle)                           -   600 us     0%       -  7.9%",
        "----------------------------------------------------------------------------",
        "Sum of 4 layers  6.00 ms in the model; 12.0 ms alone, 1.50 times the whole",
        "  model",
        "Sum of all rows  7.60 ms in a call, from 5 traced",
        "Whole model      8.00 ms untraced, spread 0%, 5 samples",
        "Slowest calls    longest 8.00 ms; p99 needs 100 samples",
        "Difference       -400 us (-5.0%; 95% interval -5.0% to -5.0%), rows against",
        "  the model",
        "Throughput       250 examples/s",
        "",
        "Layout changes take 1.00 ms, 13% of all rows; the largest, 1.00 ms, is for",
        "  stem.",
        "",
        "> Fused: one kernel does several layers' work, and the row named holds its",
        "  time.",
        "(layout) has copies made for stem (1.0 ms). --kernels lists them.",
        "Not shown at this width: Kind, Input, Output, Params. --format csv has every",
        "  column.",
    ]


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("view", [View(), View("time"), View(kernels=True)])
def test_lines_fit_and_a_fused_row_always_says_where_it_went(width, view):
    lines = render_profile(traced_run(), "table", view, Screen(width)).splitlines()
    assert max(map(cell_len, lines)) <= width
    assert sum(line.endswith(("→ #1", "→ fire2/left")) for line in lines) == 1


def test_shares_and_sorting_go_by_the_in_model_time():
    rows = records(traced_run(), sort="time")
    assert list(rows)[:3] == ["fire2/left", "fire2/right", "stem"]
    assert float(rows["fire2/left"]["share"]) == pytest.approx(3 / 7.6, abs=1e-6)
    assert [rows["fire2/relu"][name] for name in ("in_model_ms", "share", "fused_into")] == [
        *("", "", "fire2/left")
    ]
    assert rows["(idle)"]["alone_ms"] == "" and rows["(other)"]["in_model_ms"] == "0"


def test_kernels_keep_one_csv_row_for_each_layer():
    rows = records(traced_run(), kernels=True)
    assert len(rows) == 7 and rows["fire2/left"]["kernels"] == "conv.2=2.5; fusion.1=0.5"


def test_markdown_and_html_have_a_column_for_fusion():
    for format in ("md", "html"):
        assert "Fused into" in traced_run().render(format)


def test_a_block_adds_its_members_and_is_fused_only_if_all_of_it_is():
    block = records(traced_run(), depth=1)["fire2"]
    assert (block["in_model_ms"], block["in_model_iqr_ms"], block["fused_into"]) == ("5", "0", "")
    stem = with_row(0, in_model_ms=None, in_model=Timing(), kernels=[], fused_into="fire2/left")
    assert records(stem, depth=1)["stem"]["fused_into"] == "fire2"


def test_lost_events_leave_sums_and_shares_unknown():
    run = with_row(3, Tracing(5, is_complete=False), in_model_ms=None, kernels=[])
    assert "at least 4.00 ms in the model" in run.render() and "Difference" not in run.render()
    assert {row["share"] for row in records(run).values()} == {""}
    assert records(run, depth=1)["fire2"]["in_model_ms"] == ""


def cause_of(model, traced=8, **fields):
    (case,) = traced_run(whole_model=model, tracing=Tracing(5, steady(traced)), **fields).cases
    return next((each.cause for each in case.warnings if each.code == "rows-differ"), None)


def test_a_difference_is_warned_of_with_its_cause_only_if_it_is_beyond_noise():
    assert cause_of(steady(7.8)) is None  # certain, but small
    assert cause_of(timing(6, 7, 9, 11, 12)) is None  # large, but within the noise
    assert cause_of(timing(9, 9, 9)) is None  # too few samples to tell
    assert cause_of(steady(8.4), traced=8.4) == "dispatch"
    assert cause_of(steady(15), traced=15) == "busy-device"
    assert cause_of(steady(9), traced=7.7) == "drift"
    assert cause_of(steady(4)) == "slow-kernels"
    assert cause_of(steady(9), device="gpu:0") == "gaps"


@pytest.mark.parametrize("samples", [9, 50])
@pytest.mark.parametrize(("bias", "least", "most"), [(1.0, 0.92, 1.0), (0.8, 0.0, 0.2)])
def test_the_interval_holds_zero_for_noise_and_not_for_an_error(samples, bias, least, most):
    rng, held = random.Random(0), 0
    for _ in range(200):
        model, inside = (
            timing(*(mean * rng.lognormvariate(0, 0.07) for _ in range(samples)))
            for mean in (8, 8 * bias)
        )
        rows = [row(0, "a", Timing(), in_model_ms=inside.median_ms, in_model=inside)]
        low, high = interval(Case(rows, whole_model=model, tracing=Tracing(samples)))
        held += low <= 0 <= high
    assert least <= held / 200 <= most


def shared_run(fenced_ms):
    shares = {"fire2/right": 0.5, "stem": 0.5}
    kernel = Kernel("all", "convolution", 4.0, own_work=0.6, shares=shares, fenced_ms=fenced_ms)
    return with_row(3, kernels=[kernel], in_model_estimated=True)


def test_an_estimate_is_marked_in_every_format_and_its_kernel_keeps_its_own_time():
    run = shared_run(fenced_ms=4.1)
    assert not {"fenced-differs", "shared-kernel"} & set(messages(run))
    for format in ("table", "md", "html"):
        assert "2.00 ms^" in run.render(format) and "An estimate: several" in run.render(format)
    assert [r["in_model_estimated"] for r in records(run).values()][2:5] == ["", "true", ""]
    assert records(run, depth=1)["fire2"]["in_model_estimated"] == "true"
    assert '"in_model_estimated": true' in run.render("json")
    assert run.render("chrome").count("an estimate") == 1
    (line,) = (x for x in run.render(kernels=True).splitlines() if "> all" in x)
    assert "shared by fire2/right, stem" in line and "4.00 ms " in line


def test_a_kernel_that_differs_from_its_fenced_layers_or_has_none_is_warned_of():
    assert "take 4 ms as XLA fused them, and 2 ms" in messages(shared_run(2.0))["fenced-differs"]
    assert "optimization_barrier" in shared_run(2.0).cases[0].warnings[-1].advice
    assert shared_run(6.0).cases[0].warnings[-1].cause == "kernel-faster"
    assert "by FLOPs" in messages(shared_run(None))["shared-kernel"]
    assert "split by FLOPs" in " ".join(shared_run(None).render().split())


def test_the_header_says_when_float32_is_tf32():
    assert "TF32" in traced_run(tf32=True).render() and "TF32" not in traced_run().render()


def test_a_comparison_holds_a_shared_kernels_layers_together_and_marks_other_estimates():
    rows = {row.layer: row for row in jaxprof.compare(traced_run(), shared_run(4.0)).rows}
    (joined,) = (
        row for row in rows.values() if {"stem", "fire2/right"} == {row.layer, *row.members}
    )
    assert joined.times_ms == [3.0, 3.0] and not joined.estimated
    slowed = with_row(
        0, kernels=[Kernel("k", "dot", 1.0, is_estimate=True)], in_model_estimated=True
    )
    comparison = jaxprof.compare(traced_run(), slowed)
    assert "1.00 ms^" in comparison.render() and "^ An estimate" in comparison.render()
    marked = csv.DictReader(io.StringIO(comparison.render("csv")))
    assert [row["layer"] for row in marked if row["estimated"] == "true"] == ["stem"]


def test_rows_that_add_up_to_nothing_are_short_by_the_whole_model():
    run = run_of([row(0, "a", steady(1), in_model_ms=0.0)], tracing=Tracing(5))
    assert "(-100.0%)" in run.render()
