"""A user's own training step, profiled whole."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support.tracing import case_of, normal, quick_jit, random_like, run_in_order, traced

import jaxprof

X, LABELS = normal(16, 8), jnp.arange(16) % 4
LABELS_IN_ORDER = [
    *("hidden", "relu", "head", "(loss)"),
    *(f"{name} (backward)" for name in ("(loss)", "head", "relu", "hidden")),
    "(optimizer)",
]


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(nn.relu(nn.Dense(32, name="hidden")(x)))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.hidden(x)))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def linen_step(state, x, labels):
    def loss_of(params):
        return cross_entropy(state.apply_fn({"params": params}, x), labels)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


@nnx.jit
def nnx_step(model, optimizer, x, labels):
    loss, gradients = nnx.value_and_grad(lambda m: cross_entropy(m(x), labels))(model)
    optimizer.update(model, gradients)
    return loss


@pytest.fixture(scope="module")
def state():
    params = quick_jit(LinenNet().init)(jax.random.key(0), X)["params"]
    return TrainState.create(apply_fn=LinenNet().apply, params=params, tx=optax.adam(0.1))


def test_the_loss_and_the_update_are_rows_and_the_moments_are_no_parameters(state):
    (case,) = jaxprof.profile(linen_step, state, X, LABELS, runs=2, save=False).cases
    rows = {row.label: row for row in case.rows if row.is_layer}
    assert list(rows) == LABELS_IN_ORDER and all(row.alone_ms for row in rows.values())
    assert sum(row.params for row in rows.values()) == 9 * 32 + 33 * 4
    assert rows["(optimizer)"].in_model_ms > 0
    assert rows["head (backward)"].flops == pytest.approx(2 * rows["head"].flops, rel=0.05)


def test_the_rows_in_order_take_the_same_step(state):
    results = run_in_order(traced(linen_step, state, X, LABELS))
    expected = jax.tree.leaves(linen_step(state, X, LABELS))
    assert not np.allclose(expected[1], jax.tree.leaves(state)[1])
    for ours, theirs in zip(results, expected, strict=False):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_an_nnx_step_has_the_same_rows_and_trains_nothing():
    model = NnxNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    before = np.array(model.head.kernel[...])
    run = jaxprof.profile(nnx_step, model, optimizer, X, LABELS, runs=1, save=False)
    assert [row.label for row in run.rows if row.is_layer] == LABELS_IN_ORDER
    assert (model.head.kernel[...] == before).all() and optimizer.step[...] == 0


def test_layers_made_by_one_line_of_a_loop_keep_their_own_backward_passes():
    def step(params, x):
        def loss_of(weights):
            y = x
            for w in weights:
                y = jnp.tanh(y @ w)
            return (y**2).mean()

        return jax.tree.map(lambda w, g: w - g, params, jax.grad(loss_of)(params))

    rows = case_of(step, [normal(8, 64), normal(64, 16), normal(16, 2)], X).rows
    flops = {row.key: row.flops for row in rows if row.mnk}
    forward = [name for direction, name in flops if direction == "forward"]
    assert [flops["backward", name] / flops["forward", name] for name in forward] == [1, 2, 2]


def test_tflite_refuses_a_training_step(state):
    with pytest.raises(jaxprof.JaxprofError, match="takes a gradient"):
        jaxprof.profile(linen_step, state, X, LABELS, device="tflite")


def gradient_of(params, x, labels):
    return jax.grad(lambda p: cross_entropy(LinenNet().apply({"params": p}, x), labels))(params)


def descend(params, gradients):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients)


def frozen(params, x, labels):
    gradients = gradient_of(params, x, labels)
    return descend(params["head"], gradients["head"])


def accumulating(params, x, labels):
    def add(total, batch):
        return jax.tree.map(jnp.add, total, gradient_of(params, *batch)), None

    batches = x.reshape(4, 4, 8), labels.reshape(4, 4)
    return descend(params, jax.lax.scan(add, params, batches)[0])


def several(params, x, labels):
    return jax.lax.fori_loop(0, 3, lambda _, p: descend(p, gradient_of(p, x, labels)), params)


@pytest.mark.parametrize("step", [frozen, accumulating, several])
def test_fine_tuning_and_steps_in_loops_have_a_loss_and_an_update(step, state):
    rows = {row.label: row for row in case_of(step, state.params, X, LABELS, backward=True).rows}
    assert {"(loss)", "(loss) (backward)", "(optimizer)"} <= set(rows)
    working = [name for name, row in rows.items() if row.direction == "forward" and row.flops]
    assert working == LABELS_IN_ORDER[:4] and [s[1:] for s in rows["head"].output_shapes] == [[4]]


def test_a_gradient_inside_a_shard_map_has_its_rows_unless_that_is_in_another(state):
    def mapped(function, axis):
        whole, mesh = jax.P(), jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("x", "y"))
        return jax.shard_map(
            function, mesh=mesh, in_specs=whole, out_specs=whole, axis_names={axis}
        )

    def step(params, x, labels):
        return mapped(gradient_of, "x")(params, x, labels)

    def hidden(params, x, labels):
        inner = jax.shard_map(gradient_of, in_specs=jax.P(), out_specs=jax.P(), axis_names={"y"})
        return mapped(inner, "x")(params, x, labels)

    case = case_of(step, state.params, X, LABELS, backward=True)
    assert not case.warnings and {"hidden (backward)", "shard_map"} <= {r.label for r in case.rows}
    case = case_of(hidden, state.params, X, LABELS, backward=True)
    assert [warning.code for warning in case.warnings] == ["hidden-gradient"]
    assert not case.has_backward


def test_a_recurrent_cells_layers_keep_their_names():
    model, x = nn.RNN(nn.GRUCell(4)), normal(2, 3, 4)
    step = jax.grad(lambda params, x: model.apply(params, x).sum())
    rows = case_of(step, random_like(jax.eval_shape(model.init, jax.random.key(0), x)), x).rows
    assert {row.layer for row in rows if row.params} == {
        f"cell/{a}{b}" for a in "ih" for b in "rzn"
    }


def test_the_dtype_of_a_mixed_precision_step_does_not_change_with_the_batch():
    model = nn.Dense(64, dtype=jnp.bfloat16)
    params = random_like(jax.eval_shape(model.init, jax.random.key(0), normal(1, 64)))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
    for batch in (1, 64):  # At first, the optimiser's float32 is most of the FLOPs.
        case = case_of(linen_step, state, normal(batch, 64), jnp.zeros(batch, int))
        assert case.dtype == "bfloat16"


def test_constants_that_leave_a_scan_do_not_take_its_layers_names():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.LayerNorm(name="norm")(nn.Dense(8, name="dense")(x))
            return nn.Dropout(0.5, deterministic=False, name="drop")(x), None

    splits = {"params": True, "dropout": True}
    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs=splits, length=3)()
    key = jax.random.key(0)

    def loss(params, x):
        return model.apply(params, x, None, rngs=key)[0].sum()

    rows = case_of(jax.grad(loss), random_like(jax.eval_shape(model.init, key, X, None)), X).rows
    working = [row for row in rows if row.direction == "forward" and (row.flops or 0) > 100]
    assert [row.layer for row in working] == ["dense", "norm", "drop"]
    assert [row.layer for row in rows if "#" in row.layer] == []


def test_a_step_that_takes_only_its_weights_has_them_as_parameters():
    def step(w):
        return w - jax.grad(lambda w: ((w @ w) ** 2).sum())(w)

    case = case_of(step, normal(8, 8))
    assert (sum(row.params for row in case.rows), case.batch) == (64, None)
