import csv
import io
from dataclasses import replace

import pytest
from rich.cells import cell_len
from support.runs import run_of, steady, timing, traced_run

from jaxprof.analysis.views import View
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen
from jaxprof.results.profile import Kernel, Tracing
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
        "Difference       -400 us (-5.0%), rows against the model",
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


def test_a_large_difference_is_warned_of_with_its_cause():
    assert "rows-differ" not in messages(traced_run())
    dispatch = traced_run(whole_model=steady(15.2), tracing=Tracing(5, steady(15.2)))
    assert (
        "50% less than the whole model: 50% of a call passes" in messages(dispatch)["rows-differ"]
    )
    crowded = traced_run(whole_model=timing(11, 13, 15, 17, 19), tracing=Tracing(5, steady(15)))
    assert ["busy device" in run.cases[0].warnings[-1].advice for run in (dispatch, crowded)] == [
        False,
        True,
    ]
    slowed = traced_run(whole_model=steady(4))
    assert (
        "90% more than the whole model: traced calls took 2.00" in messages(slowed)["rows-differ"]
    )


def test_a_kernel_of_several_heavy_layers_is_marked_and_warned_of():
    run = with_row(0, kernels=[Kernel("all", "convolution", 1.0, own_work=0.12)])
    assert "stem is 12% of that kernel's FLOPs" in messages(run)["shared-kernel"]
    assert "1.00 ms+" in run.render() and "+ Includes the matmuls" in run.render()
    slight = with_row(0, kernels=[Kernel("all", "convolution", 1.0, own_work=0.95)])
    assert "shared-kernel" not in messages(slight)


def test_the_header_says_when_float32_is_tf32():
    assert "TF32" in traced_run(tf32=True).render() and "TF32" not in traced_run().render()
