"""A job's rows lose what tracing added to its calls, and nothing else. All times are made up."""

from dataclasses import replace

import jax
import pytest

from jaxprof.attribution.tracing_slowdown import without_slowdown
from jaxprof.graph import internals
from jaxprof.job.tables.captured import ProgramTable
from jaxprof.job.tables.programs import TracedPrograms
from jaxprof.job.timing.functions import JaxprSummary, JittedFunctions
from jaxprof.results.communication import ALL_REDUCE, Collective, Mesh, MeshDevice
from jaxprof.results.profile import IDLE_ROW, Case, Kernel, Row, Tracing
from jaxprof.results.timing import Burst, Timing


def timing(*samples_ms):
    return Timing.of([Burst(0, 0, list(samples_ms))])


def steady(ms, calls=25):
    return timing(*[ms] * calls)


def row(name, ms, launches=1, **fields):
    kernels = [Kernel(name, "dot", ms, launches)] if launches else []
    fields = {"kernels": kernels, "in_model_estimated": False} | fields
    return Row(0, name, "dense", in_model_ms=ms, in_model=steady(ms), **fields)


def case_of(*rows, idle=0.0, device="cpu:0", **fields):
    rows = [replace(x, index=at) for at, x in enumerate([*rows, row(IDLE_ROW, idle, 0)])]
    return Case(device=device, rows=rows, tracing=Tracing(25), **fields)


def times(case):
    return [each.in_model_ms for each in case.rows]


def test_short_kernels_lose_what_tracing_added_and_a_long_one_keeps_its_time():
    case = case_of(row("long", 4.0), row("loop", 5.0, 2000), idle=1.0)
    found = without_slowdown(case, steady(10.0), steady(5.0), has_branches=True)
    assert times(found) == pytest.approx([4.0, 1.0, 0.0], abs=0.011)
    assert found.tracing.slowdown == pytest.approx(2.0)
    loop = found.rows[1]
    assert loop.in_model_estimated and loop.kernels[0].is_estimate
    assert loop.in_model.median_ms == loop.kernels[0].time_ms == pytest.approx(loop.in_model_ms)


def test_what_launches_cannot_explain_is_lost_in_proportion():
    case = case_of(row("long", 10.9), row("short", 0.1))
    found = without_slowdown(case, steady(11.0), steady(10.0), has_branches=False)
    assert times(found) == pytest.approx([10.9 / 1.1, 0.1 / 1.1, 0.0], abs=0.003)


def test_a_shared_kernel_is_lost_by_all_of_its_rows():
    shared = Kernel("fusion", "dot", 12.0, shares={"first": 0.75, "second": 0.25})
    case = case_of(row("first", 9.0, kernels=[shared]), row("second", 3.0, 0))
    found = without_slowdown(case, steady(12.0), steady(10.0), has_branches=False)
    assert times(found) == pytest.approx([7.5, 2.5, 0.0]) and found.rows[1].in_model_estimated


@pytest.mark.parametrize(("traced_ms", "idle_ms"), [(8.0, 1.0), (20.0, 0.0)])
def test_on_a_gpu_only_gaps_shrink(traced_ms, idle_ms):
    case = case_of(row("short", 4.0, 2000), idle=3.0, device="gpu:0")
    found = without_slowdown(case, steady(traced_ms), steady(6.0), has_branches=False)
    assert found.rows[0] == case.rows[0]
    assert found.rows[1].in_model_ms == pytest.approx(idle_ms) and found.rows[1].in_model_estimated


