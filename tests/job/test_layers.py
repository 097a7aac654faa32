"""A job's programs get the rows that `layers` gives them."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import jobs
from support.jobs import time_of

import jaxprof
from jaxprof.importers.formats import import_run
from jaxprof.request import parse_request
from jaxprof.runner.run import summarise

X = np.ones((128, 128), "float32")


def facts(rows):
    return [(x.layer, x.direction, x.kind, x.flops, x.params) for x in rows if x.is_layer]


def assert_all_is_named(case):
    kernels = [(row.layer, k.operation) for row in case.rows for k in row.kernels]
    assert case.tracing.is_complete and kernels
    assert [kernel for kernel in kernels if kernel[0] == "(other)"] == []


@pytest.mark.parametrize(
    ("style", "heavy", "light"),
    [
        ("LINEN", "wide", "head"),
        ("NNX", "layers/3", "layers/0"),
        ("EQUINOX", "model/layers/1", "model/layers/0"),
        ("SHARDED", "wide", "narrow"),
    ],
)
def test_a_training_step_has_the_names_flops_and_passes_of_layers(style, heavy, light):
    script = jobs.defined(getattr(jobs, style))
    with jaxprof.record() as job:
        script["main"]()
    step, *arguments = script["make"]()
    expected = summarise(parse_request(step, *arguments))
    case = job.cases[0]
    assert (case.program, case.batch, case.has_backward) == ("train_step", 64, True)
    assert facts(case.rows) == facts(expected.rows)
    assert_all_is_named(case)
    assert time_of(case, heavy) > time_of(case, light) > 0
    assert [each.program for each in job.cases[1:]] == ["eval_step"] * (style == "LINEN")
    if style == "SHARDED":
        sent = {row.layer: row.comm_bytes for row in case.rows if row.direction == "backward"}
        assert (case.devices, sent["wide"]) == (2, 4 * 257 * 1024)


def test_one_jitted_block_that_is_called_twice_keeps_its_calls_apart():
    block = jax.jit(lambda w, x: jnp.tanh(x @ w))

    @jax.jit
    def model(weights, x):
        for name in ("first", "second"):
            with jax.named_scope(name):
                x = block(weights[name], x)
        with jax.named_scope("loop"):
            return jax.lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, weights["loop"])[0]

    weights = {"first": X, "second": X, "loop": np.stack([X] * 3)}
    with jaxprof.record(save=False) as job:
        for _ in range(8):
            model(weights, X).block_until_ready()
    (case,) = job.cases
    assert_all_is_named(case)
    assert all(time_of(case, name) > 0 for name in ("first", "second", "loop"))


def ahead_of_time(function):
    return jax.jit(function).lower(X, X).compile()


def pmapped(function):
    mapped = jax.pmap(function, devices=jax.devices("cpu"))
    return lambda w, x: mapped(np.stack([w, w]), np.stack([x, x]))


@pytest.mark.parametrize("jit", [ahead_of_time, pmapped, lambda f: jax.jit(partial(f))])
def test_a_function_gets_its_table_however_it_was_compiled(jit):
    def predict(w, x):
        with jax.named_scope("product"):
            return x @ w

    with jaxprof.record(save=False) as job:
        function = jit(predict)
        for _ in range(8):
            jax.block_until_ready(function(X, X))
    (part,), (case,) = job.job, job.cases
    assert (part.steps.function, part.steps.count, case.program) == ("predict", 8, "predict")
    assert [each.function for each in part.compiles if each.function] == ["predict"]
    assert time_of(case, "product") > 0


def test_a_function_that_ran_before_the_block_is_traced_and_is_never_compiled_again():
    traces = []

    @jax.jit
    def step(x):
        traces.append(np.random.rand())
        return x @ x

    x = jnp.asarray(X)
    step(x)
    for _ in range(2):
        np.random.seed(1)
        with jaxprof.record(save=False) as job:
            for _ in range(8):
                step(x).block_until_ready()
        assert [each for each in job.job[0].compiles if each.function] == []
        assert [case.program for case in job.cases] == ["step"]
        assert np.random.rand() == np.random.RandomState(1).rand()
    seen = len(traces)
    step(x)
    assert len(traces) == seen


def test_a_function_that_traces_otherwise_the_second_time_gets_no_wrong_table():
    depth = [1]

    @jax.jit
    def step(x):
        for _ in range(depth[0]):
            x = x @ x
        return x

    with jaxprof.record(save=False) as job:
        for _ in range(6):
            step(X).block_until_ready()
        depth[0] = 3
    assert job.cases == []
    assert "step has no per-layer table. It gave different operations" in job.job[0].notes[0]


@pytest.mark.parametrize(("skip", "traced"), [(0, range(1, 26)), (30, range(31, 56))])
def test_skip_moves_the_window(skip, traced):
    step = jax.jit(lambda x: x @ x)
    with jaxprof.record(skip=skip, save=False) as job:
        for _ in range(60):
            step(X).block_until_ready()
    groups = job.job[0].steps.groups
    assert [number for number, x in enumerate(groups, 1) if x.is_traced] == list(traced)
    assert job.cases[0].tracing.calls == 25


def test_a_job_that_ends_before_the_window_says_so():
    with jaxprof.record(skip=5, save=False) as job:
        step = jax.jit(lambda x: x @ x)
        step(X), step(X)
    assert "the job ended after 2 steps, and --skip is 5" in job.job[0].notes[0]


def test_the_scripts_own_profiler_comes_first(tmp_path):
    step = jax.jit(lambda x: x @ x)
    with jaxprof.record(save=False) as job:
        for _ in range(5):
            step(X).block_until_ready()
        with jax.profiler.trace(tmp_path / "own"):
            for _ in range(7):
                step(X).block_until_ready()
    assert import_run(str(tmp_path / "own")).cases[0].tracing.calls == 7
    assert job.cases[0].tracing.calls == 2
    assert "jaxprof did not trace" in job.job[0].notes[0]


def test_a_step_that_closes_over_its_data_and_takes_a_python_number():
    data = jnp.ones((64, 16))

    def loss(state, at):
        return ((jax.lax.dynamic_slice_in_dim(data, at, 8) @ state) ** 2).mean()

    step = jax.jit(lambda state, at: state - 0.1 * jax.grad(loss)(state, at))
    constant = jax.jit(lambda: data.T @ data)
    with jaxprof.record(save=False) as job:
        state = np.ones((16, 4), "float32")
        for at in range(8):
            state, _ = step(state, at), constant()
    trained, other = job.cases
    assert sum(row.params or 0 for row in trained.rows) == 16 * 4
    assert [row.kind for row in other.rows if row.flops] == ["matmul"]


def test_a_second_trace_that_raises_is_quoted_and_a_limit_on_traces_is_no_obstacle():
    traces = []

    @jax.jit
    def once(x):
        traces.append(x)
        if traces[1:]:
            raise ValueError("traced twice\nLinear(")
        return x @ x

    limited = eqx.filter_jit(eqx.debug.assert_max_traces(lambda x: x @ x, max_traces=1))
    with jaxprof.record(save=False) as job:
        for _ in range(6):
            jax.block_until_ready((once(X), limited(X)))
    assert [case.program for case in job.cases] == ["<lambda>"]
    assert job.job[0].notes == [
        "once has no per-layer table. Tracing it again raised ValueError: traced twice"
    ]


def test_the_backward_pass_of_a_mapped_scan_belongs_to_its_cell():
    class Recurrent(eqx.Module):
        cell: eqx.nn.GRUCell

        def __call__(self, xs):
            return jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(4), xs)[0]

    def step(model, x):
        return eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model)

    model = jax.eval_shape(lambda: Recurrent(eqx.nn.GRUCell(2, 4, key=jax.random.key(0))))
    rows = jaxprof.summary(step, model, np.ones((3, 5, 2), "float32")).rows
    heaviest = max(rows, key=lambda row: row.flops)
    assert (heaviest.layer, heaviest.direction, heaviest.calls) == ("cell", "backward", 5)


def test_a_layer_whose_result_the_gradient_does_not_need_keeps_its_backward_pass():
    def step(model, x):
        return eqx.filter_grad(lambda model: model(x).sum())(model)

    model = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0))
    rows = {row.label: row for row in jaxprof.summary(step, model, np.ones(8, "float32")).rows}
    assert (rows["layers/1 (backward)"].flops, rows["relu (backward)"].flops) == (256, 8)


def test_an_operation_that_is_made_of_jitted_ones_stays_one_row():
    def step(w, x):
        return w - jax.grad(lambda w: (jax.nn.softmax(x @ w) @ x).var())(w)

    jitted = jax.jit(step)
    with jaxprof.record(save=False) as job:
        for _ in range(6):
            jitted(X, X).block_until_ready()
    assert facts(job.cases[0].rows) == facts(jaxprof.summary(step, X, X).rows)


def test_a_step_that_has_since_lost_its_dropout_gets_no_wrong_table():
    drops = [True]

    @jax.jit
    def step(x, key):
        for _ in range(40):
            x = jnp.tanh(x @ x)
        return x * jax.random.bits(key, x.shape) if drops else x

    with jaxprof.record(save=False) as job:
        for _ in range(5):
            step(X[:4, :4], jax.random.key(0))
        drops.clear()
    assert job.cases == [] and "It gave different operations" in job.job[0].notes[0]


def test_a_step_may_partition_its_model_with_a_mask_that_it_closes_over():
    model = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(0))
    mask = eqx.tree_at(lambda x: x.layers[1].weight, jax.tree.map(lambda _: False, model), True)

    def step(model, x):
        trained, frozen = eqx.partition(model, mask)
        return eqx.filter_grad(lambda part: (eqx.combine(part, frozen)(x) ** 2).sum())(trained)

    rows = jaxprof.summary(step, model, np.ones(2, "float32")).rows
    assert [row.layer for row in rows if row.direction == "backward" and row.mnk] == ["layers/1"]
