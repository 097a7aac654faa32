"""Transformers' Flax distilgpt2 and MiniLM with their trained weights, as they would be shipped."""

from typing import Any

import jax
import jax.numpy as jnp
import transformers

from benchmarks.without_jaxprof import gpt2_decoding

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPT_TOKENS, _SENTENCE_TOKENS = 32, 128
_TEXT = (
    "The harbour was empty by the time the ferry came in, and the rain had washed the chalk from "
    "the timetable. Nobody on board knew when the next bus would leave for the village. "
)


def decode() -> tuple[Any, ...]:
    return gpt2_decoding.make()


def prefill() -> tuple[Any, ...]:
    step, params, cache, _, _ = gpt2_decoding.make()
    tokens = _tokens("distilbert/distilgpt2", _PROMPT_TOKENS)
    return step, params, cache, tokens, jnp.arange(_PROMPT_TOKENS)[None]


def minilm() -> tuple[Any, ...]:
    """Takes and gives what the model's ONNX file does."""
    model_class: Any = transformers.FlaxBertModel
    model = model_class.from_pretrained(MINILM, add_pooling_layer=False)

    def encode(params: Any, tokens: Any, mask: Any, types: Any) -> Any:
        return model(tokens, mask, types, params=params).last_hidden_state

    return encode, model.params, *minilm_inputs()


def minilm_inputs() -> tuple[jax.Array, ...]:
    tokens = _tokens(MINILM, _SENTENCE_TOKENS)
    return tokens, jnp.ones_like(tokens), jnp.zeros_like(tokens)


def _tokens(name: str, count: int) -> jax.Array:
    tokenizer_class: Any = transformers.AutoTokenizer
    tokenizer = tokenizer_class.from_pretrained(name)
    return jnp.array([tokenizer(_TEXT * 4, truncation=True, max_length=count).input_ids], "int32")
