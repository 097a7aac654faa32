"""The model that is measured is the one that its framework's own plain call runs."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import keras
import numpy as np
import pytest
from flax import nnx
from support.tracing import assert_faithful, case_of, names_of, normal, traced

X = normal(4, 6)
KEY = jax.random.key(0)


class ByMutability(nn.Module):
    @nn.compact
    def __call__(self, x):
        is_training = self.is_mutable_collection("batch_stats")
        return nn.BatchNorm(use_running_average=not is_training, name="norm")(x + 3)


class ByRng(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(3, name="dense")(x)
        self.sow("losses", "penalty", (x @ x.T).sum())
        return nn.Dropout(0.5, deterministic=not self.has_rng("dropout"), name="drop")(x)


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        calls = self.variable("counts", "calls", lambda: np.float32(0))
        calls.value += 1
        return ByMutability()(x) + jax.random.normal(self.make_rng("noise"), x.shape)


@pytest.mark.parametrize(("model", "parameters"), [(ByMutability(), 12), (ByRng(), 21)])
def test_linen_gets_no_mutable_collection_and_no_rng_that_it_does_not_need(model, parameters):
    variables = model.init(KEY, X)
    prepared = traced(model.bind(variables), X)
    assert_faithful(prepared, model.apply(variables, X), parameters)
    assert (prepared.model.mode, len(prepared.graph.block.outputs)) == ("inference", 1)
    assert (prepared.model.mutable, prepared.model.rngs) == ((), ())


def test_linen_gets_just_what_it_fails_without():
    model = traced(Counting(), X).model
    assert (model.mutable, model.rngs, model.mode) == (("counts",), ("noise",), "inference")


def test_linen_trains_when_backward_or_the_user_asks():
    model = ByMutability()
    variables = model.init(KEY, X)
    expected = model.apply(variables, X, mutable=["batch_stats"])
    for prepared in (
        traced(model.bind(variables, mutable=["batch_stats"]), X),
        traced(model.bind(variables), X, call_args={"mutable": ["batch_stats"]}),
    ):
        assert_faithful(prepared, expected, 12)
        assert prepared.model.mode == "training"
    assert case_of(model, X, backward=True).mode == "training"
    assert "drop" in names_of(ByRng(), X, backward=True)
    assert "drop" in names_of(ByRng().bind(ByRng().init(KEY, X), rngs={"dropout": KEY}), X)


class NoisyNnx(nnx.Module):
    def __init__(self, rngs, deterministic=True):
        self.dense = nnx.Linear(6, 3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=deterministic, rngs=rngs)

    def __call__(self, x, rngs=None, drops=False):
        x = self.drop(self.dense(x), deterministic=False if drops else None)
        return x if rngs is None else x + jax.random.normal(rngs.noise(), x.shape)


class NoisyEquinox(eqx.Module):
    dense: eqx.nn.Linear

    def __call__(self, x, key=None):
        return self.dense(x) if key is None else self.dense(x) + jax.random.normal(key, (3,))


def noisy_haiku(x):
    x, key = hk.Linear(3)(x), hk.maybe_next_rng_key()
    return x if key is None else hk.dropout(key, 0.5, x)


def test_a_key_that_is_optional_is_not_supplied():
    with_nnx, with_equinox = NoisyNnx(nnx.Rngs(0)), NoisyEquinox(eqx.nn.Linear(6, 3, key=KEY))
    with_haiku = hk.transform(noisy_haiku)
    params = with_haiku.init(KEY, X)
    assert_faithful(traced(with_nnx, X), with_nnx(X), 21)
    assert_faithful(traced(with_equinox, X[0]), with_equinox(X[0]), 21)
    assert_faithful(traced(with_haiku, params, X), with_haiku.apply(params, None, X), 21)


def test_the_header_has_the_mode_that_the_layers_were_called_in():
    assert case_of(NoisyNnx, X).mode == "inference"
    for asked in ({"args": {"deterministic": False}}, {"call_args": {"drops": True}}):
        case = case_of(NoisyNnx, X, **asked)
        assert case.mode == "training" and "drop" in [row.layer for row in case.rows]
    assert case_of(eqx.nn.Dropout, X[0], args={"inference": False}).mode == "training"


def test_a_keras_layer_that_always_drops_still_does():
    given = keras.Input((6,))
    model = keras.Model(given, keras.layers.Dropout(0.5, name="drop")(given, training=True))
    case = case_of(model, X)
    assert (np.asarray(model(X)) == 0).any()
    assert case.mode == "training" and any("drop" in row.layer for row in case.rows)


def test_attention_that_drops_is_training_and_a_frozen_batch_norm_is_not():
    attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=False)
    assert case_of(attention, X[None]).mode == "training"
    given = keras.Input((6,))
    frozen = keras.layers.BatchNormalization(trainable=False)(given, training=True)
    assert case_of(keras.Model(given, frozen), X).mode == "inference"


def test_asking_a_bound_model_for_dropout_leaves_its_statistics_as_they_were_bound():
    class Both(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic=True):
            return nn.Dropout(0.5, deterministic=deterministic)(ByMutability()(x))

    bound = Both().bind(Both().init(KEY, X))
    assert traced(bound, X, call_args={"deterministic": False}).model.mutable == ()
