"""The emitted module's jits do what the framework's own would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxprof.rewriting.engine import rewritten
from jaxprof.rewriting.jits import nestable, nnx_jit, without_lost_updates

OPTIONS = {"xla_cpu_prefer_vector_width": 512}


def ours(function, **options):
    return nnx_jit(function, lambda pure: rewritten(pure, lambda *_: None), **options)


def test_nnx_settings_new_variables_and_returned_objects_are_as_with_nnx_jit():
    def step(model, x, name):
        model.train()
        model.seen = nnx.Intermediate(x)
        model.label = name
        return model, model.layers[0], model(x)

    found = []
    for jit in (nnx.jit, ours):
        model = nnx.Sequential(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
        same, norm, output = jit(step, static_argnums=(2,))(model, jnp.eye(3), "new")
        assert same is model and norm is model.layers[0]
        assert model.label == "new" and not norm.use_running_average
        found.append(jax.tree.leaves((output, nnx.state(model))))
    for expected, array in zip(*found, strict=True):
        np.testing.assert_allclose(array, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 2, "donate_argnums": 0},
        {"static_argnums": (-1,)},
        {"static_argnames": "adds", "donate_argnames": ("model", "x")},
    ],
)
def test_nnx_static_and_donated_arguments_go_by_position_or_by_name(options):
    def step(model, x, adds):
        if adds:
            model.bias[...] += 1
        return model(x)

    model, tuned = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), ours(step, **options)
    old = model.bias.get_value()
    tuned(model, jnp.eye(3), True)
    tuned(model, adds=True, x=jnp.eye(3))
    tuned(model, jnp.eye(3), False)
    np.testing.assert_array_equal(model.bias[...], [2, 2, 2])
    assert old.is_deleted() == (len(options) == 2)


def test_an_update_is_refused_unless_its_variable_is_returned():
    def count(total, returns_variable):
        total[...] += 1
        return total if returns_variable else total.get_value()

    guarded = jax.jit(without_lost_updates(count), static_argnums=1)
    assert guarded(nnx.Cache(jnp.zeros(())), True)[...] == 1
    with pytest.raises(TypeError, match="updates NNX variables in place"):
        guarded(nnx.Cache(jnp.zeros(())), False)


@pytest.mark.parametrize("jit", [jax.jit, ours])
def test_compiler_options_give_way_inside_another_jit(jit):
    sine = nestable(jit, lambda x: jnp.sin(x), compiler_options=OPTIONS)
    np.testing.assert_allclose(sine(1.0), np.sin(1), rtol=1e-6)
    with pytest.warns(UserWarning, match="runs without them"):
        np.testing.assert_allclose(jax.jit(jax.grad(sine))(1.0), np.cos(1), rtol=1e-6)
    assert "sine" in sine.lower(1.0).as_text()
