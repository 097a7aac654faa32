"""What the CSV's writer puts in a column, its reader takes out again."""

import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import strategies
from support.runs import named_run, row, run_of, small_run

import jaxprof
from jaxprof.analysis.bounds import with_bounds
from jaxprof.analysis.chips import CHIPS
from jaxprof.errors import RequestError
from jaxprof.importers.formats import import_text
from jaxprof.reports.exports.csv_format import COLUMNS
from jaxprof.results.csv_columns import escape_formula, unescape_formula
from jaxprof.results.profile import Profile
from jaxprof.results.timing import Timing

# A CSV has no samples, kernels, peaks or parts of the model's memory to work these out from.
LOST = {
    *("processes", "difference_low", "difference_high", "kernels"),
    *("compute_share", "bandwidth_share", "roofline_share", "bound", "mfu"),
    *("model_memory_bytes", "model_temp_bytes"),
}


def lines_of(text):
    lines = csv.DictReader(io.StringIO(text))
    return [{name: line[name] for name in COLUMNS if name not in LOST} for line in lines]


def through_csv(run):
    return import_text(run.render("csv"), "run.csv")


@settings(max_examples=25)
@given(st.lists(strategies.cases(), min_size=1, max_size=2), st.booleans())
def test_every_column_comes_back_as_it_was_written(cases, partial):
    run = Profile("net", cases, partial=partial)
    assert lines_of(through_csv(run).render("csv")) == lines_of(run.render("csv"))


@given(strategies.hostile_texts | st.text("'=+-@ \t\xa0a"))
def test_no_cell_is_a_formula_and_each_gives_back_its_text(text):
    cell = escape_formula(text)
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert unescape_formula(cell) == text


def test_a_name_that_looks_escaped_already_keeps_its_apostrophe():
    assert [row.layer for row in through_csv(named_run("'=a", "=a")).rows] == ["'=a", "=a"]


def test_lower_bounds_come_back_and_are_not_taken_for_times():
    layer = row(0, "dense", Timing(), flops=10**12, bytes=10**6, compute_dtype="float16")
    run = run_of([layer], runtime=None, whole_model=Timing())
    back = through_csv(replace(run, cases=[with_bounds(run.cases[0], CHIPS["v100"])]))
    assert back.rows[0].lower_bound_ms == 8
    shown = " ".join(back.render().split())
    assert "lower bounds for NVIDIA V100" in shown
    assert "at least 8.00 ms layer by layer, or ? if all were fused" in shown
    with pytest.raises(RequestError, match="not measured times"):
        jaxprof.compare(back, back)


def test_the_csv_of_a_partial_run_cannot_pass_a_gate():
    back = through_csv(replace(small_run(), partial=True))
    assert len(back.cases) == 1
    with pytest.raises(RequestError, match="partial run"):
        jaxprof.compare(small_run(), back, fail_above="5%")


@pytest.mark.parametrize(
    ("header", "cell", "time_ms", "codes"),
    [
        ("Layer,Alone Ms", "1.5", 1.5, []),
        ("layer,alone_ms", "1.5 ms", 1.5, []),
        ("layer,alone_ms", "#DIV/0!", None, ["unread-cell"]),
    ],
)
def test_an_edited_header_or_time_keeps_its_row(header, cell, time_ms, codes):
    (case,) = import_text(f"{header}\na,{cell}\nb,2", "run.csv").cases
    assert [row.alone_ms for row in case.rows] == [time_ms, 2]
    assert [warning.code for warning in case.warnings] == codes


@pytest.mark.parametrize("cell", ["1.5 us", "1.5 s", "ms"])
def test_a_time_in_another_unit_is_not_taken_for_milliseconds(cell):
    (case,) = import_text(f"layer,alone_ms\na,{cell}\nb,2", "run.csv").cases
    assert [row.layer for row in case.rows] == ["b"] and case.warnings[0].code == "unread-line"
