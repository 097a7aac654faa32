"""A small transformer's training step, sharded in the three usual ways, and a planted fault."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, HEADS = 512, 8


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        width, normed = x.shape[-1], nn.RMSNorm(name="norm1")(x)
        q, k, v = (
            nn.DenseGeneral((HEADS, width // HEADS), use_bias=False, name=name)(normed)
            for name in ("query", "key", "value")
        )
        with jax.named_scope("attention"):
            mixed = nn.dot_product_attention(q, k, v)
        x += nn.DenseGeneral(width, (-2, -1), use_bias=False, name="out")(mixed)
        hidden = nn.Dense(4 * width, use_bias=False, name="up")(nn.RMSNorm(name="norm2")(x))
        return x + nn.Dense(width, use_bias=False, name="down")(nn.relu(hidden))


class Transformer(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, tokens: Any) -> Any:
        x = nn.Embed(VOCABULARY, self.width, name="embed")(tokens)
        for number in range(self.depth):
            x = Block(name=f"block{number}")(x)
        return nn.Dense(VOCABULARY, use_bias=False, name="head")(x)


def _spec(strategy: str, layer: str, weight: Any) -> P:
    if strategy == "data" or weight.ndim == 1:
        return P()
    if strategy == "fsdp":
        return P("fsdp")
    columns, rows = P(None, "tensor"), P("tensor")
    by_layer = dict.fromkeys(("query", "key", "value", "up"), columns)
    return (by_layer | {"out": rows, "down": rows}).get(layer, P())


def step(
    strategy: str = "fsdp",
    width: int = 256,
    depth: int = 2,
    batch: int = 32,
    length: int = 64,
    devices: int | None = None,
) -> tuple[Any, ...]:
    """`strategy` is data, fsdp or tensor, and names the mesh's one axis."""
    mesh = Mesh(np.array(jax.devices("cpu")[:devices]), (strategy,))
    model = Transformer(width, depth)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (batch, length), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]
    shardings = jax.tree.map_with_path(
        lambda path, x: NamedSharding(mesh, _spec(strategy, path[-2].key, x)), shapes
    )
    of_tokens = NamedSharding(mesh, P() if strategy == "tensor" else P(strategy))

    def loss_of(params: Any, tokens: Any) -> Any:
        logits: Any = model.apply({"params": params}, tokens)
        return -jnp.mean(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, VOCABULARY))

    def train_step(params: Any, tokens: Any) -> tuple[Any, Any]:
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), loss

    jitted = jax.jit(
        train_step,
        in_shardings=(shardings, of_tokens),
        out_shardings=(shardings, None),
        donate_argnums=0,
    )
    return jitted, shapes, tokens


def resharding(is_planted: bool = True, batch: int = 4096, hidden: int = 2048) -> tuple[Any, ...]:
    """An MLP with its batch split. Planted, `gate` gathers the whole batch on every device."""
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",))
    split, whole = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def model(weights: Any, x: Any) -> Any:
        with jax.named_scope("up"):
            x = jax.lax.with_sharding_constraint(x @ weights[0], split)
        with jax.named_scope("gate"):
            x = jax.lax.with_sharding_constraint(x, whole) if is_planted else x
            x = jax.lax.with_sharding_constraint(x, split)
            x = x * jax.nn.sigmoid(x)
        with jax.named_scope("down"):
            return x @ weights[1]

    weights = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((32, hidden), (hidden, 32))]
    return model, weights, jax.ShapeDtypeStruct((batch, 32), "float32", sharding=split)
