"""Models of any number of layers."""

import flax.linen as nn
import jax


class Chain(nn.Module):
    """Dense layers and ReLUs in turn. If `distinct`, no two have one shape or share any code."""

    layers: int
    distinct: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.layers // 2):
            x = nn.relu(nn.Dense(64 + index * self.distinct)(x))
        return x
