"""Which patterns get a finding and a `fix`, and how findings add up, on known numbers."""

import csv
import io
from dataclasses import replace

import pytest
from support.runs import row, run_of, steady

from jaxprof.analysis.fixes import with_fixes
from jaxprof.reports.tables.findings import findings
from jaxprof.results.patterns import Fix, FixSite, MappedSwitch, Patterns, Promotion, SavingScan
from jaxprof.results.profile import BACKWARD, Kernel, Row, Tracing
from jaxprof.results.resources import Bandwidth, Memory, Peaks

# A millisecond at the peak does 100e6 FLOPs.
PEAKS = Peaks({"float32": 100e9, "float64": 50e9}, [Bandwidth(2**20, 50e9)])
SHIFTS = Fix("shifts", "shifted products", "Add up slices.", usual_gain=10)
UNROLL = Fix("unroll", "unrolling", "Unroll it.", usual_gain=1.2, is_timed_alone=False)
GATHER = Fix("gather", "a gather", "Index it.", usual_gain=10, saves_flops=True)
REMAT = Fix("remat", "recomputing", "Checkpoint it.", 2, is_timed_alone=False, saves_memory=True)


def layer(name, ms, of_peak=0.9, alone_ms=None, **fields):
    own = {"flops": int(ms * of_peak * 100e6), "compute_dtype": "float32", "in_model_ms": ms}
    return row(0, name, steady(alone_ms or ms), **own | fields)


def layout(*kernels):
    time_ms = sum(kernel.time_ms for kernel in kernels)
    return Row(0, "(layout)", "copies", in_model_ms=time_ms, kernels=list(kernels))


def site(kind, fix, *places, **fields):
    return FixSite(kind, [place.split(", ") for place in places], [fix], **fields)


def run_with(rows, *sites, peaks=PEAKS, memory=None, **patterns):
    run = run_of(
        [replace(each, index=index) for index, each in enumerate(rows)],
        peaks=peaks,
        memory=memory,
        tracing=Tracing(5),
        whole_model=steady(sum(each.in_model_ms or 0 for each in rows)),
        patterns=Patterns(list(sites), **patterns),
    )
    return replace(run, cases=[with_fixes(run.cases[0])])


def said(run):
    return findings({"": run.cases[0]})


def fixes(run):
    return {each.label: each.fix for each in run.rows if each.fix}


def test_a_layers_communication_is_not_put_down_to_its_matmul():
    gathers = layer("up", 10.0, 0.01, comm_ms=7.0, comm_exposed_ms=7.0)
    run = run_with([gathers, layer("head", 10.0)], site("matmul", SHIFTS, "up"))
    assert any(x.startswith("The matmul takes 15% (3.00 ms), at 3% of the peak") for x in said(run))


def test_layers_that_are_each_small_add_up_to_one_finding():
    names = [f"blocks/{number}/dw" for number in range(200)]
    rows = [*(layer(name, 0.4, 0.01) for name in names), layer("head", 20.0)]
    run = run_with(rows, site("depthwise convolution", SHIFTS, *names))
    assert said(run) == [
        "The 200 depthwise convolutions take 80% (80.0 ms), at 1% of the peak: blocks/0/dw, "
        "blocks/1/dw, blocks/2/dw and 197 more. `jaxprof tune` tries shifted products. "
        "By hand: add up slices."
    ]
    assert fixes(run) == dict.fromkeys(names, "shifts")


def test_a_place_of_several_rows_is_listed_once_as_it_is_counted():
    rows = [
        layer(f"{x}{at}", ms + at, 0.01) for at in range(4) for x, ms in (("t", 9), ("m", 10.5))
    ]
    places = [f"t{at}, m{at}" for at in range(4)]
    (sentence,) = said(run_with(rows, site("matmul", SHIFTS, *places)))
    assert sentence.startswith("The 4 matmuls") and ": m3, m2, m1 and 1 more." in sentence


