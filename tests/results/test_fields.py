"""A new field must say how it adds up, and whether it is saved."""

from collections import Counter
from dataclasses import fields, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import strategies
from support.runs import row, steady

from jaxprof.analysis.views import View, rows_in
from jaxprof.results.file_format.records import SAVED_FIELDS
from jaxprof.results.pooling import pool_cases
from jaxprof.results.profile import Case, Row, Tracing
from jaxprof.results.row_fields import BLOCK, PARTS, PROCESSES, ROW_FIELDS, add_up
from jaxprof.results.timing import Burst, Timing

ADDITIVE = (
    *("params", "flops", "bytes", "device_flops", "device_bytes", "recomputed_flops"),
    *("weight_bytes", "saved_bytes", "at_peak_bytes", "comm_bytes", "lower_bound_ms"),
    *("alone_ms", "in_model_ms", "comm_ms", "comm_exposed_ms", "comm_wait_ms", "energy_mj"),
)


def test_each_field_of_a_row_is_declared_in_the_table():
    assert list(ROW_FIELDS) == [field.name for field in fields(Row)]


@pytest.mark.parametrize("kind", SAVED_FIELDS, ids=lambda kind: kind.__name__)
def test_each_field_is_saved(kind):
    assert {field.name for field in fields(kind)} <= set(SAVED_FIELDS[kind])


def test_weights_add_up_over_a_block_but_not_over_one_layers_parts_or_processes():
    one = row(0, "a", steady(1), weight_bytes=40, in_model_ms=1.0)
    other = replace(one, alone=Timing.of([Burst(0, 0, [3.0] * 5)]), in_model_ms=3.0)
    assert [
        (made.weight_bytes, made.flops, made.alone_ms, made.in_model_ms)
        for made in (add_up([one, other], rules) for rules in (BLOCK, PARTS, PROCESSES))
    ] == [(80, 4000, 4, 4), (40, 4000, 4, 4), (40, 2000, 2, 2)]


@st.composite
def nested_cases(draw):
    paths = st.lists(st.sampled_from(["a1", "a2", "b"]), min_size=1, max_size=3).map("/".join)
    layers = draw(st.lists(paths, min_size=2, max_size=4, unique=True))
    rows = [draw(strategies.rows(at, layer, is_complete=True)) for at, layer in enumerate(layers)]
    kinds = st.sampled_from(["conv", "relu"])
    return Case([replace(x, kind=draw(kinds), operation=None) for x in rows], tracing=Tracing(5))


def totals(rows):
    sums = {name: sum(getattr(row, name) or 0 for row in rows) for name in ADDITIVE}
    return sums | sum((Counter(row.at_peak) for row in rows), Counter())


@settings(max_examples=25)
@given(nested_cases())
def test_totals_are_the_same_in_every_view_and_over_repeated_processes(case):
    expected = pytest.approx(totals(case.rows))
    for view in (View(depth=1), View(depth=2), View(group="kind"), View(group="pattern")):
        assert totals(rows_in(case, view)) == expected
    assert totals(pool_cases([case, case, case]).rows) == expected


@given(st.lists(st.none() | strategies.counts, min_size=2, max_size=4))
def test_a_count_is_unknown_if_that_of_any_part_is(counts):
    parts = [row(0, "a", Timing(), params=count, flops=count, bytes=count) for count in counts]
    expected = None if None in counts else sum(counts)
    for rules in (PARTS, BLOCK):
        whole = add_up(parts, rules)
        assert whole.params == whole.flops == whole.bytes == expected
