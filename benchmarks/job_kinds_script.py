"""Trains one kind of model. Give it the kind, the steps, and how often to fetch the loss."""

import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (16, 32):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def main(kind: str, steps: int, period: int) -> None:
    net, shape = {
        "mlp": (nn.Sequential([x for _ in range(4) for x in (nn.Dense(320), nn.relu)]), (256, 320)),
        "conv": (ConvNet(), (32, 28, 28, 1)),
        "rnn": (nn.RNN(nn.GRUCell(16)), (4, 100, 16)),
    }[kind]
    forward: Any = net.apply

    @jax.jit
    def train_step(params: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        loss, gradients = jax.value_and_grad(lambda p: jnp.mean(forward(p, x) ** 2))(params)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, gradients), loss

    x = jax.device_put(np.random.default_rng(0).random(shape, "float32"))
    params = jax.jit(net.init)(jax.random.key(0), x)
    for number in range(1, steps + 1):
        params, loss = train_step(params, x)
        if number % period == 0:
            float(loss)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
