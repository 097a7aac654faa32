"""GPT-2 (Radford et al., 2019), in NNX. The defaults are GPT-2 small."""

import jax
import jax.numpy as jnp
from flax import nnx


class CausalAttention(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, _ = x.shape
        qkv = self.qkv(x)
        with jax.named_scope("split_heads"):
            query, key, value = jnp.unstack(qkv.reshape(batch, length, 3, self.heads, -1), axis=2)
        with jax.named_scope("scores"):
            scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        is_past = jnp.tri(length, dtype=bool)
        attention = jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf))
        with jax.named_scope("context"):
            context = jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(x.shape)
        return self.proj(context)


class MLP(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(width, 4 * width, rngs=rngs)
        self.fc2 = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(jax.nn.gelu(self.fc1(x)))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs) -> None:
        self.norm1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attn = CausalAttention(width, heads, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp = MLP(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nnx.Module):
    """Maps a batch of token sequences to the logits of each next token."""

    def __init__(
        self,
        vocabulary: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.context = context
        self.token_embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.position_embed = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs=rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        if length > self.context:
            raise ValueError(f"the context holds {self.context} tokens, not {length}")

        with jax.named_scope("positions"):
            positions = jnp.arange(length)
        x = self.token_embed(tokens) + self.position_embed(positions)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        # The output layer shares its weights with the token embedding.
        with jax.named_scope("lm_head"):
            return jnp.einsum("btd,vd->btv", x, self.token_embed.embedding[...])