def test_a_layer_near_the_roofline_or_with_little_time_gets_no_fix():
    rows = [layer("slow", 60.0, 0.02), layer("fast", 39.5), layer("tiny", 0.5, 0.02)]
    run = run_with(rows, *(site("convolution", SHIFTS, each.layer) for each in rows))
    assert said(run)[0].startswith("1 of the 3 convolutions takes 60% (60.0 ms), at 2% of the peak")
    assert fixes(run) == {"slow": "shifts"}
    run = run_with(rows[1:], *(site("convolution", SHIFTS, each.layer) for each in rows[1:]))
    assert (said(run), fixes(run)) == ([], {})


def test_a_rule_that_does_fewer_flops_helps_a_layer_at_the_peak():
    run = run_with([layer("embed", 9.0), layer("head", 1.0)], site("lookup", GATHER, "embed"))
    assert said(run)[0].startswith("The lookup takes 90% (9.00 ms): embed. `jaxprof tune` tries a")


def test_without_peaks_only_a_rule_that_usually_gains_much_is_named():
    rows = [layer("a", 5.0), layer("b", 5.0)]
    modest = replace(SHIFTS, name="modest", usual_gain=1.5)
    run = run_with(rows, site("pool", SHIFTS, "a"), site("conv", modest, "b"), peaks=None)
    assert fixes(run) == {"a": "shifts"}


def test_neither_unrolling_nor_fusion_hides_a_slow_layer_in_a_loop():
    kernel = Kernel("fusion", "convolution", 30.0, also_holds=["tanh"])
    rows = [
        layer("conv", 30.0, 0.02, alone_ms=1.5, calls=6, kernels=[kernel]),
        layer("tanh", 0.1, calls=6, in_model_ms=None, fused_into="conv"),
    ]
    run = run_with(rows, site("scan", UNROLL, "conv, tanh"), site("convolution", SHIFTS, "conv"))
    (sentence,) = said(run)
    assert "20 times as long in the loop as alone" in sentence
    assert fixes(run) == {"conv": "shifts"}


@pytest.mark.parametrize("of_peak, named", [(0.05, {"cell": "unroll"}), (0.3, {})])
def test_a_general_rule_is_named_only_far_below_the_peak(of_peak, named):
    assert fixes(run_with([layer("cell", 8.0, of_peak)], site("scan", UNROLL, "cell"))) == named


def test_a_light_pattern_is_not_blamed_for_the_matmul_in_its_row():
    def block(sum_ms):
        kernels = [Kernel("a", "dot", 10 - sum_ms), Kernel("b", "reduce-window", sum_ms)]
        found = site("sum", SHIFTS, "block", has_products=False, has_other_products=True)
        return run_with([layer("block", 10.0, 0.3, kernels=kernels)], found)

    assert fixes(block(0.2)) == {}
    assert said(block(7.0))[0].startswith("The sum takes 70% (7.00 ms): block.")


def test_a_backward_pass_is_not_counted_as_another_layer():
    rows = [layer("dw", 3.0, 0.02), layer("dw", 7.0, 0.02, direction=BACKWARD)]
    run = run_with(rows, site("conv", SHIFTS, "dw"), site("conv", SHIFTS, "dw (backward)"))
    assert said(run)[0].startswith("The conv takes 100% (10.0 ms) in both passes")


def test_a_promotion_is_named_with_what_the_rows_after_it_take():
    rows = [
        layer("a", 1.0),
        *(layer(name, 4.5, 0.45, compute_dtype="float64") for name in ("div", "b")),
    ]
    run = run_with(
        rows, promotions=[Promotion("div", "/home/ada/m.py:17", "float32", ["div", "b"])]
    )
    assert said(run)[0].startswith(
        "div at /home/ada/m.py:17 promotes float32 to float64. "
        "The 2 rows that then compute in float64 take 90% (9.00 ms)."
    )
    assert "~/m.py:17" in run.render("json") and "/home/ada" not in run.render("json")


