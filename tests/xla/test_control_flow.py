"""While loops and conds: their layers, and how often those really ran."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.programs import WIDTH, sampler
from support.tracing import (
    assert_faithful,
    case_of,
    codes,
    measured,
    names_of,
    normal,
    traced,
    weights_of,
)

import jaxprof
from jaxprof.graph.counting import steering_inputs
from jaxprof.sources.tracing.static_case import static_case

W, X = normal(32, 32) / 6, normal(4, 32, seed=1)
PRODUCT = 2 * 4 * 32 * 32


def scoped(name, function):
    return lambda *arrays: jax.named_scope(name)(function)(*arrays)


def repeat(times, step, x):
    """The bound is an array, so this is a while loop."""
    return lax.fori_loop(0, jnp.asarray(times), lambda _, x: step(x), x)


def test_a_samplers_layers_are_counted_and_timed_for_each_token():
    case, rows = measured(*sampler(steps=7))
    assert list(rows)[:3] == ["while", "add", "proj"]
    assert (rows["while"].calls, rows["proj"].calls, rows["write"].calls) == (8, 7, 7)
    assert rows["proj"].flops == 7 * (2 * WIDTH * WIDTH + WIDTH) and rows["write"].in_place
    assert (rows["while"].params, rows["proj"].params) == (0, WIDTH * WIDTH)
    # Each call started again from the given position, and did not go on from the last call's.
    assert {kernel.launches for kernel in rows["proj"].kernels} == {7}
    assert rows["while"].in_model_ms > 0 and rows["(other)"].kernels == []
    assert case.time_per_call(rows["proj"]) == pytest.approx(rows["proj"].in_model_ms / 7)
    (loop,) = case.loops
    assert (loop.layer, loop.iterations) == ("while", 7) and case.output_error < 1e-6
    inside = sum(row.in_model_ms or 0 for row in case.rows if row.is_layer)
    assert inside <= 1.001 * 7 * loop.each.median_ms < case.in_model_ms
    shown = str(jaxprof.Profile("m", [case]))
    assert "Per call" in shown and "7 iterations of while" in shown


def test_calls_and_flops_are_unknown_until_it_has_run():
    case = case_of(*sampler(steps=7))
    assert {(row.calls, row.flops, row.bytes) for row in case.rows} == {(None, None, None)}
    assert case.dtype == "float32"


def test_only_what_reaches_a_predicate_is_not_fed_back():
    graph = traced(*sampler(steps=7)).graph
    assert [value.shape for value in steering_inputs(graph.whole)] == [()]

    def later(a, b, c):  # `b` reaches the condition in the second iteration.
        return lax.while_loop(
            lambda s: s[0] < 9, lambda s: (s[1].sum(), s[1] + 1, -s[2]), (a, b, c)
        )

    whole = traced(later, jnp.zeros(()), jnp.ones(2), jnp.ones(3)).graph.whole
    assert sorted(value.shape for value in steering_inputs(whole)) == [(), (2,)]


def test_a_switch_in_a_scan_counts_each_branch_and_one_that_never_ran_costs_nothing():
    def model(w, x, choices):
        arms = [scoped(name, lambda x: jnp.tanh(x @ w)) for name in ("a", "b", "never")]
        return lax.scan(lambda x, choice: (lax.switch(choice, arms, x), None), x, choices)[0]

    case, rows = measured(model, W, normal(256, 32), jnp.array([0, 1, 0, 0, 1]))
    assert [rows[name].calls for name in ("cond", "a", "b", "never")] == [5, 3, 2, 0]
    assert rows["a"].flops == 1.5 * rows["b"].flops > 0 and rows["a"].alone_ms > 0
    assert (rows["never"].flops, rows["never"].in_model_ms, rows["never"].alone_ms) == (0, 0, 0)
    assert "never never ran" in str(jaxprof.Profile("m", [case])) and case.output_error < 1e-6


def test_nested_and_vmapped_loops_count_what_the_device_runs():
    def model(w, x, lengths):
        def example(x, length):
            return repeat(length, lambda x: repeat(2, scoped("dense", lambda x: x @ w), x), x)

        return jax.vmap(example)(x, lengths)

    case, rows = measured(model, W, X, jnp.array([1, 3, 2, 0]))
    assert (rows["dense"].calls, rows["dense"].flops) == (6, 6 * PRODUCT)
    assert case.output_error < 1e-6 and "lost-events" not in codes(case)


def test_a_loop_inside_one_layer_stays_there_and_has_its_flops():
    model = scoped("solve", lambda w, x, n: repeat(n, lambda x: x @ w, x))
    case, rows = measured(lambda w, x, n: model(w, x, n), W, X, jnp.int32(3), alone=False)
    assert [row.layer for row in case.rows if row.is_layer] == ["solve"]
    assert (rows["solve"].flops, case.loops[0].iterations) == (3 * PRODUCT, 3)


def test_what_is_inside_a_loop_renames_nothing_outside_it():
    def model(w, x, n):
        dense = scoped("dense", lambda x: x @ w)
        x = dense(repeat(n, dense, dense(x)))
        with jax.named_scope("generate"):
            return repeat(n, dense, 2 * x) + 1

    prepared = traced(model, W, X, jnp.int32(2))
    released = [row.layer for row in static_case(prepared.unopened()).rows]
    assert released == ["dense", "while", "dense#2", "generate"]
    assert [name for name in names_of(model, W, X, jnp.int32(2)) if "add" not in name] == [
        *("dense", "while", "dense#3", "dense#2", "generate", "generate/dense")
    ]
    assert_faithful(prepared, model(W, X, 2), W.size)


NET = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(3)])


def descend(params, x):
    gradient = jax.grad(lambda params: (NET.apply(params, x) ** 2).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradient)


@pytest.mark.parametrize(
    ("step", "calls"),
    [
        (lambda params, x, n: repeat(n, lambda params: descend(params, x), params), 3),
        (lambda params, x, n: lax.cond(n > 0, lambda: descend(params, x), lambda: params), 1),
    ],
    ids=["while", "cond"],
)
def test_a_training_step_inside_has_both_passes_and_its_optimizer(step, calls):
    params = weights_of(traced(NET, X))
    plain = {row.label: row.flops for row in case_of(descend, params, X).rows}
    case, rows = measured(jax.jit(step, donate_argnums=0), params, X, jnp.int32(3), runs=1)
    assert "layers_0 (backward)" in plain and "(optimizer)" in plain
    assert {label: rows[label].flops for label in plain} == {k: calls * v for k, v in plain.items()}
    assert "hidden-gradient" not in codes(case) and case.output_error < 1e-5
    assert rows["(optimizer)"].in_place


def gated(w, x):
    with jax.named_scope("block"):
        arm = scoped("dense", lambda x: jnp.tanh(x @ w))
        return lax.cond(x.sum() < 1e9, arm, lambda x: x, x)


@pytest.mark.parametrize("is_own_gradient", [False, True])
def test_the_backward_pass_of_a_cond_goes_to_its_layers(is_own_gradient):
    model = jax.grad(lambda w, x: gated(w, x).sum()) if is_own_gradient else gated
    case, rows = measured(model, W, X, backward=True, runs=1)
    assert rows["block/dense"].flops >= PRODUCT <= rows["block/dense (backward)"].flops
    assert rows["block"].flops < PRODUCT and case.output_error < 1e-5


def test_a_loop_that_does_not_end_is_stopped_and_real_inputs_are_asked_for(monkeypatch):
    def model(w, x):
        return lax.while_loop(lambda x: (x * x).sum() >= 0, lambda x: jnp.tanh(x @ w), x)

    monkeypatch.setenv("JAXPROF_LOOP_SECONDS", "0.2")
    with pytest.raises(
        jaxprof.JaxprofError, match=r"(?s)'while' had not .*0.2 s.*--input"
    ) as caught:
        measured(model, W, X, alone=False)
    assert caught.value.exit_code == 2
    monkeypatch.setenv("JAXPROF_LOOP_SECONDS", "soon")
    with pytest.raises(jaxprof.JaxprofError, match="JAXPROF_LOOP_SECONDS cannot be 'soon'"):
        measured(model, W, X, alone=False)


def test_a_branch_that_never_ran_has_no_part_in_a_cond_that_is_one_kernel():
    def model(w, x, n):
        arms = scoped("never", lambda x: x @ w @ w), scoped("taken", jnp.tanh)
        return repeat(n, lambda x: lax.cond(x.sum() > 1e9, *arms, x), x)

    _, rows = measured(model, normal(4, 4), normal(1, 4), jnp.int32(3), alone=False)
    assert (rows["never"].calls, rows["never"].in_model_ms, rows["never"].kernels) == (0, 0, [])
    assert rows["cond"].kind == "cond" and rows["taken"].within == rows["cond"].within == "while"


def test_backward_adds_no_name_of_its_own_to_those_inside_a_cond_or_a_custom_derivative():
    @jax.custom_vjp
    def solve(w, x):
        return repeat(2, scoped("inner", lambda x: x @ w), x)

    solve.defvjp(lambda w, x: (solve(w, x), x), lambda x, g: (x.T @ g, g))

    def model(w, x):
        return gated(w, solve(w, x))

    names = set(names_of(model, W, X, backward=True))
    assert {"inner", "block/dense"} <= names
    assert not [name for name in names if "jaxprof" in name or "broadcast" in name]


def test_against_a_run_that_has_a_loop_as_one_row_its_layers_are_added_to_that():
    case, rows = measured(*sampler(steps=3))
    inside_ms = sum(row.in_model_ms or 0 for row in case.rows if row.is_layer)
    whole = replace(case, rows=[replace(rows["while"], in_model_ms=inside_ms)])
    new, old = (jaxprof.Profile("m", [each]) for each in (case, whole))
    for runs in ((old, new), (new, old)):
        (row,) = (row for row in jaxprof.compare(*runs).rows if row.layer[0] != "(")
        assert row.layer == "while" and row.times_ms == pytest.approx([inside_ms] * 2, abs=1e-5)
    assert "proj" in [row.layer for row in jaxprof.compare(new, new).rows]


def test_a_check_of_a_loops_result_never_sees_one_that_was_cut_short():
    def check(count):
        assert count == 300
        return count

    def solve(x):
        count, x = jax.lax.while_loop(lambda s: s[0] < 300, lambda s: (s[0] + 1, s[1] @ x), (0, x))
        return x * jax.pure_callback(check, jax.ShapeDtypeStruct((), "int32"), count)

    run = jaxprof.profile(solve, jnp.eye(4), runs=1, in_model=False, save=False)
    assert {row.layer: row.calls for row in run.rows}["dot_general"] == 300
