"""A new field must say how it adds up, and whether it is saved."""

from dataclasses import fields, replace

import pytest
from support.runs import row, steady

from jaxprof.results.adding_up import BLOCK, PARTS, PROCESSES, added_up
from jaxprof.results.file_format.saved_fields import SAVED_FIELDS
from jaxprof.results.profile import Row
from jaxprof.results.timing import Burst, Timing


@pytest.mark.parametrize("rules", [PARTS, BLOCK, PROCESSES], ids=["parts", "block", "processes"])
def test_each_field_of_a_row_has_a_rule(rules):
    assert set(rules) == {field.name for field in fields(Row)}


@pytest.mark.parametrize("kind", SAVED_FIELDS, ids=lambda kind: kind.__name__)
def test_each_field_is_saved(kind):
    assert {field.name for field in fields(kind)} <= set(SAVED_FIELDS[kind])


def test_weights_add_up_over_a_block_but_not_over_one_layers_parts_or_processes():
    one = row(0, "a", steady(1), weight_bytes=40, in_model_ms=1.0)
    other = replace(one, alone=Timing.of([Burst(0, 0, [3.0] * 5)]), in_model_ms=3.0)
    assert [
        (made.weight_bytes, made.flops, made.alone_ms, made.in_model_ms)
        for made in (added_up([one, other], rules) for rules in (BLOCK, PARTS, PROCESSES))
    ] == [(80, 4000, 4, 4), (40, 4000, 4, 4), (40, 2000, 2, 2)]
