"""--group, --filter and each row's source, in every command that takes them."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from support.commands import jaxprof as command
from support.commands import write
from support.runs import noisy_run, saved

import jaxprof
from jaxprof.analysis.views import View, group_names
from jaxprof.reports.exports.csv_format import COLUMNS
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen
from jaxprof.results.timing import Timing

TIMES = {f"blocks/{n}/{part}": 1.0 for n in range(20) for part in ("attn", "mlp/fc1", "mlp/fc2")}
NET = """import flax.linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, name="first")(x)
        x = nn.relu(x)
        return nn.Dense(4, name="last")(x)
"""


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        ("s1/b0/c1 s1/b1/c1 s1/b1/c2 s2/b0/c1", "s*/b*/c1 s*/b*/c1 s*/b*/c2 s*/b*/c1"),
        ("Dense_0 relu Dense_1 relu#2 relu6", "Dense_* relu#* Dense_* relu#* relu6"),
        ("f2/e1x1 f2/e3x3 f3/e1x1 pool1 head", "f*/e1x1 f*/e3x3 f*/e1x1 pool1 head"),
    ],
)
def test_numbered_siblings_have_one_pattern(names, patterns):
    found = group_names(((name, "") for name in names.split()), "pattern")
    assert list(found.values()) == patterns.split()


def test_groups_have_their_sum_their_count_and_their_range():
    run = saved(noisy_run(TIMES | {"blocks/7/attn": 3.0}), "run.json")
    assert (
        "--group pattern adds up the repeated blocks, which leaves 3 rows"
        in command("show", run).out
    )
    first, *others = command("show", run, "--group=pattern", "--format=csv").rows
    figures = [float(first[name]) for name in ("count", "alone_ms", "each_min_ms", "each_max_ms")]
    assert first["layer"] == "blocks/*/attn" and len(others) == 2
    assert figures == pytest.approx([20, 22, 1, 3], rel=0.1)
    (row,) = command("show", run, "--group=kind", "--filter=*/MLP", "--format=csv").rows
    assert (row["count"], float(row["share"])) == ("40", pytest.approx(40 / 62, rel=0.05))
    assert "No layer's name or kind matches 'x'" in command("show", run, "--filter=x").out
    assert command("report", run, "--group=pattern").code == 0
    assert '"name":"blocks/*/attn"' in Path("report.html").read_text()


def test_a_filter_moves_no_memory_peak_and_a_partly_fused_group_has_no_rate():
    (case,) = noisy_run({"add1": 1.0, "add2": 1.0, "conv": 1.0}).cases
    rows = [replace(row, flops=10, live_bytes=row.index) for row in case.rows]
    rows[1] = replace(rows[1], alone=Timing(), fused_into="conv")
    run = replace(noisy_run({"a": 1.0}), cases=[replace(case, rows=rows)])
    assert not run.to_pandas(filter="add").is_memory_peak.any()
    assert list(run.to_pandas(group="pattern").flops_per_s.isna()) == [True, False]


def test_the_gate_judges_groups_and_only_what_is_filtered():
    slower = TIMES | {name: 1.5 for name in TIMES if "attn" in name}
    runs = saved(noisy_run(TIMES), "a.json"), saved(noisy_run(slower), "b.json")

    def gate(*options):
        return command("compare", *runs, "--fail-above=10%", *options)

    assert "blocks/*/attn is slower" in gate("--group=pattern").err
    assert [gate(f"--filter={x}").code for x in ("mlp", "blocks/3/attn", "none")] == [0, 1, 2]
    renamed = saved(
        noisy_run({x.replace("attn", "attn2"): ms for x, ms in TIMES.items()}), "c.json"
    )
    assert command("compare", runs[0], renamed, "--fail-above=10%", "--filter=attn2").code == 2
    rows = gate("--filter=mlp", "--depth=2", "--format=csv").rows
    assert len(rows) == 21 and float(rows[0]["ms"]) == pytest.approx(2, rel=0.1)


def test_a_row_leads_to_its_line_and_python_has_the_summary_as_a_data_frame():
    write("net.py", NET)
    run = jaxprof.summary("net.py:Net", np.ones((2, 4), "float32"), backward=True)
    frame = run.to_pandas()
    assert tuple(frame.columns) == COLUMNS and frame.flops.sum() == sum(x.flops for x in run.rows)
    assert list(frame.source) == [f"net.py:{line}" for line in (6, 7, 8, 8, 7, 6)]
    assert pandas.isna(frame.alone_ms).all() and not Path("traces").exists()
    shown = render_profile(run, "table", View(columns=("source",)), Screen(80, True, True, True))
    assert re.search(rf"{Path.cwd().as_uri()}/net.py#6\x1b\\first", shown) and "net.py:6" in shown
    hostile = replace(run.rows[0], source="net.py:6\x1b]0;x")
    run = replace(run, cases=[replace(run.cases[0], rows=[hostile])])
    assert "]0;x" not in render_profile(run, "table", View(), Screen(80, True, True, True))
