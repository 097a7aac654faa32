"""`--columns`, `--power` and DeepPool's format."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
from rich.cells import cell_len
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import row, run_of, steady, traced_run
from support.samples import sample
from support.tracing import request_of

from jaxprof.analysis.column_names import GROUPS, SINGLES
from jaxprof.analysis.views import View
from jaxprof.reports.exports.deeppool import deeppool
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen
from jaxprof.runner.run import summarise


def test_bodas_arithmetic_holds_and_is_labelled_as_an_assumption():
    rows = [row(0, "net", steady(88.8), flops=144_200_000_000)]
    Path("boda.json").write_text(run_of(rows, whole_model=steady(88.8), batch=1).render("json"))
    shown = command("show", "boda.json", "--power", "200", "--columns", "energy").out
    assert "17.8 J a call, at an assumed 200 W; 8.12 GFLOP/s per watt" in shown
    (record,) = command("show", "boda.json", "--power", "200", "--format", "csv").rows
    assert float(record["energy_mj"]) == 17_760 and record["power_source"] == "assumed"
    assert float(record["gflops_per_watt"]) == pytest.approx(8.12, abs=0.005)


def test_every_column_of_a_saved_run_fits_a_terminal_and_none_that_was_asked_for_is_hidden():
    names = (*GROUPS, *SINGLES)
    wide = render_profile(traced_run(), "md", View(columns=names))
    (header,) = (line for line in wide.splitlines() if "| Layer" in line)
    narrow = render_profile(traced_run(), "table", View(columns=names), Screen(80))
    assert max(map(cell_len, narrow.splitlines())) <= 80 and "Not shown" not in narrow
    titles = [title.strip() for title in header.strip("|").split("|")]
    assert len(titles) > 30 and {title for title in titles if title not in narrow} == {"Fused into"}


@pytest.mark.parametrize("device", ["cpu", "tflite"])
def test_a_saved_run_has_its_roofline_and_memory_without_having_been_asked(device):
    write("net.py", NET)
    assert command("layers", *NET_ARGS, "--device", device, "--size=64", "--runs=2").code == 0
    conv = command("show", "--format", "csv").rows[0]
    assert (conv["m"], conv["n"], conv["k"]) == ("4096", "4", "27")
    assert 0 < float(conv["compute_share"]) < 1 and conv["bound"]
    seconds = float(conv["alone_ms"]) / 1000
    assert float(conv["flops_per_s"]) == pytest.approx(2 * 4096 * 4 * 27 / seconds, rel=1e-3)
    assert (conv["weight_bytes"], conv["output_bytes"]) == (str(28 * 4 * 4), str(4096 * 4 * 4))
    shown = command("show", "--columns", "roofline", "--columns", "memory").out
    assert re.search(r"Peaks +[\d.,]+ GFLOP/s in float32", shown) and "Most alive" in shown


def test_csv_has_every_column_whatever_is_chosen():
    def header(columns):
        return next(csv.reader(io.StringIO(traced_run().render("csv", columns=columns))))

    assert header("memory") == header(None)


def test_deeppools_format_has_the_keys_of_deeppools_own_vgg16_profile():
    lines = sample("published/deeppool_vgg16_a100.txt").read_text().splitlines()
    theirs = [line.split()[0] for line in lines if re.match(r"\w+\{.*\[(128|1)\]\S+ ", line)]
    run = summarise(request_of("vgg16", batch="128,1"))
    cases = [replace(c, rows=[replace(r, alone=steady(2)) for r in c.rows]) for c in run.cases]
    ours = deeppool(replace(run, cases=cases)).splitlines()
    assert ours[0] == "#config avg(ms) p50 p90 p99" and ours[1].endswith(" 2.000" * 4)
    assert ours[-1] == "SUM(avg) 44.000"
    assert [line.split()[0] for line in ours if "{" in line] == theirs
