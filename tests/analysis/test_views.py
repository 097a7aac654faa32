import pytest
from support.runs import row, run_of, small_run, steady

from jaxprof.analysis.views import View, select
from jaxprof.results.timing import Timing


def lines(run, **view):
    return select(run.cases[0], View(**view))[0]


def test_sorting_by_time_adds_the_cumulative_share():
    found = lines(small_run(), sort="time")
    assert [line.row.layer for line in found] == ["fire2/expand", "head", "fire2/squeeze", "stem"]
    assert [line.cumulative_share for line in found] == pytest.approx([0.4, 0.7, 0.9, 1.0])
    assert {line.cumulative_share for line in lines(small_run())} == {None}


def test_top_takes_the_costliest_and_keeps_their_shares_of_the_whole():
    found = lines(small_run(), top=2)
    assert [(line.row.layer, line.share) for line in found] == [
        ("fire2/expand", 0.4),
        ("head", 0.3),
    ]


def test_depth_adds_up_a_block():
    stem, block, _ = (line.row for line in lines(small_run(), depth=1))
    assert stem == small_run().rows[0]
    assert (block.layer, block.kind, block.index) == ("fire2", "block", 1)
    assert (block.alone_ms, block.params, block.flops, block.alone.p99_ms) == (6, 200, 4000, None)


def test_a_parents_own_operations_roll_up_with_it():
    rows = [
        row(0, "a/b/dense", steady(1)),
        row(1, "a/relu", steady(1), path=["a"], operation="relu"),
        row(2, "relu", steady(1), path=[], operation="relu"),
        row(3, "relu#2", steady(1), path=[], operation="relu", occurrence=2),
    ]
    names = [[line.row.layer for line in lines(run_of(rows), depth=n)] for n in (1, 2)]
    assert names == [["a", "relu", "relu#2"], ["a/b", "a/relu", "relu", "relu#2"]]


def test_an_unknown_part_makes_sums_and_shares_unknown():
    run = run_of(
        [row(0, "a/x", steady(1)), row(1, "a/y", Timing(), flops=None), row(2, "b", steady(1))]
    )
    block, other = lines(run, depth=1)
    assert (block.row.alone_ms, block.row.flops, other.share) == (None, None, None)
