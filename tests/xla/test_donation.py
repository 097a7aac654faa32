"""Donation, state and compiler options are the user's own."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from support.programs import WIDTH, decoding_arguments, write
from support.tracing import case_of, codes, measured, normal, traced

import jaxprof
from jaxprof.backends.xla.timing.feed import Feed

CACHE_BYTES = 1024 * WIDTH * 4
FAST = {"xla_cpu_enable_fast_math": True}


@pytest.mark.parametrize(
    "jit",
    [
        partial(jax.jit, donate_argnums=2),
        partial(jax.jit, donate_argnames="cache"),
        partial(nnx.jit, donate_argnums=2),
        partial(eqx.filter_jit, donate="all-except-first"),
    ],
    ids=["argnums", "argnames", "nnx", "equinox"],
)
def test_a_donated_cache_is_never_copied_and_the_users_own_stays_valid(jit):
    w, x, cache = decoding_arguments()
    case, rows = measured(jit(lambda w, x, cache: write(w, x, cache)), w, x, cache)
    assert case.memory.donated >= CACHE_BYTES > case.memory.outputs + case.memory.temporaries
    assert rows["write"].in_place and rows["write"].bytes == 2 * WIDTH * 4
    assert rows["write"].live_bytes < 1.1 * CACHE_BYTES + w.nbytes
    assert case.output_error < 1e-6 and "copied-update" not in codes(case)
    assert not np.any(cache) and np.any(w) and np.any(x)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: jax.jit(jax.jit(f, donate_argnums=2))])
def test_a_cache_that_jax_would_not_donate_is_copied(jit):
    function = jit(lambda w, x, cache: write(w, x, cache))
    assert traced(function, *decoding_arguments()).graph.whole.donated == 0
    updated = case_of(function, *decoding_arguments()).rows[-1]
    assert not updated.in_place and updated.bytes > 2 * CACHE_BYTES


def test_each_call_gets_the_last_ones_result_in_the_model_and_alone():
    seen = []

    @partial(jax.jit, donate_argnums=0)
    def count(total, x):
        with jax.named_scope("count"):
            jax.debug.callback(lambda total: seen.append(int(total[0])), total)
            return total + x

    measured(count, jnp.zeros(4), jnp.ones(4), runs=1, warmup=2, in_model=False)
    # The first call, the warm-ups and the sample, and then a fresh call for the output check.
    assert seen == [0, 1, 2, 3, 0] * 2


def test_each_weight_is_fed_its_own_update_whatever_the_order_of_the_work():
    @partial(jax.jit, donate_argnums=0)
    def step(params, x):
        return {"b": params["b"] + 2 * x, "a": params["a"] + x}

    prepared = traced(step, {"a": jnp.zeros(3), "b": jnp.zeros(3)}, jnp.ones(3))
    whole, loaders = prepared.graph.whole, prepared.loaders()
    feed = Feed([loaders[value]() for value in whole.inputs], whole)
    for _ in range(3):
        outputs = feed.call(jax.jit(whole.evaluate, donate_argnums=(0, 1)))
    assert [float(each[0]) for each in outputs] == [3, 6]


def test_an_nnx_training_step_donates_its_model_and_optimizer_and_leaves_them_as_they_were():
    model = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), model.kernel[...] + 0

    @partial(nnx.jit, donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    case, rows = measured(step, model, optimizer, normal(8, WIDTH))
    assert case.memory.donated >= 3 * before.nbytes and rows["(optimizer)"].in_place
    assert np.array_equal(model.kernel[...], before) and optimizer.step[...] == 0
    assert case.output_error < 1e-5


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_compiler_options_reach_the_model_and_each_layer(jit, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "cache")
    options = {"xla_dump_to": str(tmp_path / "dump")}
    case, _ = measured(jit(write, compiler_options=options), *decoding_arguments(), runs=1)
    names = [file.name.split(".")[1][:9] for file in tmp_path.glob("dump/*before_optimizations*")]
    assert sorted(names) == ["jit_evalu", "jit_evalu", "jit_model"]
    assert case.compiler_options == options and "xla_dump_to=" in str(jaxprof.Profile("m", [case]))


def test_an_option_that_xla_lacks_is_named():
    with pytest.raises(jaxprof.JaxprofError, match="xla_no_such"):
        measured(jax.jit(write, compiler_options={"xla_no_such": 1}), *decoding_arguments())


@pytest.mark.parametrize("way", ["closed over", "passed", "made inside"])
def test_layers_share_a_ref_and_the_users_own_is_not_written(way):
    ref = jax.new_ref(jnp.zeros((16, 8)))

    def step(w, x, cache=ref):
        cache = jax.new_ref(jnp.zeros((16, 8))) if way == "made inside" else cache
        with jax.named_scope("proj"):
            k = x @ w
        with jax.named_scope("write"):
            cache[3] = k[0]
        with jax.named_scope("read"):
            return cache[...] @ k.T

    case, rows = measured(jax.jit(step), normal(8, 8), normal(1, 8), *[ref] * (way == "passed"))
    assert [rows[name].flops for name in ("proj", "write", "read")] == [128, 0, 256]
    assert sum(row.params for row in case.rows) == 64 and rows["write"].in_place
    assert case.memory.donated == (0 if way == "made inside" else 512)
    assert case.output_error < 1e-6 and not np.any(ref[...])


def test_weights_in_refs_are_parameters_and_can_be_trained():
    def step(params, x):
        gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(params["w"][...])
        params["w"][...] -= gradient

    case = case_of(step, {"w": jax.new_ref(normal(8, 8))}, normal(2, 8))
    assert sum(row.params for row in case.rows) == 64 and case.rows[-1].layer == "(optimizer)"


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn])
def test_four_bit_weights_take_half_a_byte(dtype):
    def model(w, x):
        return x @ w.astype(x.dtype)

    case, rows = measured(model, np.ones((32, 32), dtype), normal(2, 32))
    (row,) = (row for row in rows.values() if row.is_layer)
    assert (row.params, row.flops, row.weight_bytes) == (1024, 4096, 512)
    assert row.in_model_ms > 0 and row.alone_ms > 0 and case.output_error < 1e-6


def departures(*arguments, **options):
    return [w.cause for w in case_of(*arguments, **options).warnings if w.code == "not-as-written"]


def test_what_cannot_be_honoured_is_named():
    w, x, cache = decoding_arguments()
    assert departures(jax.jit(write, donate_argnums=2), w, x, cache) == []
    assert departures(jax.jit(write, donate_argnums=2), w, x, cache, backward=True) == ["donation"]
    assert departures(eqx.filter_jit(write), w, x, cache) == ["python"]
    large = normal(1024, 512)
    assert departures(jax.jit(lambda x: x @ large), normal(1, 1024)) == ["constants"]

    def parts(w, x):
        return jax.jit(jnp.dot)(jax.jit(jnp.dot, compiler_options=FAST)(x, w), w)

    assert departures(parts, w, x) == ["options"]


def test_a_dropped_layout_is_said_beside_the_number_without_the_times_alone_too():
    w, x = normal(8, 8), normal(4, 8)
    columns = Format(Layout((1, 0)), x.sharding)
    case, _ = measured(jax.jit(lambda w, x: x @ w, in_shardings=(None, columns)), w, x, alone=False)
    lines = str(jaxprof.Profile("m", [case])).splitlines()
    (at,) = (at for at, line in enumerate(lines) if line.startswith("Whole model"))
    assert lines[at + 1].startswith("Not as written") and "layouts" in lines[at + 1]


def test_an_array_that_comes_back_in_another_shape_is_donated_too():
    function = jax.jit(lambda cache, x: cache.at[0].set(x).reshape(-1), donate_argnums=0)
    case, _ = measured(function, jnp.zeros((256, 8)), normal(8))
    assert case.memory.donated == 256 * 8 * 4 and case.output_error == 0


def test_a_solver_never_starts_from_its_own_solution():
    solve = jax.jit(lambda a, b, x0: jax.scipy.sparse.linalg.cg(a, b, x0)[0], donate_argnums=2)
    prepared = traced(solve, jnp.eye(4), normal(4), jnp.zeros(4))
    whole = prepared.graph.whole
    assert whole.donated == 1 and not Feed(whole.inputs, whole).can_queue


def test_a_frameworks_own_jit_is_known_on_a_method_too():
    class Net(nnx.Module):
        @nnx.jit
        def __call__(self, x):
            return x @ x

    assert departures(Net(), normal(4, 4)) == ["python"]


def test_a_scan_that_writes_to_a_ref_keeps_its_layers():
    ref = jax.new_ref(jnp.zeros((3, 8)))

    def model(w, x):
        def step(x, at):
            with jax.named_scope("proj"):
                x = x @ w
            ref[at] = x
            return x, None

        return jax.lax.scan(step, x, jnp.arange(3))[0]

    rows = {row.layer: row for row in case_of(model, normal(8, 8), normal(8)).rows}
    assert (rows["proj"].calls, rows["proj"].flops) == (3, 3 * 128)
