"""Models that other people wrote, unedited."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import transformers
from support.tracing import assert_faithful, assert_timed, count_of, traced

pytestmark = pytest.mark.one_python

TOKENS = np.array([[1, 5, 2, 7, 3]], "int32")


def build(model_class, config):
    """Draws the weights with NumPy, since JAX would compile a program for each one's shape."""
    initialise, generator = model_class.init_weights, np.random.default_rng(0)

    def init_weights(model, key, input_shape):
        shapes = jax.eval_shape(partial(initialise, model, input_shape=input_shape), key)
        return jax.tree.map(lambda x: jax.device_put(draw(x.shape)), shapes)

    def draw(shape):
        return generator.standard_normal(shape, np.float32) / 4

    with mock.patch.object(model_class, "init_weights", init_weights):
        return model_class(config)


def test_bert_as_it_is_called_and_as_its_own_module():
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
    )
    bert = build(transformers.FlaxBertModel, config)
    expected = jax.jit(bert.__call__)(TOKENS)

    prepared = traced(bert, TOKENS)
    assert_faithful(prepared, expected, count_of(bert.params))
    names = [layer.name for layer in prepared.graph.layers]
    assert {"embeddings/word_embeddings", "encoder/layer/1/attention/self/query"} <= set(names)
    assert_timed(bert, TOKENS)

    prepared = traced(bert.module, TOKENS, np.ones_like(TOKENS), weights=bert.params)
    assert_faithful(prepared, expected, count_of(bert.params))


def test_gpt2_with_its_tied_head():
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = build(transformers.FlaxGPT2LMHeadModel, config)
    prepared = traced(model, TOKENS)
    assert_faithful(prepared, jax.jit(model.__call__)(TOKENS), count_of(model.params))
    names = [layer.name for layer in prepared.graph.layers]
    assert names[-1] == "lm_head" and "transpose" not in names