def test_collectives_and_devices_shrink_with_the_rows():
    sent = Kernel("sum", ALL_REDUCE, 2.4, collective=Collective(ALL_REDUCE, 8, 2, [], 3.6, 1.2))
    talking = row("sum", 2.4, kernels=[sent], comm_ms=3.6, comm_exposed_ms=2.4, comm_wait_ms=1.2)
    mesh = Mesh(members=[MeshDevice("cpu:0", 9.6, 1.2)])
    case = case_of(row("work", 9.6, 1000), talking, mesh=mesh)
    found = without_slowdown(case, steady(12.0), steady(10.0), has_branches=False)
    talking = found.rows[1]
    assert times(found) == [8.0, 2.0, 0.0] and found.mesh.members == [MeshDevice("cpu:0", 8.0, 1.0)]
    assert (talking.comm_ms, talking.comm_exposed_ms, talking.comm_wait_ms) == (3.0, 2.0, 1.0)
    assert talking.kernels[0].collective.time_ms == 3.0 and talking.comm_estimated


@pytest.mark.parametrize(
    ("traced", "nearby", "has_branches"),
    [
        pytest.param(steady(10.0), steady(9.7), False, id="slight"),
        pytest.param(steady(10.0), steady(12.0), False, id="faster"),
        pytest.param(timing(5, 7, 10, 14, 20), steady(9.0), False, id="noise"),
        pytest.param(timing(8, 10, 12), steady(9.0), False, id="few traced calls"),
        pytest.param(steady(10.0), steady(9.0, calls=3), False, id="few untraced calls"),
        pytest.param(steady(10.0), steady(4.0), False, id="more than tracing can add"),
        pytest.param(steady(10.0), steady(8.0), True, id="a loop that ran for longer"),
    ],
)
def test_what_is_not_known_to_be_tracings_stays_in_the_rows(traced, nearby, has_branches):
    case = case_of(row("long", 10.0, 10))
    assert without_slowdown(case, traced, nearby, has_branches) is case


def job_of(rows_ms, *stretches):
    """Each stretch has the number of its calls, their time, and whether they were traced."""
    functions = JittedFunctions()
    step = functions.step = functions.named("step", 0.0)
    programs = TracedPrograms(functions)
    programs._add(ProgramTable(0, "step", True, case_of(row("loop", rows_ms, 2000))))
    for calls, ms, is_traced in stretches:
        for _ in range(calls):
            step.calls += 1
            step.add_call_time(ms / 1000, is_traced)
        programs.cases()  # as each report of a running job does
    return programs


def test_a_table_made_before_the_untraced_calls_is_corrected_by_them():
    programs = job_of(6.0, (25, 6.0, True), (5, 2.5, False), (200, 2.0, False))
    (case,), (as_traced,) = programs.cases(), programs.cases(as_traced=True)
    assert case.excess == pytest.approx(0, abs=1e-5) and not case.warnings
    assert case.tracing.slowdown == pytest.approx(3) and as_traced.in_model_ms == 6.0


@pytest.mark.parametrize(
    ("rows_ms", "stretches", "excess"),
    [
        pytest.param(4.5, [(25, 6.0, True), (200, 2.0, False)], -0.25, id="rows lack work"),
        pytest.param(6.0, [(25, 6.0, True), (50, 2.0, False), (200, 1.0, False)], 1.0, id="start"),
        pytest.param(6.0, [(200, 1.0, False), (50, 2.0, False), (25, 6.0, True)], 1.0, id="late"),
    ],
)
def test_the_difference_can_still_fail(rows_ms, stretches, excess):
    (case,) = job_of(rows_ms, *stretches).cases()
    assert case.tracing.slowdown == pytest.approx(3) and case.excess == pytest.approx(excess)
    assert [each.code for each in case.warnings] == ["rows-differ"]


def test_rows_short_of_a_tiny_call_are_not_blamed_on_the_jobs_first_steps():
    (case,) = job_of(0.15, (25, 0.2, True), (200, 0.1, False)).cases()
    (warning,) = case.warnings
    assert warning.cause == "dispatch" and "synchronisation" in warning.advice


def test_a_cond_may_change_a_calls_work_as_a_while_loop_may():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.cond(x > 0, abs, lambda x: x, x))(1.0)
    assert JaxprSummary.of(internals.as_program(jaxpr)).has_branches
