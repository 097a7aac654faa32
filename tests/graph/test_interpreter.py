"""The interpreter computes what was traced, and its hooks reach inside all control flow."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec
from support.tracing import normal, quick_jit, traced

from jaxprof.graph.counting import CountingModel
from jaxprof.graph.interpreter import Interpreter
from jaxprof.graph.ops import nested_ops

X, TABLE = normal(2, 4), normal(4, 4, seed=1)


def plain(f, x):
    return f(x @ TABLE) * 2.0


def scan(f, x, **settings):
    def step(carry, row):
        return (f(carry[0] @ TABLE + row), carry[1] + 1), (carry[0] * x, carry[1])

    return lax.scan(step, (x, 0), normal(3, 4), **settings)


def scan_without_carry(f, x):
    return lax.map(f, x)


def while_loop(f, x, limit=3):
    def step(state):
        return state[0] + 1, f(state[1] @ TABLE + x)

    return lax.while_loop(lambda state: state[0] < limit, step, (0, x))[1]


def while_loop_under_vmap(f, x):
    return jax.vmap(partial(while_loop, f))(x, jnp.array([1, 3]))


def cond(f, x):
    branches = [jnp.negative, lambda y: f(y @ TABLE), jnp.square]
    return lax.switch(jnp.isfinite(x).all().astype(int), branches, x)


def jit(f, x):
    return jax.jit(lambda y: f(y) * 2.0)(x)


def remat(f, x):
    return jax.checkpoint(lambda y: f(y) * 2.0)(x)


def custom_jvp(f, x):
    function = jax.custom_jvp(lambda y: f(y))
    function.defjvps(lambda tangent, *_: tangent)
    return function(x)


def custom_vjp(f, x):
    function = jax.custom_vjp(lambda y: f(y))
    function.defvjp(lambda y: (f(y), None), lambda _, cotangent: (cotangent,))
    return function(x)


def shard_map(f, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    rows = PartitionSpec("rows")
    return jax.shard_map(
        lambda y: lax.psum(f(y), "rows") + y, mesh=mesh, in_specs=rows, out_specs=rows
    )(x)


def nested(f, x):
    return scan(partial(while_loop, partial(cond, partial(remat, f))), x)


PROGRAMS = {
    "reversed_scan": partial(scan, reverse=True),
    "unrolled_scan": partial(scan, unroll=2),
    **{
        each.__name__: each
        for each in (
            *(plain, scan, scan_without_carry, while_loop, while_loop_under_vmap, cond, jit),
            *(remat, custom_jvp, custom_vjp, shard_map, nested),
        )
    },
}


class SineAsCosine(Interpreter):
    def enters(self, op):
        return True

    def bind(self, op, operands):
        return [lax.cos(*operands)] if op.primitive == "sin" else super().bind(op, operands)


def graph_of(program):
    """Returns the graph of the program with a sine inside, and the arrays that it takes."""
    prepared = traced(lambda x: program(lax.sin, x), X)
    loaders = prepared.loaders()
    return prepared.graph, [loaders[value]() for value in prepared.graph.whole.inputs]


def assert_same(results, function):
    for ours, theirs in zip(results, jax.tree.leaves(quick_jit(function)(X)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_hook_replaces_an_operation_at_any_depth_and_without_one_nothing_changes(name):
    graph, arrays = graph_of(PROGRAMS[name])
    for interpreter, f in (Interpreter(), lax.sin), (SineAsCosine(graph.constants), lax.cos):
        results = quick_jit(partial(interpreter.run_body, graph.whole.body))(*arrays)
        assert_same(results, partial(PROGRAMS[name], f))


def test_an_operation_that_is_not_entered_reaches_the_hook_whole():
    seen = []

    class ScansOnly(Interpreter):
        def enters(self, op):
            return op.primitive == "scan"

        def bind(self, op, operands):
            seen.append(op.primitive)
            return super().bind(op, operands)

    graph, arrays = graph_of(nested)
    jax.eval_shape(partial(ScansOnly(graph.constants).run_body, graph.whole.body), *arrays)
    assert "while" in seen and not {"scan", "cond", "sin"} & set(seen)


def test_a_rebuilt_scan_keeps_its_settings():
    graph, arrays = graph_of(partial(scan, reverse=True, unroll=2))
    run = partial(SineAsCosine(graph.constants).run_body, graph.whole.body)
    (loop,) = (each for each in jax.make_jaxpr(run)(*arrays).eqns if each.primitive.name == "scan")
    assert [loop.params[name] for name in ("length", "reverse", "unroll")] == [3, True, 2]


def test_counts_pass_through_nested_control_flow_and_a_limit_stops_the_loops():
    graph, arrays = graph_of(nested)
    model = CountingModel(graph)
    run = quick_jit(model)
    loop, switch = (op for op in nested_ops(graph.whole.ops) if op.branches)
    assert model.branches == [*loop.branches, *switch.branches]

    counts, *results = run(np.int32(100), *arrays)
    assert counts.tolist() == [3 * 4, 3 * 3, 0, 3 * 3, 0]
    assert_same(results, partial(nested, lax.sin))
    assert run(np.int32(4), *arrays)[0].tolist() == [4 + 3, 4, 0, 4, 0]
