from support.runs import row, run_of, small_run, steady, timing

from jaxprof.analysis.trust import is_rough
from jaxprof.results.timing import Burst, Timing

SHAKY = (8, 9, 10, 11, 12)


def warnings(run):
    return {warning.code: warning for warning in run.cases[0].warnings}


def test_a_steady_run_has_no_warnings():
    assert warnings(small_run()) == {}


def test_a_time_is_marked_by_its_uncertainty_and_warned_of_only_where_that_matters():
    wild = [1.0, 2.0, 3.0, 4.0, 9.0]
    rows = [row(0, "big", timing(*wild)), row(1, "tiny", timing(*(x / 200 for x in wild)))]
    run = run_of([*rows, row(2, "calm", steady(5)), row(3, "well known", timing(*SHAKY * 20))])
    assert [row.noisy for row in run.rows] == [True, True, False, True]
    assert [is_rough(row.alone) for row in run.rows] == [True, True, False, False]
    assert warnings(run)["noisy"].layers == ("big",)
    assert "--runs 100" in warnings(run)["noisy"].advice


def test_the_floor_is_judged_for_each_call():
    rows = [
        row(0, "low", steady(0.015)),
        row(1, "clear", steady(0.03)),
        row(2, "loop", steady(1.5), calls=100),
    ]
    run = run_of(rows)
    assert [row.on_floor for row in run.rows] == [True, False, True]
    assert "low, loop" in warnings(run)["dispatch-floor"].message
    assert "--batch" in warnings(run)["dispatch-floor"].advice


def test_too_few_samples_are_not_called_steady():
    run = run_of([row(0, "a", timing(1))], whole_model=timing(1))
    assert (run.rows[0].noisy, list(warnings(run))) == (None, ["few-samples"])


def test_an_update_that_copies_its_array_is_warned_of():
    run = run_of([row(0, "write", steady(5), kind="dynamic_update_slice"), row(1, "a", steady(5))])
    assert "Alone time of write includes a copy" in warnings(run)["copied-update"].message


def test_page_faults_are_warned_of_when_most_bursts_have_many():
    def faulting(*counts):
        return Timing.of([Burst(0, index, [6.0] * 5, count) for index, count in enumerate(counts)])

    run = run_of([row(0, "a", faulting(15000, 15000, 0)), row(1, "b", faulting(15000, 20, 20))])
    assert warnings(run)["page-faults"].message.startswith("The time of a includes")
