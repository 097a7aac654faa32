"""The Vision Transformer (Dosovitskiy et al., 2020). The defaults are ViT-S/16."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, tokens, width = x.shape
        qkv = nn.Dense(3 * width, name="qkv")(x)
        with jax.named_scope("split_heads"):
            query, key, value = jnp.unstack(qkv.reshape(batch, tokens, 3, self.heads, -1), axis=2)
        with jax.named_scope("scores"):
            scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        attention = nn.softmax(scores)
        with jax.named_scope("context"):
            context = jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(x.shape)
        return nn.Dense(width, name="proj")(context)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        hidden = nn.gelu(nn.Dense(4 * width, name="fc1")(x))
        return nn.Dense(width, name="fc2")(hidden)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + Attention(self.heads, name="attn")(nn.LayerNorm(name="norm1")(x))
        return x + MLP(name="mlp")(nn.LayerNorm(name="norm2")(x))


class Tokens(nn.Module):
    """Puts a class token before the patches, and adds each token's position."""

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        batch, rows, columns, width = patches.shape
        cls = self.param("cls", nn.initializers.zeros, (1, 1, width))
        shape = (1, 1 + rows * columns, width)
        positions = self.param("positions", nn.initializers.normal(0.02), shape)
        tokens = [jnp.broadcast_to(cls, (batch, 1, width)), patches.reshape(batch, -1, width)]
        return jnp.concatenate(tokens, axis=1) + positions


class ViT(nn.Module):
    """Maps NHWC images to class logits."""

    num_classes: int = 1000
    patch: int = 16
    width: int = 384
    depth: int = 12
    heads: int = 6

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        size = (self.patch, self.patch)
        x = nn.Conv(self.width, size, strides=size, padding="VALID", name="patch_embed")(images)
        x = Tokens(name="tokens")(x)
        for index in range(self.depth):
            x = Block(self.heads, name=f"block{index}")(x)
        x = nn.LayerNorm(name="norm")(x)
        with jax.named_scope("class_token"):
            x = x[:, 0]
        return nn.Dense(self.num_classes, name="head")(x)
