"""Each recompile is given its cause."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.jobs import words

import jaxprof
from jaxprof.results.job import NEW_BODY, ArgumentChange

X = np.ones((8, 4), "float32")


def compiles_of(function, *calls):
    with jaxprof.record(skip=100, save=False) as job:
        for arguments in calls:
            function(*(arguments() if callable(arguments) else arguments))
    return [each for each in job.job[0].compiles if each.function], job


@dataclasses.dataclass(frozen=True)
class Config:
    name: str = "base"
    rate: float = 0.1


def split(x):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "data")
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))


@pytest.mark.parametrize(
    ("batch", "config", "change"),
    [
        ({"x": X[:3]}, Config(), ("batch['x']", "shape", "8x4", "3x4")),
        ({"x": X.astype("float16")}, Config(), ("batch['x']", "dtype", "float32", "float16")),
        (
            lambda: {"x": split(X)},
            Config(),
            ("batch['x']", "sharding", "uncommitted", "P('data') on data=2"),
        ),
        ({"x": X}, Config(rate=0.2), ("config.rate", "static value", "0.1", "0.2")),
        ({"x": X, "y": X}, Config(), ("batch", "structure", "dict of 1", "dict of 2 with ['y']")),
    ],
)
def test_a_recompile_names_the_argument_and_its_old_and_new_value(batch, config, change):
    step = jax.jit(lambda batch, config: batch["x"] * config.rate, static_argnames="config")
    second = (batch() if callable(batch) else batch, config)
    (first, again), _ = compiles_of(step, ({"x": X}, Config()), second, ({"x": X}, Config()))
    assert (first.is_again, first.changes) == (False, [])
    assert (again.is_again, again.changes) == (True, [ArgumentChange(*change)])
    assert again.xla_ms > 0 and again.place.function == "compiles_of"


def test_a_number_is_static_only_where_jit_takes_it_so():
    def step(x, scale):
        return x * scale

    (_, again), _ = compiles_of(jax.jit(step), (X, 1.0), (X, 2.0), (X, np.float32(2)))
    assert again.changes == [ArgumentChange("scale", "dtype", "weak float32", "float32")]
    (_, again), _ = compiles_of(eqx.filter_jit(step), (X, 1.0), (X, 2.0))
    assert again.changes == [ArgumentChange("scale", "static value", "1.0", "2.0")]


def test_a_modules_mode_is_named_by_its_attribute():
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    step = nnx.jit(lambda model, x: model(x))
    (_, again), _ = compiles_of(step, (model, X), lambda: (model.eval() or model, X))
    assert again.changes == [
        ArgumentChange("model.layers[0].deterministic", "static value", "False", "True")
    ]


def scaled(x, scale):
    return x * scale


@pytest.mark.parametrize("new", [lambda: lambda x: x * 2, lambda: partial(scaled, scale=2)])
def test_a_function_that_is_jitted_anew_in_a_loop_is_one_row_and_a_finding(new):
    compiles, job = compiles_of(lambda: jax.jit(new())(X), *[()] * 6)
    assert [each.cause for each in compiles] == ["first call", *["jitted anew"] * 5]
    assert "so it was compiled 5 more times. Call jit once" in words(job.render())


def test_one_function_that_is_jitted_again_is_no_recompile_and_nor_is_its_gradient():
    def loss(x):
        return (x * x).sum()

    gradient = jax.grad(loss)
    compiles, _ = compiles_of(lambda: (jax.jit(loss)(X), jax.jit(gradient)(X)), *[()] * 3)
    assert [(each.function, each.is_again) for each in compiles] == [
        ("loss", False),
        ("loss#2", False),
    ]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scan", lambda: jax.lax.scan(lambda total, row: (total + row, None), X[0], X)),
        ("map", lambda: jax.lax.map(lambda row: row + 1, X)),
        ("fori_loop", lambda: jax.lax.fori_loop(0, 3, lambda _, x: x + 1, X)),
        ("while_loop", lambda: jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, X[0, 0])),
        ("cond", lambda: jax.lax.cond(True, lambda x: x + 1, lambda x: x, X)),
        ("switch", lambda: jax.lax.switch(0, [lambda x: x + 1, lambda x: x], X)),
    ],
)
def test_eager_control_flow_with_a_new_body_is_a_recompile(name, call):
    (again,), job = compiles_of(call, (), (), ())
    assert (again.function, again.count, again.cause) == (f"eager {name}", 2, NEW_BODY)
    assert again.is_again and f"jax.lax.{name}(" in again.place.text
    finding = f"The eager {name} at {again.place.short} was compiled 2 more times, since its body"
    assert finding in words(job.render())


def test_an_eager_scan_with_one_body_is_compiled_again_only_for_another_length():
    def body(x, _):
        return x + 1, None

    (again,), _ = compiles_of(lambda n: jax.lax.scan(body, X, length=n), (2,), (2,), (3,))
    assert (again.count, again.changes) == (1, [ArgumentChange("length", "static value", "2", "3")])


def scan_through(kernel, x=X, length=2):
    """As BlackJAX's `inference_loop`, whose body is one call whatever the kernel."""
    jax.lax.scan(jax.jit(lambda state, _: (kernel(state), None)), x, length=length)