def test_a_switch_under_vmap_is_one_finding_with_or_without_a_rule():
    rows, switches = [layer("a", 4.0), layer("b", 4.0)], [MappedSwitch("m.py:3", 4, ["a", "b"])]
    (alone,) = said(run_with(rows, switches=switches))
    assert "all 4 branches of the switch at m.py:3 run" in alone and "`jax.lax.map`" in alone
    run = run_with(rows, site("switch", GATHER, "a, b"), switches=switches)
    (sentence,) = said(run)
    assert "all 4 branches" in sentence and "`jaxprof tune` tries a gather" in sentence
    assert fixes(run) == {"a": "gather", "b": "gather"}


def test_the_copies_of_saved_activations_are_not_called_layout_changes():
    copies = [
        Kernel("copy.1", "copy", 5.0, elements=600),
        Kernel("copy.2", "copy", 0.5, elements=7),
    ]
    scans = [SavingScan("m.py:9", 68 * 10**6, [600], ["cell"])]
    rows = [layer("cell", 4.5), layout(*copies)]
    run = run_with(rows, site("scan", REMAT, "cell"), scans=scans)
    assert said(run) == [
        "The scan at m.py:9 saves 68.0 MB of activations for the backward pass, and copying them "
        "takes 50% (5.00 ms), in (layout). `jaxprof tune` tries recomputing. "
        "By hand: checkpoint it."
    ]
    assert said(run_with(rows[:1], scans=scans, memory=Memory(0, 0, 10**8)))
    assert not said(run_with(rows[:1], scans=scans, memory=Memory(0, 0, 10**9)))


def test_time_below_the_roofline_adds_up_over_repeated_blocks():
    rows = [layer(f"blocks/{number}/fc", 2.0, 0.1) for number in range(49)]
    assert said(run_with([*rows, layer("head", 2.0, 0.1)])) == [
        "The most time lost below the roofline is in the 49 layers blocks/*/fc at 10% of the "
        "compute peak. With these and 1 more layer at the peak, the model's 100 ms would be up to "
        "90.0 ms less."
    ]


def test_slow_fusions_and_layout_changes_add_up_over_repeated_blocks():
    rows, copies = [], [Kernel("copy", "copy", 2.0, serves="head")]
    for block in (f"blocks/{number}" for number in range(40)):
        kernel = Kernel(block, "add", 2.0, also_holds=[f"{block}/relu"])
        rows.append(layer(f"{block}/bn", 2.0, 0.45, alone_ms=0.5, kernels=[kernel]))
        rows.append(layer(f"{block}/relu", 0.5, in_model_ms=None, fused_into=f"{block}/bn"))
        copies.append(Kernel(f"copy.{block}", "copy", 0.45, serves=f"{block}/bn"))
    fusions, changes = said(run_with([*rows, layout(*copies)]))
    assert fusions.endswith("In all, 40 such kernels lose 40.0 ms.")
    assert changes.endswith("the largest part, 18.0 ms, is for the 40 layers blocks/*/bn.")


def test_a_matmuls_row_says_when_most_of_it_is_a_transpose():
    def dense(name, transposing_ms):
        kernels = [Kernel("t", "transpose", transposing_ms), Kernel("d", "dot", 4 - transposing_ms)]
        return layer(name, 4.0, kind="matmul", kernels=kernels)

    run = run_with([dense("first", 3.0), dense("second", 1.0)])
    for format in ("md", "html"):
        assert run.render(format).count("% transpose") == 1
        assert "matmul, 75% transpose" in run.render(format)
    assert "Most of the time of first goes to transposes" in run.render("table")
    assert "% transpose" not in run.render("csv")


def test_every_format_names_the_fix_and_a_block_has_that_of_its_slowest_row():
    rows = [layer("block/dw", 8.0, 0.02), layer("block/fc", 2.0)]
    run = run_with(rows, site("depthwise convolution", SHIFTS, "block/dw"))
    for format in ("table", "md", "html", "json"):
        assert "shifted products" in " ".join(run.render(format).split())

    def column(**view):
        return [line["fix"] for line in csv.DictReader(io.StringIO(run.render("csv", **view)))]

    assert (column(), column(depth=1)) == (["shifts", ""], ["shifts"])
