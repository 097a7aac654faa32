"""Seeded random networks: their layers give the output, and hold every parameter once."""

import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.tracing import (
    assert_faithful,
    count_of,
    gradients_of,
    normal,
    quick_jit,
    random_like,
    run_in_order,
    traced,
)

pytestmark = pytest.mark.one_python
WIDTH = 6
LIGHT = [nn.relu, jnp.tanh, nn.softmax, lambda x: x - x.mean(1, keepdims=True), jnp.flip]


class Random(nn.Module):
    seed: int
    depth: int

    @nn.compact
    def __call__(self, x, _=None):
        rng, earlier, used = random.Random(self.seed), [x], []
        for _ in range(rng.randint(2, 4)):
            sort = rng.choice(
                ["leaf", "leaf", "again", "light", "join"] + ["inner"] * 2 * self.depth
            )
            if sort == "leaf" or (sort == "again" and not used):
                make = rng.choice([nn.Dense, lambda n: nn.Conv(n, (3,)), lambda _: nn.LayerNorm()])
                used.append(make(WIDTH))
                x = used[-1](x)
            elif sort == "again":
                x = rng.choice(used)(x)
            elif sort == "light":
                x = rng.choice(LIGHT)(x)
            elif sort == "join":
                x = nn.Dense(WIDTH)(jnp.concatenate([x, rng.choice(earlier)], -1))
            else:
                inner = rng.choice([lambda module: module, nn.remat, nn.jit, scanned])(Random)
                x = x + inner(rng.randrange(10**6), self.depth - 1)(x, None)[0]
            earlier.append(x)
        return x, None


def scanned(module):
    return nn.scan(module, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)


@pytest.mark.parametrize("seed", range(10))
def test_both_passes_of_a_random_network(seed):
    model, x = Random(seed, depth=2), normal(2, 5, WIDTH)
    variables = random_like(jax.eval_shape(model.init, jax.random.key(seed), x))

    def apply(given):
        return model.apply(given, x)[0]

    output = quick_jit(apply)(variables)
    assert_faithful(traced(model.bind(variables), x), output, count_of(variables))

    if variables:
        prepared = traced(model.bind(variables), x, backward=True)
        cotangent = prepared.loaders()[prepared.graph.block.inputs[-1]]()
        expected = gradients_of(apply, variables, cotangent)
        scale = max(np.abs(gradient).max() for gradient in expected)
        for ours, theirs in zip(run_in_order(prepared)[-len(expected) :], expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * scale)