def repeated(times):
    def kernel(x):
        for _ in range(times or len(x)):
            x = jax.lax.sin(x)
        return x

    return kernel


@pytest.mark.parametrize("length", [2, 3])
@pytest.mark.parametrize(
    "kernels",
    [
        (jax.lax.sin, jax.lax.cos),
        (jax.nn.relu, jax.nn.softplus),
        (repeated(1), repeated(2)),
        [lambda x, f=f: jax.lax.map(f, x) for f in (jax.lax.sin, jax.lax.cos)],
    ],
    ids=["operation", "library function", "depth", "inner loop"],
)
def test_eager_scans_of_different_programs_from_one_line_are_first_compiles(kernels, length):
    compiles, _ = compiles_of(scan_through, (kernels[0],), (kernels[1], X, length))
    assert not any(each.is_again for each in compiles)


@pytest.mark.parametrize("kernel", [repeated(None), jax.nn.softmax, lambda x: x - x.mean(0)])
@pytest.mark.parametrize(
    ("x", "length", "changed"),
    [(X, 2, []), (X, 3, ["static value"]), (X[:1], 2, ["shape"]), (X.astype("f2"), 2, ["dtype"])],
)
def test_an_eager_scan_of_the_same_nested_program_is_a_recompile(kernel, x, length, changed):
    compiles, _ = compiles_of(scan_through, (kernel,), (kernel, x, length))
    (again,) = [each for each in compiles if each.is_again]
    assert [each.what for each in again.changes] == changed


def test_a_line_that_compiles_an_eager_operation_in_each_step_is_found():
    step = jax.jit(lambda x: x @ x.T)
    with jaxprof.record(skip=100, save=False) as job:
        for size in range(8):
            step(X)
            jax.lax.neg(np.ones(1001 + size, "float32"))
    assert "compiled 7 programs during the steps" in words(job.render())


@pytest.mark.parametrize("from_one_line", [False, True])
def test_two_uses_of_one_piece_of_code_are_two_functions(from_one_line):
    def make(scale):
        def step(x):
            return x * scale

        return jax.jit(step)

    with jaxprof.record(skip=100, save=False) as job:
        steps = [make(1), make(2)]
        for each in steps * 3 if from_one_line else ():
            each(X)
        for _ in range(0 if from_one_line else 3):
            steps[0](X)
            steps[1](X)
    (part,) = job.job
    assert {x.name: x.calls for x in part.phases if x.calls} == {"step": 3, "step#2": 3}
    assert not any(each.is_again for each in part.compiles)


def test_each_cause_has_its_own_fix_and_saving():
    step = jax.jit(lambda x, scale: x * scale)
    with jaxprof.record(skip=100, save=False) as job:
        step(X, 1.0), step(X[:3], 1.0), step(X, scale=1.0)
    text = words(job.render())
    assert "once more (x: shape 8x4 → 3x4). Pad it" in text
    assert "structure 2 positional of 2 arguments → 1 positional of 2 arguments)" in text


def test_a_loop_under_no_tracing_runs_and_is_traced():
    step = jax.jit(lambda x: x @ x.T)
    with jaxprof.record(save=False) as job:
        step(X)
        with jax.no_tracing():
            for _ in range(8):
                step(X)
            with pytest.raises(RuntimeError, match="no_tracing"):
                step(X[:3])
    assert job.cases[0].tracing.calls == 6


def test_what_a_callback_compiles_is_not_a_recompile_of_its_program():
    def log(values, count):
        jnp.asarray(values)[: int(count)]

    @jax.jit
    def train(x):
        for count in range(1, 4):
            jax.debug.callback(log, x, count)
        return x + 1

    with jaxprof.record(skip=100, save=False) as job:
        train(np.ones(11, "float32")).block_until_ready()
        jax.effects_barrier()
    own = [each for each in job.job[0].compiles if each.function]
    in_log = [each for each in job.job[0].compiles if each.place.function.endswith("log")]
    assert [(each.function, each.count) for each in own] == [("train", 1)]
    assert sum(each.count for each in in_log) >= 3
