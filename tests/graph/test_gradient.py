"""`--backward`: the layers' passes, chained, are the model's gradient."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.tracing import case_of, gradients_of, normal, quick_jit, run_in_order, traced

import jaxprof
from jaxprof.results.profile import BACKWARD, FORWARD


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (3, 3), name="first")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=True, name="norm")(x))
        x = nn.max_pool(x + nn.Conv(8, (3, 3), name="second")(x), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(5, name="head")(x.mean(axis=(1, 2))))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(8, name="down")(nn.gelu(nn.Dense(32, name="up")(x))), None


class Stack(nn.Module):
    remat: bool = False
    scan: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(10, 8, name="embed")
        block = nn.remat(Block) if self.remat else Block
        if self.scan:
            block = nn.scan(
                block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
            )
        return embed.attend(block(name="block")(embed(tokens), None)[0])


@jax.custom_vjp
def halve_gradient(x):
    return jnp.tanh(x)


halve_gradient.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (0.5 * g * jnp.cos(x),))


class Custom(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = nn.Dense(8, name="shared")
        return shared(halve_gradient(shared(x)))


IMAGE, TOKENS = normal(2, 8, 8, 3), jnp.arange(12).reshape(2, 6) % 10
MODELS = {
    "convolutional": (Convolutional(), IMAGE),
    "tied": (Stack(), TOKENS),
    "remat": (Stack(remat=True), TOKENS),
    "scan": (Stack(scan=True), TOKENS),
    "scan of remat": (Stack(remat=True, scan=True), TOKENS),
    "custom_vjp and shared weights": (Custom(), normal(4, 8)),
}


def passes_of(model, *inputs, **options):
    return {row.key: row for row in case_of(model, *inputs, backward=True, **options).rows}


@pytest.mark.parametrize("name", MODELS)
def test_the_backward_passes_in_order_give_the_models_gradients(name):
    model, x = MODELS[name]
    variables = quick_jit(model.init)(jax.random.key(0), x)
    prepared = traced(model.bind(variables), x, backward=True)
    cotangent = prepared.loaders()[prepared.graph.block.inputs[-1]]()
    expected = gradients_of(
        lambda p: model.apply(variables | {"params": p}, x), variables["params"], cotangent
    )

    for ours, theirs in zip(run_in_order(prepared)[-len(expected) :], expected, strict=True):
        largest = np.abs(theirs).max()
        assert largest > 1e-6  # The sum of a softmax would give none.
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * largest)


def test_the_first_layer_gets_no_input_gradient_and_later_ones_get_both():
    rows = passes_of(Convolutional(), IMAGE)

    def ratio(layer):
        return rows[BACKWARD, layer].flops / rows[FORWARD, layer].flops

    assert ratio("first") == pytest.approx(1, abs=0.05)
    assert ratio("second") == pytest.approx(2, abs=0.05)
    names = [layer for direction, layer in rows if direction == FORWARD]
    assert [layer for direction, layer in rows if direction == BACKWARD] == [
        name
        for name in names[::-1]
        if name != "add"  # It hands its gradient on as it is.
    ]


def test_recomputation_is_charged_to_the_backward_pass_and_saves_memory():
    plain, remat = (passes_of(Stack(remat=on), TOKENS) for on in (False, True))
    up = plain[FORWARD, "block/up"].flops
    assert remat[FORWARD, "block/up"].flops == up
    extra = remat[BACKWARD, "block/up"].flops - plain[BACKWARD, "block/up"].flops
    assert extra == pytest.approx(up, rel=0.1)

    def saved(rows):
        return sum(row.saved_bytes or 0 for row in rows.values())

    assert 0 < saved(remat) < saved(plain) / 2


def test_a_scan_has_one_row_for_each_pass_with_its_calls():
    once, thrice = (passes_of(Stack(scan=on), TOKENS)[BACKWARD, "block/up"] for on in (False, True))
    assert thrice.calls == 3 and thrice.flops == pytest.approx(3 * once.flops, rel=0.05)


@pytest.mark.parametrize("name", ["convolutional", "scan of remat"])
def test_both_passes_are_timed_alone_and_in_the_model(name):
    (case,) = jaxprof.profile(*MODELS[name], backward=True, runs=2, save=False).cases
    layers = [row for row in case.rows if row.is_layer]
    assert case.output_error < 1e-4 and all(row.alone_ms > 0 for row in layers)
    heavy = [row for row in layers if row.direction == BACKWARD and row.mnk]
    assert len(heavy) >= 3 and all(row.in_model_ms or row.fused_into for row in heavy)


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.dense, self.drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.dense(x))


def test_nnx_goes_into_training_mode_and_the_users_module_stays_as_it_was():
    model = Dropping(nnx.Rngs(0))
    model.eval()
    for given in (Dropping, model):
        case = case_of(given, normal(2, 4), backward=True)
        assert case.mode == "training" and (BACKWARD, "drop") in {row.key for row in case.rows}
    assert model.drop.deterministic


def test_a_built_in_network_trains_and_a_linen_model_is_told_to():
    case = case_of("squeezenet", backward=True)
    assert case.mode == "training" and "drop9" in {row.layer for row in case.rows}
    write("net.py", NET)
    untold = command("summary", *NET_ARGS, "--backward")
    assert "inference mode" in untold.out and "--call-arg train=True" in untold.err
    told = command("summary", *NET_ARGS, "--backward", "--call-arg", "train=True", "--format=csv")
    assert {row["mode"] for row in told.rows} == {"training"} and told.err == ""
    assert [row["direction"] for row in told.rows if row["layer"] == "drop"] == [FORWARD, BACKWARD]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda w, x: jnp.argmax(x @ w), "returns no floating-point array"),
        (lambda w, x: jax.lax.stop_gradient(x @ w), "No gradient flows"),
        (
            lambda w, x: jax.lax.while_loop(lambda y: y.sum() < 0, lambda y: y @ w + 1, x),
            "cannot differentiate",
        ),
    ],
)
def test_a_model_without_a_gradient_is_refused(function, cause):
    with pytest.raises(jaxprof.JaxprofError, match=cause) as caught:
        jaxprof.profile(function, normal(4, 4), normal(2, 4), backward=True)
    assert caught.value.exit_code == 2
