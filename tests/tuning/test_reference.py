"""A changed model's outputs, gradients and state are held against the original's."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.tracing import normal, traced
from support.tuning import search_of

from jaxprof.sources.tracing.call_arguments import arguments_sharing_arrays
from jaxprof.tuning.change import Change
from jaxprof.tuning.options import Limits
from jaxprof.tuning.xla import precision
from jaxprof.tuning.xla.reference import Runnable, measure_reference


def runnable(function, *arguments):
    model = traced(function, *arguments)
    given = {value: jnp.asarray(load()) for value, load in model.loaders().items()}
    whole = model.graph.whole
    program = jax.jit(whole.evaluate)
    return Runnable(model, given, lambda arrays: program(*(arrays[x] for x in whole.inputs)))


def error_of(function, *arguments, change):
    """`change` takes the outputs, and gives those of the changed model."""
    original = runnable(function, *arguments)
    changed = replace(original, run=lambda arrays: change(*original.run(arrays)))
    return measure_reference(original, "float32").error_of(changed)


def test_a_wrong_gradient_does_not_hide_behind_the_weights_that_it_updates():
    def step(params, x, rate=1e-3):
        return params - rate * jax.grad(lambda w: jnp.tanh(x @ w).mean())(params)

    arrays = normal(8, 8), normal(4, 8, seed=1)
    halved = runnable(lambda params, x: step(params, x, 5e-4), *arrays)
    error = measure_reference(runnable(step, *arrays), "float32").error_of(halved)
    assert error == pytest.approx(0.5, rel=0.02)


def test_state_that_a_call_sets_to_a_constant_is_carried():
    def step(state, x, later=1.0):
        mean = jnp.where(state["is_first"], x, later * (state["mean"] + x))
        return {"is_first": jnp.array(False), "mean": mean}

    arrays = {"is_first": np.array(True), "mean": normal(4, 8)}, normal(4, 8, seed=1)
    reference = measure_reference(runnable(step, *arrays), "float32")
    assert reference.error_of(runnable(step, *arrays)) == 0
    assert reference.error_of(runnable(lambda state, x: step(state, x, 2.0), *arrays)) > 0.1


def test_integers_count_by_how_many_differ_and_a_nan_is_infinitely_wrong():
    def classify(x):
        return x.argmax(1), jnp.tanh(x)

    x = normal(4, 8)
    assert error_of(classify, x, change=lambda at, y: [at.at[0].add(1), y]) == 0.25
    assert error_of(classify, x, change=lambda at, y: [at, y.at[0].set(jnp.nan)]) == math.inf


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.log, "hold NaN"),
        (lambda x: (jnp.tanh(x), jnp.sqrt(x.min())), "hold NaN"),
        (lambda x: jnp.tile(x, 2**14).at[0, 1].set(jnp.nan), "hold NaN"),  # No sample has it.
        (lambda x: x / 0, "not finite"),
        (lambda x: x * 0, "all zero"),
        (lambda x: jnp.tanh(x)[:0], "empty"),
    ],
)
def test_outputs_that_show_nothing_give_no_error(function, reason):
    original = runnable(function, normal(4, 8))
    reference = measure_reference(original, "float32")
    assert reason in reference.comparability.for_any_change
    assert reference.error_of(original) is None


def test_masks_and_zeros_must_stay_where_they_are():
    def logits(x):
        return x.at[:, 0].set(-jnp.inf), x.sum() * 0

    x = normal(4, 8)
    assert error_of(logits, x, change=lambda y, zero: [y * 1.01, zero]) == pytest.approx(0.01, 1e-3)
    assert error_of(logits, x, change=lambda y, zero: [jnp.roll(y, 1, 1), zero]) == math.inf
    assert error_of(logits, x, change=lambda y, zero: [y.at[:, 0].set(jnp.inf), zero]) == math.inf
    assert error_of(logits, x, change=lambda y, zero: [y, zero + 1]) == math.inf


def test_an_output_of_zeros_rules_out_a_lower_precision_but_not_an_exact_change():
    source = """
import jax.numpy as jnp, numpy as np
def net(params, x):
    return jnp.tanh(x), x @ params
def model():
    return net, np.zeros((8, 8), "f"), np.linspace(0, 1, 32, dtype="f").reshape(4, 8)
"""
    with search_of(source, "model", Limits(0.5)) as search:
        precision.run(search)
        assert not search.tried and "is all zero" in search.not_tried[0]
        exact = Change("wide", compiler_options={"xla_cpu_prefer_vector_width": 512})
        assert search.attempt(exact).candidate.error < 1e-6


def test_an_error_that_builds_up_in_the_state_is_found():
    source = """
import numpy as np
from flax import nnx
class Total(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(np.zeros(8, "f"))
    def __call__(self, x):
        self.total.set_value(self.total.get_value() + x)
        return self.total.get_value()
def model():
    return Total(), np.ones(8, "f")
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxprof.tuning.xla.reference._CHECKING_S", math.inf)
        with search_of(source, "model", Limits(0.05)) as search:
            tried = search.attempt(Change("bfloat16", settings={"dtype": "bfloat16"}))
    # bfloat16 counts to 256, where float32 reaches 512.
    assert tried.candidate.error == 0.5 and tried.candidate.verdict == "rejected"


def loss(params, x):
    return jnp.tanh(x @ params["w"]).mean() + (params["w"] ** 2).sum()


def gradients(params, x):
    return jax.grad(loss)(params, x)


def decayed_gradients(params, x):
    return jax.tree.map(lambda g, p: g + 0.1 * p, gradients(params, x), params)


ADAM = optax.chain(optax.add_decayed_weights(0.1), optax.adam(1e-3))


def train_step(params, opt_state, x):
    updates, opt_state = ADAM.update(gradients(params, x), opt_state, params)
    return opt_state, optax.apply_updates(params, updates)


def only_updates(params, opt_state, x):
    return ADAM.update(gradients(params, x), opt_state, params)


def average(old_params, new_params):
    return jax.tree.map(lambda old, new: 0.5 * old + 0.5 * new, old_params, new_params)


def residual(params, h):
    return h + jnp.tanh(h @ params["w"])


def decode(params, seen, x, position):
    return x, jax.lax.dynamic_update_slice(seen, x[:1] @ params["w"], (position, 0))


PARAMS, X = {"w": normal(8, 8)}, normal(8, 8, seed=1)


@pytest.mark.parametrize(
    ("function", "arguments", "replaced"),
    [
        (train_step, (PARAMS, ADAM.init(PARAMS), X), [0, 1]),
        (only_updates, (PARAMS, ADAM.init(PARAMS), X), [1]),
        (decode, (PARAMS, 0 * X, X, np.int32(1)), [1]),
        (gradients, (PARAMS, X), []),
        (decayed_gradients, (PARAMS, X), []),
        (average, (PARAMS, {"w": PARAMS["w"] * 1.01}), []),
        (residual, (PARAMS, X), []),
        (lambda x: 0.9 * x + 1, (X,), []),
    ],
)
def test_only_an_argument_that_its_successor_replaces_may_be_donated(function, arguments, replaced):
    assert measure_reference(runnable(function, *arguments), "float32").state.replaced == replaced


def test_an_array_that_is_also_another_argument_may_not_be_donated():
    params = jax.tree.map(jnp.asarray, PARAMS)
    assert arguments_sharing_arrays(traced(average, params, params)) == {0, 1}
    assert (
        arguments_sharing_arrays(traced(average, params, jax.tree.map(jnp.copy, params))) == set()
    )
